"""Derives patch labels from a ground-truth mask."""

import numpy as np

_MIN_COVERAGE = 0.3


def find_anomalous_patches(coverage: np.ndarray) -> np.ndarray:
    """Return the flat indices of anomalous patches. `coverage` is the fraction of each patch that the mask covers.

    The threshold is at most half of the maximum coverage, so that a thin defect still has anomalous patches.
    """
    return np.flatnonzero(coverage > min(_MIN_COVERAGE, coverage.max() / 2))
