"""Evaluation of a model on a labeled target data set, and the paper's studies."""
