"""Antialiased resizing, as products with the filter's matrix.

ONNX runtimes disagree on the antialiased `Resize` operator, and torch's uint8 kernel rounds coarsely enough to move
scores by 0.01. Matrix products give the same pixels on the CPU, on CUDA and in an exported file.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

_Mode = Literal["bilinear", "bicubic"]
_PIXELS_PER_COPY = 2**22
_OUTPUTS_PER_BAND = 32
_KERNEL_RADIUS = 2  # Of the bicubic kernel, in source or target pixels, whichever are larger.


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Return an RGB image as (H, W, 3) uint8. It is copied in strips, since a whole copy needs twice the memory."""
    pixels, step = np.empty((image.height, image.width, 3), np.uint8), max(_PIXELS_PER_COPY // image.width, 1)
    for top in range(0, image.height, step):
        strip = image if step >= image.height else image.crop((0, top, image.width, min(top + step, image.height)))
        pixels[top : top + step] = np.asarray(strip)
    return torch.from_numpy(pixels)


def get_size_tensor(image: Tensor) -> Tensor:
    """Return the width and height of an (H, W, C) image as (2,) floats, also where an export leaves them dynamic."""
    return torch.stack([_convert_length(image.shape[axis], image.device) for axis in (1, 0)])


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize (B, H, W, C) uint8 `images` to (B, size, size, C), bicubically and with no crop."""
    planes = images.permute(0, 3, 1, 2)
    for dim in (3, 2):
        planes = _resize_axis(planes, dim, None, [size], "bicubic")
    return torch.stack(planes.unbind(1), -1)


def resize_piecewise(image: Tensor, boundaries: Tensor, lengths: Sequence[int]) -> Tensor:
    """Resize the strips of an (H, W, C) uint8 `image` to (sum(lengths), sum(lengths), C).

    `boundaries` is (2, len(lengths) + 1): the columns, and then the rows, between which the strips lie. With one
    length, this crops a box and resizes it.
    """
    planes, (columns, rows) = image.permute(2, 0, 1)[None], boundaries
    if not torch.compiler.is_exporting():
        planes = planes[..., int(rows[0]) : int(rows[-1]), int(columns[0]) : int(columns[-1])]
        columns, rows = columns - columns[0], rows - rows[0]
    planes = _resize_axis(_resize_axis(planes, 3, columns, lengths, "bicubic"), 2, rows, lengths, "bicubic")
    return torch.stack(planes[0].unbind(), -1)


def resize_map(anomaly_map: Tensor, width: int, height: int) -> Tensor:
    """Resize an (h, w) float map to (height, width), bilinearly."""
    planes = anomaly_map[None, None]
    if torch.compiler.is_exporting():
        return _resize_axis(_resize_axis(planes, 3, None, [width], "bilinear"), 2, None, [height], "bilinear")[0, 0]
    is_downsampled = width < anomaly_map.shape[1] or height < anomaly_map.shape[0]
    return functional.interpolate(planes, (height, width), mode="bilinear", antialias=is_downsampled)[0, 0]


def resize_map_array(anomaly_map: np.ndarray, width: int, height: int) -> np.ndarray:
    """As `resize_map`, for a NumPy array."""
    return resize_map(torch.tensor(anomaly_map), width, height).numpy()


def _resize_axis(planes: Tensor, dim: int, boundaries: Tensor | None, lengths: Sequence[int], mode: _Mode) -> Tensor:
    """Resize dimension `dim` of (B, C, H, W) `planes`. Without `boundaries`, the whole axis is one strip."""
    if torch.compiler.is_exporting():  # A trace can't slice by a tensor's values, so it takes the dense matrix.
        return _apply_matrix(planes, dim, _build_dense_matrix(planes.shape[dim], boundaries, lengths, mode))
    outputs, planes = [], planes.contiguous()
    spans = [(0, planes.shape[dim])] if boundaries is None else pairwise(boundaries.int().tolist())
    for (start, end), length in zip(spans, lengths, strict=True):
        if end - start == length:
            outputs.append(planes.narrow(dim, start, length))
            continue
        for offset, band in _build_bands(end - start, length, mode, planes.device):
            outputs.append(_apply_matrix(planes.narrow(dim, start + offset, band.shape[1]), dim, band))
    return torch.cat(outputs, dim)


def _apply_matrix(planes: Tensor, dim: int, matrix: Tensor) -> Tensor:
    values = planes.to(torch.float32, memory_format=torch.contiguous_format)
    values = values @ matrix.T if dim == 3 else matrix @ values
    return values if planes.is_floating_point() else values.add_(0.5).clamp_(0, 255).floor_().to(planes.dtype)


@lru_cache(maxsize=32)
def _build_bands(input_length: int, length: int, mode: _Mode, device: torch.device) -> list[tuple[int, Tensor]]:
    """Return the nonzero blocks along the matrix's diagonal, each with the index of its first input."""
    scale = input_length / length
    radius, targets = _KERNEL_RADIUS * max(scale, 1), torch.arange(0, length, _OUTPUTS_PER_BAND)
    width = min(int(_OUTPUTS_PER_BAND * scale + 2 * radius) + 2, input_length)
    offsets = (targets * scale - radius).floor().long().clamp(0, input_length - width)
    sources, targets = offsets[:, None] + torch.arange(width), targets[:, None] + torch.arange(_OUTPUTS_PER_BAND)
    lengths = torch.tensor([input_length, length]).float()
    bands = _compute_weights(sources[:, None].float(), targets[..., None].float(), lengths[0], lengths[1], mode)
    return list(zip(offsets.tolist(), bands.flatten(0, 1)[:length].to(device).split(_OUTPUTS_PER_BAND), strict=True))


def _build_dense_matrix(input_length: int, boundaries: Tensor | None, lengths: Sequence[int], mode: _Mode) -> Tensor:
    """Return (sum(lengths), input_length) weights."""
    if boundaries is None:
        boundaries = torch.stack([_convert_length(0), _convert_length(input_length)])
    blocks = []
    for index, length in enumerate(lengths):
        start, end = boundaries[index], boundaries[index + 1]
        sources, targets = torch.arange(input_length).float() - start, torch.arange(length).float()[:, None]
        blocks.append(_compute_weights(sources, targets, end - start, _convert_length(length), mode))
    return torch.cat(blocks)


def _compute_weights(
    sources: Tensor, targets: Tensor, source_length: Tensor, target_length: Tensor, mode: _Mode
) -> Tensor:
    """Return the weight of each source index, along the last dimension, in each target index."""
    offsets = (2 * sources + 1) * target_length - (2 * targets + 1) * source_length
    distances = offsets.abs() / (2 * torch.maximum(source_length, target_length))
    weights = _evaluate_kernel(distances, mode) * (sources >= 0) * (sources < source_length)
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-12)


def _evaluate_kernel(distances: Tensor, mode: _Mode) -> Tensor:
    if mode == "bilinear":
        return (1 - distances).clamp(min=0)
    inner = (1.5 * distances - 2.5) * distances * distances + 1
    outer = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    return torch.where(distances < 1, inner, outer) * (distances < 2)


def _convert_length(length: int, device: torch.device | None = None) -> Tensor:
    """`torch.tensor` would fix a dynamic length at its value in the trace."""
    return torch.ones(length + 1, device=device).sum() - 1
