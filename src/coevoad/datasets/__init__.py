"""Labeled data sets, the training samples that are made from them, and synthetic data."""
