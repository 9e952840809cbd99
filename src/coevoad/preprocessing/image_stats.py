"""Statistics of a whole image, from which the quality checks tell whether the part can be seen."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from coevoad.frozen_config import FrozenConfig
from coevoad.preprocessing.batching import TensorBatch, list_chunks
from coevoad.preprocessing.edges import EdgeConfig, compute_edge_strength, pool_cells

_VIEWS_PER_CHUNK = 4
_MIDDLE_GRAY = 128
_RESIZE_BLUR_ROWS = 4  # Resizing blurs the edge of a band over this many rows.


class QualityConfig(FrozenConfig):
    """Intensities and edge strengths are in 8-bit levels."""

    # A cluster of hot pixels gives an edge to four cells, so contrast is the fifth strongest edge.
    contrast_rank: PositiveInt = 5
    # Sharpness compares this fraction of the strongest steps over 1 pixel with those over `long_step` pixels.
    strongest_step_fraction: PositiveFloat = 0.01
    long_step: PositiveInt = 8
    # Lost rows are a flat black or gray band of this fraction of the height, which starts with a step of
    # `min_band_step` across `min_band_width` of the width.
    min_band_fraction: PositiveFloat = 0.03
    max_black_fill: float = 16.0
    min_band_step: float = 8.0
    min_band_width: float = 0.9
    # An image is blank below the contrast that sensor noise can give. It needs more if it is dark or bright, and
    # most if its sharpness is under `soft_sharpness`, as is the shading of an empty fixture.
    dark_brightness: float = 24.0
    bright_brightness: float = 232.0
    noise_contrast: float = 4.0
    clipped_contrast: float = 12.0
    soft_contrast: float = 16.0
    soft_sharpness: float = 0.5
    # Relative to the normal images of an adapted model.
    size_tolerance: float = 0.1
    blank_brightness_tolerance: float = 0.3
    blank_brightness_margin: float = 2.0


@dataclass(frozen=True)
class ImageQualityStats(TensorBatch):
    """Scalars for an image, or (V,) for its views. Intensities are in 8-bit levels.

    Attributes:
        brightness: The mean intensity.
        intensity_span: The highest intensity less the lowest.
        contrast: The strongest edge that is not a hot pixel's.
        edge_density: The mean strength of all edges, which falls as less of the part is in view.
        sharpness: The fraction of the strongest edges' step that lies between neighboring pixels.
        has_lost_rows: 1 if the image breaks off into a flat band, else 0.
    """

    brightness: Tensor
    intensity_span: Tensor
    contrast: Tensor
    edge_density: Tensor
    sharpness: Tensor
    has_lost_rows: Tensor

    def get_drift_measures(self) -> dict[str, float]:
        """Return the statistics that show a line's drift, under their public names."""
        values = self.brightness, self.edge_density, self.sharpness
        return {name: float(value) for name, value in zip(DRIFT_MEASURES, values, strict=True)}


DRIFT_MEASURES = ("brightness", "detail", "sharpness")


def compute_image_stats(
    pixels: Tensor, has_global_view: bool, config: QualityConfig, edge_config: EdgeConfig
) -> ImageQualityStats:
    """Return one image's statistics from its (V, S, S, 3) views. Beside a global view, tiles add only extremes."""
    chunks = list_chunks(len(pixels), _VIEWS_PER_CHUNK)
    views = ImageQualityStats.concatenate([_compute_view_stats(pixels[rows], config, edge_config) for rows in chunks])
    overview = views.select_rows(slice(1)) if has_global_view else views
    return ImageQualityStats(
        brightness=overview.brightness.mean(),
        intensity_span=views.intensity_span.max(),
        contrast=views.contrast.max(),
        edge_density=overview.edge_density.mean(),
        sharpness=overview.sharpness.mean(),
        has_lost_rows=overview.has_lost_rows.min(),
    )


def _compute_view_stats(pixels: Tensor, config: QualityConfig, edge_config: EdgeConfig) -> ImageQualityStats:
    gray = pixels.permute(0, 3, 1, 2).contiguous().float().mean(1)
    edges = compute_edge_strength(pool_cells(pixels, edge_config)).flatten(1)
    short_steps, long_steps = (
        _average_strongest_steps(gray, distance, edge_config.cell_size, config.strongest_step_fraction)
        for distance in (1, config.long_step)
    )
    return ImageQualityStats(
        brightness=gray.mean((1, 2)),
        intensity_span=gray.amax((1, 2)) - gray.amin((1, 2)),
        contrast=edges.topk(config.contrast_rank).values.amin(1),
        edge_density=edges.mean(1),
        sharpness=short_steps / long_steps.clamp(min=1),
        has_lost_rows=_detect_lost_rows(gray, config).float(),
    )


def _average_strongest_steps(gray: Tensor, distance: int, line_stride: int, fraction: float) -> Tensor:
    lines = torch.cat([gray[:, ::line_stride], gray.mT[:, ::line_stride]], 1)
    steps = (lines[..., distance:] - lines[..., :-distance]).flatten(1).abs()
    return steps.topk(max(int(fraction * steps.shape[1]), 1)).values.mean(1)


def _detect_lost_rows(gray: Tensor, config: QualityConfig) -> Tensor:
    """A plain background is flat too, but no part ends across nearly the whole width. Letterbox bars are allowed."""
    row_means, is_flat = gray.mean(2), gray.amax(2) - gray.amin(2) < 1
    # Drivers fill with black, and JPEG decoders with middle gray.
    is_fill = is_flat & ((row_means <= config.max_black_fill) | ((row_means - _MIDDLE_GRAY).abs() <= 1))
    band_height, gap = max(int(config.min_band_fraction * gray.shape[1]), 1), _RESIZE_BLUR_ROWS
    starts_band = functional.avg_pool1d(is_fill.float()[:, None], band_height, 1)[:, 0, gap:] > 0.99
    count = starts_band.shape[1]
    has_step = (gray[:, :count] - row_means[:, gap : gap + count, None]).abs() > config.min_band_step
    return ((starts_band & (has_step.float().mean(2) > config.min_band_width)).float().amax(1) > 0) & ~is_fill[:, 0]
