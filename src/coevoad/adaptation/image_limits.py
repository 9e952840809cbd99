"""Fits the limits of the quality checks to a part's normal images."""

import logging
from collections.abc import Sequence

import numpy as np

from coevoad.inference.encoded_image import EncodedImage
from coevoad.inference.quality_checks import compute_mean_similarity, detect_blank_image
from coevoad.model.config import ImageLimits
from coevoad.model.model import Model
from coevoad.preprocessing.image_stats import DRIFT_MEASURES, QualityConfig

# Fractions of the images' median, and the relative margin that a limit keeps from every image.
_MIN_EDGE_DENSITY, _MIN_SHARPNESS, _MARGIN = 0.6, 0.72, 0.1
_MIN_EXCESS_SHARPNESS = 0.4
_MIN_SIMILARITY = 0.7  # Badly damaged parts stay above it.
_SIZE_TOLERANCE = 0.03
logger = logging.getLogger(__name__)


def fit_blank_limits(model: Model, images: Sequence[EncodedImage]) -> ImageLimits | None:
    """Return limits for a part whose normal images are mostly blank, as in a dark field, and None for any other."""
    brightnesses = [
        float(image.stats.brightness) for image in images if detect_blank_image(image, model.config.imaging)
    ]
    return ImageLimits(blank_brightness=float(np.median(brightnesses))) if 2 * len(brightnesses) > len(images) else None


def fit_image_limits(model: Model, images: Sequence[EncodedImage]) -> ImageLimits:
    sizes = np.array([image.grid.size for image in images])
    size = images[0].grid.size if len(sizes) > 1 and (np.ptp(sizes, 0) <= _SIZE_TOLERANCE * sizes[0]).all() else None
    measures = [image.stats.get_drift_measures() for image in images]
    medians = {name: float(np.median([values[name] for values in measures])) for name in DRIFT_MEASURES}
    if blank_limits := fit_blank_limits(model, images):
        logger.warning("The good images are blank, so a frame with no part in it may pass too.")
        return blank_limits.replace_fields(size=size, medians=medians)
    return ImageLimits(
        size=size,
        medians=medians,
        min_edge_density=_compute_lower_limit([float(image.stats.edge_density) for image in images], _MIN_EDGE_DENSITY),
        min_sharpness=compute_sharpness_limit(
            [float(image.stats.sharpness) for image in images], model.config.imaging.quality
        ),
        max_contrast=(1 + _MARGIN) * max(float(image.stats.contrast) for image in images),
        min_similarity=min(
            _MIN_SIMILARITY, *(float(compute_mean_similarity(model, image)) - _MARGIN for image in images)
        ),
    )


def merge_image_limits(new: ImageLimits, stored: ImageLimits) -> ImageLimits:
    """Return the limits that admit what either admits."""
    has_same_size = new.size and stored.size and np.allclose(new.size, stored.size, _SIZE_TOLERANCE)
    return ImageLimits(
        size=stored.size if has_same_size else None,
        medians=new.medians,
        min_edge_density=min(new.min_edge_density, stored.min_edge_density),
        min_sharpness=min(new.min_sharpness, stored.min_sharpness),
        min_similarity=min(new.min_similarity, stored.min_similarity),
        max_contrast=max(new.max_contrast, stored.max_contrast),
        blank_brightness=stored.blank_brightness if new.blank_brightness is None else new.blank_brightness,
    )


def compute_sharpness_limit(values: Sequence[float], config: QualityConfig) -> float:
    """No blur lowers sharpness below that of a linear ramp, so soft images are also limited by their excess over it."""
    floor = 1 / config.long_step
    excess_limit = _compute_lower_limit([max(value - floor, 0) for value in values], _MIN_EXCESS_SHARPNESS)
    return max(_compute_lower_limit(values, _MIN_SHARPNESS), floor + excess_limit if excess_limit else 0)


def _compute_lower_limit(values: Sequence[float], fraction: float) -> float:
    """If `values` vary much, new ones will vary more: the limit is then as far below their minimum again."""
    median = float(np.median(values))
    return median * min(fraction, (1 - _MARGIN) * (min(values) / median) ** 2) if median else 0.0
