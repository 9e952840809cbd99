"""Linear discriminant analysis (LDA) with shrinkage. It is fitted to moments, so a held-out head costs one solve."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NORMAL, ANOMALOUS = 0, 1
_ANOMALOUS_COVARIANCE_WEIGHT = 0.6


class Gaussian(NamedTuple):
    mean: Tensor
    covariance: Tensor


class Discriminant(NamedTuple):
    weights: Tensor
    bias: Tensor


class Moments:
    """Weighted sums over one category's patch tokens in one layer, indexed by label. They are on the CPU."""

    def __init__(self, embed_dim: int) -> None:
        self.weight_sum = torch.zeros(2, dtype=torch.float64)
        self.token_sum = torch.zeros(2, embed_dim, dtype=torch.float64)
        self.outer_product_sum = torch.zeros(2, embed_dim, embed_dim)

    def add_tokens(self, label: int, tokens: Tensor, weights: Tensor) -> None:
        """`tokens` is (N, embed_dim), and `weights` is (N,)."""
        self.weight_sum[label] += weights.sum()
        self.token_sum[label] += weights @ tokens
        self.outer_product_sum[label].addmm_(tokens.T * weights, tokens)


# Each category's weight, and its moments.
WeightedMoments = Sequence[tuple[float, Moments]]


def fit_discriminant(
    categories: WeightedMoments, hard_negatives: WeightedMoments, shrinkage: float
) -> Discriminant | None:
    """Return the linear function that gives an anomaly's log odds, or None unless both labels occur.

    `hard_negatives` adds normal patches. They rotate the direction, but the logits of both labels' means stay the same.
    """
    normal, anomalous = _fit_gaussian(categories, NORMAL), _fit_gaussian(categories, ANOMALOUS)
    extended_normal = _fit_gaussian([*categories, *hard_negatives], NORMAL)
    if normal is None or anomalous is None or extended_normal is None:
        return None
    weights, mean_difference = _solve_direction(extended_normal, anomalous, shrinkage), anomalous.mean - normal.mean
    weights *= (_solve_direction(normal, anomalous, shrinkage) @ mean_difference) / (weights @ mean_difference)
    return Discriminant(weights.float(), (-weights @ (normal.mean + anomalous.mean) / 2).float())


def _fit_gaussian(categories: WeightedMoments, label: int) -> Gaussian | None:
    """Pool the patches with `label`. A category's contribution depends on its weight, and not on its patch count."""
    nonempty = [(weight, moments) for weight, moments in categories if moments.weight_sum[label] > 0]
    if not nonempty:
        return None
    total_weight = sum(weight for weight, _ in nonempty)
    scaled = [(weight / float(moments.weight_sum[label]), moments) for weight, moments in nonempty]
    mean = torch.stack([scale * moments.token_sum[label] for scale, moments in scaled]).sum(0) / total_weight
    outer_products = torch.stack([scale * moments.outer_product_sum[label].double() for scale, moments in scaled])
    return Gaussian(mean, outer_products.sum(0) / total_weight - torch.outer(mean, mean))


def _solve_direction(normal: Gaussian, anomalous: Gaussian, shrinkage: float) -> Tensor:
    covariance = torch.lerp(normal.covariance, anomalous.covariance, _ANOMALOUS_COVARIANCE_WEIGHT)
    regularized_covariance = covariance + torch.diag(shrinkage * covariance.diag() + 1e-6)
    return torch.linalg.solve(regularized_covariance, anomalous.mean - normal.mean)
