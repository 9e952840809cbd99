"""Overlays, plots, CSV tables and HTML reports."""
