"""Rules (prompt templates), their evolutionary search and their routing. This package imports no torch."""
