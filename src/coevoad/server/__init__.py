"""The HTTP service and its inspection page."""
