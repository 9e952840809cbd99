"""Pools a view's descriptors into a coarse grid of cells, which is compared with the references by position."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def pool_layout_cells(embeddings: Tensor, grid_size: int, max_shift: int = 0) -> Tensor:
    """Pool (N, d) descriptors to (cells, shifts, d) of unit length, at each shift of up to `max_shift` patches."""
    size, device = math.isqrt(int(embeddings.shape[0])), embeddings.device
    cell_size = compute_cell_size(size, grid_size)
    cell_count, shift_count = size // cell_size, 2 * max_shift + 1
    starts = torch.arange(cell_count)[:, None] * cell_size + torch.arange(shift_count) - max_shift
    lines = (starts.flatten()[:, None] + torch.arange(cell_size)).clamp(0, size - 1)
    matrix = (lines[..., None] == torch.arange(size)).float().sum(1).to(device)  # Faster than pooling.
    sums = matrix @ (matrix @ embeddings.float().reshape(size, -1)).unflatten(1, (size, -1))
    sums = sums.reshape(cell_count, shift_count, cell_count, shift_count, -1).transpose(1, 2)
    return functional.normalize(sums.reshape(cell_count**2, shift_count**2, -1), dim=2)


def compute_cell_size(patches_per_side: int, grid_size: int) -> int:
    return max(patches_per_side // grid_size, 1)
