"""Batch inspection, continuous inspection of a line, and the project that stores the results."""
