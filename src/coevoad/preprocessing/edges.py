"""Edge strength on a grid of cells."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from coevoad.frozen_config import FrozenConfig


class EdgeConfig(FrozenConfig):
    cell_size: PositiveInt = 4  # In pixels of a view.
    # Added to intensities before their square root, which gives a dark part on a dark background edges too.
    intensity_offset: PositiveFloat = 4.0


def pool_cells(pixels: Tensor, config: EdgeConfig) -> Tensor:
    """Return the (B, 3, s, s) mean intensity of each cell of (B, S, S, 3) uint8 `pixels`."""
    return functional.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), config.cell_size)


def compute_root_intensities(pixels: Tensor, config: EdgeConfig) -> Tensor:
    """Return the square roots of `pool_cells`."""
    return (pool_cells(pixels, config) + config.intensity_offset).sqrt()


def compute_edge_strength(cells: Tensor) -> Tensor:
    """Return (B, 1, s, s): the largest difference between a cell's opposite neighbors, in any channel."""
    horizontal = functional.pad((cells[..., 2:] - cells[..., :-2]).abs(), (1, 1))
    vertical = functional.pad((cells[..., 2:, :] - cells[..., :-2, :]).abs(), (0, 0, 1, 1))
    return torch.maximum(horizontal, vertical).amax(1, keepdim=True)
