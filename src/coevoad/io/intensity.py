"""Converts samples of more than 8 bits to uint8."""

import math

import numpy as np
from pydantic import model_validator

from coevoad.errors import CoevoadError, ImageError
from coevoad.frozen_config import FrozenConfig

_STANDARD_BIT_DEPTHS = (8, 10, 12, 14, 16)
# Samples that exceed a bit depth count as outliers (hot pixels, specular highlights) up to the first fraction, and
# imply the next depth from the second. The estimate is interpolated in between, so that no single pixel decides it.
_OUTLIER_FRACTION, _SIGNIFICANT_FRACTION = 0.0005, 0.002
_MIN_OUTLIER_PIXEL_COUNT = 4
_MAX_CLIPPED_FRACTION = 0.05
_MIN_CONTRAST = 8  # On the 0-255 scale.
_CHUNK_SAMPLE_COUNT = 2**22
_RANGE_INSTRUCTION = "say which values are black and white, with --range LOW HIGH or --bits N"


class IntensityRange(FrozenConfig):
    """The sample values that map to 0 and 255."""

    black: float
    white: float

    @model_validator(mode="after")
    def _validate_order(self) -> IntensityRange:
        if self.black >= self.white:
            raise ValueError(f"a range runs from low to high, not from {self.black:g} to {self.white:g}")
        return self

    @classmethod
    def from_bit_depth(cls, bit_depth: float) -> IntensityRange:
        return cls(black=0, white=2**bit_depth - 1)


def parse_intensity_range(bits: int | None, value_range: tuple[float, float] | None) -> IntensityRange | None:
    """Validate a user's `--bits` and `--range`. Return None if both are None."""
    if bits is not None and value_range is not None:
        raise CoevoadError(f"give the bits ({bits}) or the range {tuple(value_range)}, not both")
    if bits is not None:
        if not 8 <= bits <= 32:
            raise CoevoadError(f"a camera's depth is 8 to 32 bits, not {bits}")
        return IntensityRange.from_bit_depth(bits)
    if value_range is None:
        return None
    low, high = value_range
    if not -math.inf < low < high < math.inf:
        raise CoevoadError(f"a range runs from low to high, not from {low:g} to {high:g}")
    return IntensityRange(black=low, white=high)


def convert_to_uint8(samples: np.ndarray, intensity_range: IntensityRange | None) -> np.ndarray:
    """Scale (H, W, C) `samples` to 0-255. If `intensity_range` is None, it is estimated from the samples."""
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        invalid_count = np.count_nonzero(~np.isfinite(samples))
        raise ImageError(f"{invalid_count} samples are not numbers (NaN or infinite) and can't be inspected: fill them")
    if intensity_range is None:
        intensity_range = _estimate_range(samples)
        _check_contrast(samples, intensity_range)
    elif np.count_nonzero(samples > intensity_range.white) > _MAX_CLIPPED_FRACTION * samples.size:
        raise ImageError(
            f"values reach {samples.max():g}, and white is set to {intensity_range.white:g}: {_RANGE_INSTRUCTION}"
        )
    output = np.empty(samples.shape, np.uint8)
    row_count = max(_CHUNK_SAMPLE_COUNT // samples[0].size, 1)
    for start in range(0, len(samples), row_count):
        rows = slice(start, start + row_count)
        output[rows] = np.rint(_scale_samples(samples[rows], intensity_range)).clip(0, 255)
    return output


def estimate_bit_depth(samples: np.ndarray) -> float:
    """Return the lowest standard depth that fits nearly all (H, W, C) `samples`, or a value between two depths.

    A file does not record how many of its bits the sensor used.
    """
    outlier_count = max(_OUTLIER_FRACTION * samples.size, _MIN_OUTLIER_PIXEL_COUNT * samples.shape[2])
    significant_count = outlier_count * _SIGNIFICANT_FRACTION / _OUTLIER_FRACTION
    overflow_counts = [np.count_nonzero(samples >= 2**bit_depth) for bit_depth in _STANDARD_BIT_DEPTHS[:-1]]
    step_count = float(np.interp(overflow_counts, (outlier_count, significant_count), (0, 1)).sum())
    return _STANDARD_BIT_DEPTHS[0] + 2 * step_count


def round_up_bit_depth(bit_depth: float) -> int:
    return next(standard_depth for standard_depth in _STANDARD_BIT_DEPTHS if standard_depth >= bit_depth)


def _estimate_range(samples: np.ndarray) -> IntensityRange:
    minimum, maximum = float(samples.min()), float(samples.max())
    if not 0 <= minimum <= maximum <= 65535:
        raise ImageError(f"values run from {minimum:g} to {maximum:g}, outside 0 to 65535: {_RANGE_INSTRUCTION}")
    if samples.dtype.kind == "b" or (samples.dtype.kind == "f" and maximum <= 1):
        return IntensityRange(black=0, white=1)
    return IntensityRange.from_bit_depth(estimate_bit_depth(samples))


def _check_contrast(samples: np.ndarray, intensity_range: IntensityRange) -> None:
    """Reject a height map or thermal image that spans so little of `intensity_range` that it would become uniform."""
    stride = max(math.isqrt(samples.size // 2**18), 1)
    subsample = _scale_samples(samples[::stride, ::stride], intensity_range).reshape(-1, samples.shape[2])
    low, high = np.quantile(subsample, [_SIGNIFICANT_FRACTION, 1 - _SIGNIFICANT_FRACTION], axis=0)
    is_rounding_lossy = np.abs(subsample - np.rint(subsample)).max() > 0.01
    if is_rounding_lossy and (high - low).max() < _MIN_CONTRAST:
        raise ImageError(
            f"values run only from {samples.min():g} to {samples.max():g}, and would become a uniform gray: "
            f"{_RANGE_INSTRUCTION}"
        )


def _scale_samples(samples: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    black, white = intensity_range.black, intensity_range.white
    return (samples.astype(np.float64) - black) * (255 / (white - black))
