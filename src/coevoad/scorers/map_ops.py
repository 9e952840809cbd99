"""Operations on square (B, C, H, W) maps. Each also exports to ONNX."""

import math
from functools import lru_cache

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional


def reshape_to_grid(tokens: Tensor) -> Tensor:
    """Reshape (B, N, C) patch tokens to (B, C, h, w)."""
    grid_size = math.isqrt(int(tokens.shape[1]))
    return tokens.transpose(1, 2).unflatten(2, (grid_size, grid_size))


def resize_maps(maps: Tensor, size: int) -> Tensor:
    return maps if maps.shape[-1] == size else functional.interpolate(maps, (size, size), mode="bilinear")


def blur_maps(maps: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian with a reflected border, cut at 4 `sigma`. Two matrix products are faster than a convolution."""
    matrix = torch.from_numpy(_build_blur_matrix(int(maps.shape[-1]), sigma)).to(maps.device)
    return matrix @ maps @ matrix.T


def apply_valid_mask(maps: Tensor, valid_mask: Tensor | None, fill_value: float = 0.0) -> Tensor:
    """Set each cell of `maps` that overlaps a zero in `valid_mask`, (B, 1, H, W) of any size, to `fill_value`."""
    if valid_mask is None:
        return maps
    return maps.masked_fill(resize_maps(valid_mask, int(maps.shape[-1])) < 0.999, fill_value)


def average_top_k(maps: Tensor, count: int) -> Tensor:
    """Return (B,): the mean of each map's `count` largest values."""
    return maps.flatten(1).topk(count, dim=1).values.mean(1)


def compute_row_medians(values: Tensor) -> Tensor:
    """Return (B, 1) from (B, N). ONNX has no median operator."""
    return values.topk(int(values.shape[1]) // 2, 1).values[:, -1:]


def normalize_tokens(tokens: Tensor) -> Tensor:
    """Apply a layer norm without parameters to (..., C) `tokens`."""
    return functional.layer_norm(tokens, [int(tokens.shape[-1])])


def apply_linear_heads(descriptors: Tensor, heads: Tensor) -> Tensor:
    """Apply (K, d + 1) `heads`, whose last column is the bias, to (B, N, d) `descriptors`. Return (B, K, h, w)."""
    return reshape_to_grid(descriptors.float() @ heads[:, :-1].T + heads[:, -1])


@lru_cache(maxsize=16)
def _build_blur_matrix(size: int, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, axis=0)
