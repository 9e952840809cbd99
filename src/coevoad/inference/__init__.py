"""Runs a model on images: the batched `AnomalyModel`, quality checks, regions and results."""
