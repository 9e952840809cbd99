"""Compares each patch's color with the colors of its nearest neighbors in the memory bank."""

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from coevoad.frozen_config import FrozenConfig
from coevoad.scorers.map_ops import average_top_k


class ColorConfig(FrozenConfig):
    """A color is the logarithms of the three channels less their mean, so that exposure doesn't change it."""

    intensity_offset: PositiveFloat = 16.0  # Added before the logarithm, so that noise gives a dark patch no color.
    max_white_balance: float = Field(0.05, ge=0)  # A shift of a whole view's colors is removed up to this size.
    patch_count: PositiveInt = 3  # A view's color distance is the mean over this many patches with the largest.
    map_level: float = Field(0.5, ge=0, le=1)  # The least value of the map on a patch of a wrong color.

    def compute_colors(self, pixels: Tensor, grid_size: int) -> Tensor:
        """Return (B, grid_size ** 2, 3) from (B, S, S, 3) uint8 `pixels`."""
        means = functional.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), int(pixels.shape[1]) // grid_size)
        logarithms = (means[..., :grid_size, :grid_size].flatten(2).mT + self.intensity_offset).log()
        return logarithms - logarithms.mean(2, keepdim=True)

    def compute_distances(self, colors: Tensor, neighbor_colors: Tensor) -> Tensor:
        """Return (V, N) distances of (V, N, 3) `colors` from the ranges of their (V, N, k, 3) `neighbor_colors`."""
        shift = (colors - neighbor_colors.mean(2)).mean(1, keepdim=True)
        colors = colors - shift.clamp(-self.max_white_balance, self.max_white_balance)
        nearest = torch.minimum(torch.maximum(colors, neighbor_colors.amin(2)), neighbor_colors.amax(2))
        return (colors - nearest).square().sum(2).sqrt()

    def pool_distances(self, distances: Tensor) -> Tensor:
        """Reduce (V, ...) patch distances to (V,)."""
        return average_top_k(distances, self.patch_count)
