"""The command line. Each command is a thin wrapper around a public Python function."""
