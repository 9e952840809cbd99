"""Sources put frames into the spool, apart from inference."""
