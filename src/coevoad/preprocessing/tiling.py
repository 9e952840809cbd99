"""Covers a large or long image with overlapping tiles, and merges their maps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from coevoad.errors import ImageError
from coevoad.frozen_config import FrozenConfig
from coevoad.preprocessing.roi import Roi

Box = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.
MIN_TILE_SIZE, MAX_TILE_COUNT = 64, 600


class TilingConfig(FrozenConfig):
    """An image that is larger than `tile_size` is tiled.

    Without `tile_size`, an `automatic` tiling cuts images past the two untiled limits into `default_tile_size`.
    """

    tile_size: int | None = Field(None, ge=MIN_TILE_SIZE)
    automatic: bool = True
    max_untiled_size: PositiveInt = 1280
    max_untiled_aspect: float = Field(3, ge=1)
    default_tile_size: int = Field(896, ge=MIN_TILE_SIZE)
    overlap: float = Field(0.2, gt=0, le=0.5)

    @property
    def is_enabled(self) -> bool:
        return self.tile_size is not None or self.automatic

    @property
    def untiled_size_limit(self) -> int:
        return self.tile_size or self.max_untiled_size

    def needs_tiles(self, width: Any, height: Any) -> Any:
        """Return a bool for ints, and a bool tensor for tensors."""
        is_large = (width > self.untiled_size_limit) | (height > self.untiled_size_limit)
        return (is_large | self._is_strip(width, height)) & self.is_enabled

    def create_grid(self, width: int, height: int) -> TileGrid:
        if not self.needs_tiles(width, height):
            return TileGrid((width, height))
        tile_size = min(self.tile_size or self.default_tile_size, 2 * min(width, height))
        tile_width, tile_height = min(tile_size, width), min(tile_size, height)
        lefts, tops = self._compute_starts(width, tile_width), self._compute_starts(height, tile_height)
        if len(lefts) * len(tops) > MAX_TILE_COUNT:
            raise ImageError(
                f"{width} x {height} needs {len(lefts) * len(tops)} tiles of {tile_width} x {tile_height}; "
                f"the limit is {MAX_TILE_COUNT}: use a larger tile, or cut the image"
            )
        tiles = tuple((left, top, left + tile_width, top + tile_height) for top in tops for left in lefts)
        # A global view shows defects that are larger than a tile, but a strip resized to a square shows nothing.
        return TileGrid((width, height), not self._is_strip(width, height), tiles, self.overlap)

    def _is_strip(self, width: Any, height: Any) -> Any:
        return (width > self.max_untiled_aspect * height) | (height > self.max_untiled_aspect * width)

    def _compute_starts(self, length: int, tile_length: int) -> list[int]:
        count = math.ceil((length - tile_length) / (tile_length * (1 - self.overlap))) + 1
        return np.rint(np.linspace(0, length - tile_length, count)).astype(int).tolist()


@dataclass(frozen=True)
class TileGrid:
    """The positions of an image's views: first the global view, if it has one, and then the tiles.

    `size` is the image's width and height. Only an untiled image can have a `roi`.
    """

    size: tuple[int, int]
    has_global_view: bool = True
    tiles: tuple[Box, ...] = ()
    overlap: float = 0.0
    roi: Roi | None = None

    @property
    def boxes(self) -> list[Box]:
        return [(0, 0, *self.size), *self.tiles] if self.has_global_view else list(self.tiles)

    @property
    def view_count(self) -> int:
        return self.has_global_view + len(self.tiles)

    def merge_maps(self, maps: Tensor) -> Tensor:
        """Merge the views' (V, C, h, w) `maps` into the image's (C, H, W), at about the tiles' resolution."""
        if self.roi:
            return self.roi.restore_maps(maps[0])
        if not self.tiles:
            return maps[0]
        blended = self._blend_tiles(maps[-len(self.tiles) :])
        return torch.maximum(blended, _resize_planes(maps[0], *blended.shape[1:])) if self.has_global_view else blended

    def _blend_tiles(self, maps: Tensor) -> Tensor:
        """Average overlapping tiles, with weights that fall toward each tile's edges."""
        left, top, right, bottom = self.tiles[0]
        scales = int(maps.shape[-1]) / (right - left), int(maps.shape[-2]) / (bottom - top)
        width, height = (round(length * scale) for length, scale in zip(self.size, scales, strict=True))
        sums = maps.new_zeros(maps.shape[1] + 1, height, width)  # The last plane sums the weights.
        for planes, box in zip(maps, self.tiles, strict=True):
            left, top, right, bottom = (round(edge * scale) for edge, scale in zip(box, scales * 2, strict=True))
            weights = torch.outer(*(self._build_ramp(length, maps.device) for length in (bottom - top, right - left)))
            weighted = weights * _resize_planes(planes, bottom - top, right - left)
            sums[:, top:bottom, left:right] += torch.cat([weighted, weights[None]])
        return sums[:-1] / sums[-1]

    def _build_ramp(self, length: int, device: torch.device) -> Tensor:
        edge_distances = length / 2 - (torch.arange(length, device=device) + 0.5 - length / 2).abs()
        return (edge_distances / (length * self.overlap)).clamp(max=1) ** 2


def _resize_planes(planes: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(planes[None], (height, width), mode="bilinear")[0]
