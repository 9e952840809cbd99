"""Frozen image and text encoders, their runtimes, quantization and caches."""
