"""Finds a small part on a plain background, and gives it most of the view.

Nothing is cropped away: the background is compressed into the view's margins.
"""

from dataclasses import dataclass

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from coevoad.frozen_config import FrozenConfig
from coevoad.preprocessing.edges import EdgeConfig, compute_edge_strength, compute_root_intensities
from coevoad.preprocessing.resize import get_size_tensor, resize_piecewise


class RoiConfig(FrozenConfig):
    # The fraction of the view's size that the background keeps at each edge.
    margin: float = Field(1 / 14, gt=0, lt=0.5)
    # The background's edge strength is the lowest of the strongest 1 / `background_divisor` of the cells in a border
    # whose width is 1 / `border_divisor` of the image.
    border_divisor: PositiveInt = 11
    background_divisor: PositiveInt = 4
    # A foreground edge is `edge_ratio` times as strong as the background's, and at least `min_edge_strength`.
    edge_ratio: PositiveFloat = 5.0
    min_edge_strength: PositiveFloat = 0.6
    # With edges in a smaller fraction of the cells, the image shows a surface with a defect, and not a part.
    min_edge_fraction: float = Field(0.02, ge=0, le=1)
    outlier_fraction: float = Field(0.005, ge=0, lt=0.5)
    padding: float = Field(0.02, ge=0)
    # Below `min_zoom`, the plain view is used.
    min_zoom: float = Field(1.001, ge=1)
    max_zoom: float = Field(2.5, ge=1)
    # The largest ratio between the two axes' zooms. The heads misread a part that is stretched further.
    max_stretch: float = Field(1.3, ge=1)


@dataclass(frozen=True)
class Roi:
    """`box` is (4,): left, top, right and bottom of what fills the view's center, as fractions of the image."""

    box: Tensor
    margin: float

    @property
    def zoom(self) -> Tensor:
        """(2,), along x and y."""
        return (1 - 2 * self.margin) / (self.box[2:] - self.box[:2])

    def to(self, device: torch.device | str) -> Roi:
        return Roi(self.box.to(device), self.margin)

    def extract_view(self, image: Tensor, view_size: int) -> Tensor:
        """Return the (view_size, view_size, C) view of an (H, W, C) uint8 `image`."""
        size, margin = get_size_tensor(image), round(view_size * self.margin)
        boundaries = torch.stack([0 * size, self.box[:2] * size, self.box[2:] * size, size], 1).round()
        return resize_piecewise(image, boundaries, (margin, view_size - 2 * margin, margin))

    def map_to_image(self, points: Tensor) -> Tensor:
        """Convert (..., 2) points, x and y, from fractions of the view to fractions of the image."""
        return _map_piecewise(points, (self.margin, 1 - self.margin), (self.box[:2], self.box[2:]))

    def restore_maps(self, maps: Tensor) -> Tensor:
        """Resample (C, s, s) maps of the view to the image's own proportions."""
        size = int(maps.shape[-1])
        indices, box = torch.arange(size, device=maps.device), self.box.to(maps.device)
        in_view = _map_piecewise((indices[:, None] + 0.5) / size, (box[:2], box[2:]), (self.margin, 1 - self.margin))
        positions = (in_view.T * size - 0.5).clamp(0, size - 1)
        weights_x, weights_y = (1 - (positions[..., None] - indices).abs()).clamp(min=0)
        return weights_y @ maps @ weights_x.T


def detect_foreground(view: Tensor, config: RoiConfig, edge_config: EdgeConfig) -> Roi:
    """Return the region of interest of the whole image's (S, S, 3) uint8 `view`."""
    edges = compute_edge_strength(compute_root_intensities(view[None], edge_config))[0, 0]
    width = len(edges) // config.border_divisor
    strips = edges[:width], edges[-width:], edges[:, :width], edges[:, -width:]
    border = torch.cat([strip.flatten() for strip in strips])
    background = border.topk(len(border) // config.background_divisor).values.min()
    foreground = (edges > (config.edge_ratio * background).clamp(min=config.min_edge_strength)).float()
    # (2, s): the fraction of the foreground's edges up to each column, and up to each row.
    cumulative = torch.stack([foreground.sum(0), foreground.sum(1)]).cumsum(1) / foreground.sum().clamp(min=1)
    start = (cumulative < config.outlier_fraction).float().mean(1) - config.padding
    end = (cumulative < 1 - config.outlier_fraction).float().mean(1) + 1 / len(edges) + config.padding
    max_extent = 1 - 2 * config.margin
    extent = (end - start).clamp(max_extent / config.max_zoom, max_extent)
    extent = torch.maximum(extent, extent.max() / config.max_stretch)
    extent = torch.where(foreground.mean() < config.min_edge_fraction, max_extent, extent)
    start = torch.minimum(((start + end - extent) / 2).clamp(min=config.margin), 1 - config.margin - extent)
    return Roi(torch.cat([start, start + extent]), config.margin)


def _map_piecewise(
    values: Tensor, knots: tuple[Tensor | float, Tensor | float], targets: tuple[Tensor | float, Tensor | float]
) -> Tensor:
    """Evaluate the piecewise linear function from (0, 0) to (1, 1) that maps each of two `knots` to its target."""
    (first, second), (low, high) = knots, targets
    return (
        low * (values / first).clamp(0, 1)
        + (high - low) * ((values - first) / (second - first)).clamp(0, 1)
        + (1 - high) * ((values - second) / (1 - second)).clamp(0, 1)
    )
