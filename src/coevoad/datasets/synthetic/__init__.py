"""Procedural parts and defects, for training and for the demo."""
