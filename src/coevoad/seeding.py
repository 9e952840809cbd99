"""Reproducible random number generators."""

import numpy as np

from coevoad.hashing import hash_values


def create_rng(*seed_values: object) -> np.random.Generator:
    """Return a generator that depends only on `seed_values`, and so not on call order or parallelism."""
    return np.random.default_rng(int(hash_values(*seed_values), 16))
