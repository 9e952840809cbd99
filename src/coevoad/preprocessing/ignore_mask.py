"""Ignore masks. Masked pixels are inpainted before the encoders, because attention would spread them everywhere."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from coevoad.errors import CoevoadError, ImageError
from coevoad.frozen_config import FrozenConfig
from coevoad.hashing import hash_arrays
from coevoad.preprocessing.tiling import Box, TileGrid

_ASPECT_TOLERANCE = 0.1  # Line-scan frames of one part differ in length by a few percent.


class MaskMarginConfig(FrozenConfig):
    # The bicubic filter reads two pixels to each side, so five are inpainted for each masked one.
    dilation_size: PositiveInt = 5
    # A patch beside inpainted pixels sees their edge, so this fraction of a view's size around them is not scored.
    seam_fraction: float = Field(1 / 32, ge=0, lt=1)
    valid_mask_stride: PositiveInt = 4


@dataclass(frozen=True)
class ViewMasks:
    """An ignore mask in the coordinates of an image's V views.

    Attributes:
        visible_mask: (V, 1, S, S) bool, False where pixels are inpainted.
        valid_mask: (V, 1, S / stride, S / stride) float, 0 where the view is not scored.
        valid_views: The indices of the views that are not entirely masked.
    """

    visible_mask: Tensor
    valid_mask: Tensor
    valid_views: list[int]


class IgnoreMask:
    """`mask` is (H, W) bool, True where images are ignored. It is scaled to any image of the same aspect ratio."""

    def __init__(self, mask: np.ndarray) -> None:
        if mask.all():
            raise CoevoadError("the ignore mask covers the whole image: mark only what is to be ignored")
        self.mask = mask
        self.size = (mask.shape[1], mask.shape[0])
        self.masked_fraction = float(mask.mean())

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> IgnoreMask:
        height, width = tensors["shape"].tolist()
        return cls(np.unpackbits(tensors["bits"].numpy(), count=height * width).reshape(height, width) > 0)

    def to_tensors(self) -> dict[str, Tensor]:
        return {"bits": torch.from_numpy(np.packbits(self.mask)), "shape": torch.tensor(self.mask.shape)}

    @cached_property
    def digest(self) -> str:
        return hash_arrays(self.mask)

    def describe_coverage(self) -> str:
        return f"An ignore mask is on: {self.masked_fraction:.1%} of each image is not inspected."

    def matches_aspect(self, width: Any, height: Any) -> Any:
        """Return a bool for ints, and a bool tensor for tensors."""
        return abs(width * self.size[1] / (height * self.size[0]) - 1) <= _ASPECT_TOLERANCE

    def validate_size(self, width: int, height: int) -> None:
        if not self.matches_aspect(width, height):
            message = "the image is {} x {}, not of the ignore mask's proportions, {} x {}"
            raise ImageError(message.format(width, height, *self.size))

    def create_view_masks(
        self, grid: TileGrid, view_size: int, config: MaskMarginConfig, device: torch.device
    ) -> ViewMasks:
        boxes = [(0, 0, *self.size)] * grid.has_global_view + [self._scale_box(box, grid.size) for box in grid.tiles]
        visible_mask, valid_mask = _rasterize_views(self, tuple(boxes), view_size, config)
        if not (valid_views := np.flatnonzero(valid_mask.any((1, 2, 3))).tolist()):
            raise ImageError("the ignore mask leaves nothing to inspect")
        return ViewMasks(
            torch.from_numpy(visible_mask).to(device), torch.from_numpy(valid_mask).to(device), valid_views
        )

    def _scale_box(self, box: Box, image_size: tuple[int, int]) -> Box:
        left, top, right, bottom = (
            edge / length * mask_length
            for edge, length, mask_length in zip(box, image_size * 2, self.size * 2, strict=True)
        )
        return int(left), int(top), math.ceil(right), math.ceil(bottom)


def inpaint_masked_pixels(pixels: Tensor, visible_mask: Tensor) -> Tensor:
    """Fill (B, H, W, 3) uint8 `pixels` smoothly from their surroundings, where (B, 1, H, W) `visible_mask` is False."""
    weights = visible_mask.float()
    pyramid = [torch.cat([pixels.permute(0, 3, 1, 2).float() * weights, weights], 1)]
    while max(pyramid[-1].shape[-2:]) > 1:
        height, width = map(int, pyramid[-1].shape[-2:])
        pyramid.append(functional.avg_pool2d(functional.pad(pyramid[-1], (0, width % 2, 0, height % 2)), 2))
    filled = pyramid[-1][:, :3] / pyramid[-1][:, 3:].clamp(min=1e-9)
    for level in reversed(pyramid[:-1]):
        filled = level[:, :3] + (1 - level[:, 3:]) * functional.interpolate(filled, level.shape[-2:], mode="bilinear")
    return filled.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


@lru_cache(maxsize=4)
def _rasterize_views(
    ignore_mask: IgnoreMask, boxes: tuple[Box, ...], view_size: int, config: MaskMarginConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return arrays, because tensors that were created during an export must not be cached."""
    dilated = Image.fromarray(ndimage.maximum_filter(ignore_mask.mask, config.dilation_size))
    seam_size, stride = int(view_size * config.seam_fraction) // 2 * 2 + 1, config.valid_mask_stride
    visible_masks, valid_masks = [], []
    for box in boxes:
        coverage = np.asarray(dilated.crop(box).convert("F").resize((view_size, view_size), Image.Resampling.BOX))
        is_inpainted = ndimage.maximum_filter(coverage > 0, config.dilation_size)
        is_unscored = ndimage.maximum_filter(is_inpainted, seam_size)[stride // 2 :: stride, stride // 2 :: stride]
        visible_masks.append(~is_inpainted)
        valid_masks.append(~is_unscored)
    return np.stack(visible_masks)[:, None], np.stack(valid_masks)[:, None].astype(np.float32)
