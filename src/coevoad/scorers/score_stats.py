"""Statistics of scores, which are computed on their logits."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor

_EPSILON = 1e-7  # Keeps every logit finite.
_MAD_TO_STD = 1.4826


def compute_logits(scores: Sequence[float] | np.ndarray) -> np.ndarray:
    return special.logit(np.asarray(scores, float).clip(_EPSILON, 1 - _EPSILON))


def estimate_robust_std(logits: np.ndarray) -> float:
    """Estimate the standard deviation from the median absolute deviation, which a few defects don't raise."""
    return float(_estimate_robust_std(torch.from_numpy(logits)))


def merge_view_scores(scores: Tensor, max_std: float) -> Tensor:
    """Return an image's score from its (V,) view `scores`: the maximum, less its expected excess over V normal views.

    The views' logits are taken to vary as they do in this image, with a standard deviation of at most `max_std`.
    """
    if len(scores) == 1:
        return scores[0]
    logits = scores.logit(_EPSILON)
    expected_maximum = float(special.ndtri((len(scores) - 0.375) / (len(scores) + 0.25)))  # Blom's approximation.
    return (logits.max() - _estimate_robust_std(logits).clamp(max=max_std) * expected_maximum).sigmoid()


def _estimate_robust_std(values: Tensor) -> Tensor:
    return _MAD_TO_STD * _compute_median((values - _compute_median(values)).abs())


def _compute_median(values: Tensor) -> Tensor:
    """ONNX has no median operator."""
    ranked = values.topk(len(values)).values
    return (ranked[(len(values) - 1) // 2] + ranked[len(values) // 2]) / 2
