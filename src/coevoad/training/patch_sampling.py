"""Selects the patches that the linear heads are fitted to. `coverage` is (h, w): each patch's anomalous fraction."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from coevoad.datasets.patch_labels import find_anomalous_patches

_MAX_ANOMALOUS_COUNT, _MAX_BORDER_COUNT, _NORMAL_COUNT, _MAX_HARD_NEGATIVE_COUNT = 40, 12, 96, 24
_BORDER_WEIGHT = 0.5


class WeightedPatches(NamedTuple):
    indices: np.ndarray
    weights: Tensor


def sample_patches(rng: Generator, coverage: np.ndarray, tokens: Tensor) -> tuple[WeightedPatches, WeightedPatches]:
    """Return the normal patches, with some next to a defect, and the anomalous ones. `tokens` is (h * w, C)."""
    is_near_defect = ndimage.maximum_filter(coverage > 0, 3)
    anomalous = rng.permutation(find_anomalous_patches(coverage))[:_MAX_ANOMALOUS_COUNT]
    border = rng.permutation(np.flatnonzero(is_near_defect & (coverage == 0)))[:_MAX_BORDER_COUNT]
    normal = np.flatnonzero(~is_near_defect)
    if len(normal):
        # Half of the probability follows the distance from the mean token. Otherwise plain background would dominate.
        saliency = (tokens - tokens.mean(0)).square().mean(1).double().numpy()[normal] ** 2 + 1e-12
        normal = rng.choice(normal, _NORMAL_COUNT, p=0.5 / len(normal) + 0.5 * saliency / saliency.sum())
    weights = torch.cat([torch.ones(len(normal)), torch.full((len(border),), _BORDER_WEIGHT)])
    return (
        WeightedPatches(np.concatenate([normal, border]), weights),
        WeightedPatches(anomalous, torch.ones(len(anomalous))),
    )


def find_hard_negatives(coverage: np.ndarray, logits: Tensor) -> np.ndarray:
    """Return the indices of the normal patches with the highest (h * w,) `logits`: they set a normal image's score."""
    normal = np.flatnonzero(~ndimage.maximum_filter(coverage > 0, 5))
    count = min(_MAX_HARD_NEGATIVE_COUNT, len(normal) // 8)
    return normal[np.argsort(-logits.numpy()[normal], kind="stable")[:count]]
