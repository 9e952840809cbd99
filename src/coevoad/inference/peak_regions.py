"""Outlines the whole region around a peak of the patch logits, so that it is classified as one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from coevoad.model.region_config import RegionConfig
from coevoad.scorers.proposals import MASKED_LOGIT


@dataclass(frozen=True)
class PatchRegion:
    """`center` (x and y) and `size_fraction` place its crop, in fractions of the view. `patch_mask` is (h, w) bool."""

    view_index: int
    center: np.ndarray
    size_fraction: float
    patch_mask: np.ndarray


def outline_peak(logits: np.ndarray, view_index: int, median_logit: float, config: RegionConfig) -> PatchRegion:
    """Return the region around the highest of one view's (h, w) `logits`."""
    peak = logits.max()
    labels, _ = ndimage.label(logits >= peak - config.depth_fraction * max(peak - median_logit, 0), np.ones((3, 3)))
    mask = labels == labels.flat[logits.argmax()]
    positions = np.argwhere(mask)[:, ::-1]
    start, end = positions.min(0) / len(logits), (positions.max(0) + 1) / len(logits)
    for _ in range(config.halo_radius):  # It grows only downhill, so a nearby region with its own peak stays apart.
        mask |= (logits <= ndimage.maximum_filter(np.where(mask, logits, MASKED_LOGIT), 3)) & (logits > MASKED_LOGIT)
    size_fraction = max(config.crop_scale * float((end - start).max()), config.min_crop_fraction)
    return PatchRegion(view_index, (start + end) / 2, size_fraction, mask)


def split_region(
    logits: np.ndarray, region: PatchRegion, median_logit: float, config: RegionConfig
) -> Iterator[PatchRegion]:
    """Yield squares that cover `region`, highest first. Two things that touch form a single region on a map."""
    remaining, size = np.where(region.patch_mask, logits, MASKED_LOGIT), len(logits)
    min_logit = max(median_logit + config.min_piece_height * (float(remaining.max()) - median_logit), config.min_logit)
    radius = max(round(config.min_crop_fraction * size / 2), 1)
    while remaining.max() >= min_logit:
        row, column = divmod(int(remaining.argmax()), size)
        square = np.zeros_like(region.patch_mask)
        square[max(row - radius, 0) : row + radius + 1, max(column - radius, 0) : column + radius + 1] = True
        center = (np.array([column, row]) + 0.5) / size
        yield PatchRegion(region.view_index, center, config.min_crop_fraction, square & (remaining > MASKED_LOGIT))
        remaining[square] = MASKED_LOGIT
