"""Reads binary masks from label images, soft-edged or lossy images and transparent layers. Rejects ambiguous ones."""

import numpy as np
from PIL import Image
from scipy import ndimage

from coevoad.errors import ImageError
from coevoad.io.high_bit_depth import decode_high_depth_gray, is_high_depth_gray
from coevoad.io.opening import apply_exif_orientation, open_image
from coevoad.io.reading import ImageInput

_MAX_LABEL_COUNT = 32
_MAX_EDGE_FRACTION = 0.1  # In a label image, at most this fraction of pixels differ from their left neighbor.
_MAX_MEAN_NOISE, _MAX_PEAK_NOISE = 16, 64  # Compression noise on the 0-255 scale: over 5 x 5 pixels, and in one.
_MAX_RAMP_FRACTION = 0.04  # The widest transition from black to white, relative to the longer image dimension.
_MAX_AMBIGUOUS_FRACTION = 0.01
_BACKGROUND_ERROR = "the mask's background is not black: mark in white on black, or on a transparent layer"
_PHOTO_ERROR = (
    "the mask looks like a photo, so what is marked is unclear: paint in white on black, or on a transparent layer"
)


def read_mask(source: ImageInput) -> np.ndarray:
    """Return (H, W) bool, true in the foreground."""
    if isinstance(source, np.ndarray):
        if source.ndim not in (2, 3) or not source.size:
            raise ImageError(f"a mask must be height x width, not {source.shape}")
        return _binarize_intensities(source[..., :3].max(2) if source.ndim == 3 else source, is_lossy=False)
    with open_image(source) as image:
        if is_high_depth_gray(image):
            intensities = decode_high_depth_gray(image)
        else:
            intensities = _extract_intensities(apply_exif_orientation(image))
        return _binarize_intensities(intensities, is_lossy=image.format in ("JPEG", "MPO"))


def read_gt_mask(source: ImageInput) -> np.ndarray:
    """Read a ground-truth mask of defects. Reject one that appears inverted, with dark defects on white."""
    mask = read_mask(source)
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    if 0.75 < mask.mean() < 1 and border.mean() > 0.9:
        raise ImageError(_BACKGROUND_ERROR)
    return mask


def compute_mask_coverage(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return (height, width) float32: the fraction of each output pixel that `mask` covers."""
    if mask.shape == (height, width):
        return mask.astype(np.float32)
    return np.array(Image.fromarray(mask.astype(np.float32)).resize((width, height), Image.Resampling.BOX))


def resize_mask(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize bilinearly and threshold at 0.5, as the paper does. A thin region can disappear."""
    return np.asarray(Image.fromarray(mask).convert("L").resize((width, height), Image.Resampling.BILINEAR)) > 127


def _extract_intensities(image: Image.Image) -> np.ndarray:
    """Return (H, W) foreground intensities: the gray value, the alpha, the largest channel or the palette index."""
    if image.mode != "P" and len(image.getbands()) == 1:
        return np.asarray(image)
    rgba = np.asarray(image.convert("RGBA"))
    brightness, alpha = np.maximum(np.maximum(rgba[..., 0], rgba[..., 1]), rgba[..., 2]), rgba[..., 3]
    if alpha.min() == 0 < alpha.max():  # The mask is on a transparent layer, in any color.
        if not _is_piecewise_constant(brightness[alpha == alpha.max()][None]):  # It is a photo with erased areas.
            raise ImageError(_PHOTO_ERROR)
        return alpha
    if 0 < brightness.min() == brightness.max() and (rgba[..., :3] < brightness[..., None]).any():
        raise ImageError(_BACKGROUND_ERROR)  # Foreground and background differ only in hue.
    return np.asarray(image) if image.mode == "P" and not brightness.any() else brightness


def _binarize_intensities(intensities: np.ndarray, is_lossy: bool) -> np.ndarray:
    minimum, maximum = float(intensities.min()), float(intensities.max())
    if maximum <= 0:
        return np.zeros(intensities.shape, bool)
    if not is_lossy and _is_label_image(intensities):  # A label can be as low as 1.
        if 0 < minimum < maximum:
            raise ImageError(_BACKGROUND_ERROR)
        return intensities > 0
    is_faint = intensities.dtype == np.uint8 and maximum < _MAX_PEAK_NOISE
    if is_faint and ndimage.uniform_filter(intensities, 5).max() < _MAX_MEAN_NOISE:
        return np.zeros(intensities.shape, bool)
    _check_bimodal(intensities, maximum)
    return intensities > maximum / 2


def _is_label_image(intensities: np.ndarray) -> bool:
    if intensities.dtype != np.uint8:
        return intensities.dtype == bool or _is_piecewise_constant(intensities)
    labels = Image.fromarray(intensities).getcolors(_MAX_LABEL_COUNT)
    if labels is None:
        return False
    return len(labels) <= 2 or (_is_piecewise_constant(intensities) and not _has_soft_edges(intensities))


def _has_soft_edges(intensities: np.ndarray) -> bool:
    """Return whether there are faint pixels, and all of them are near bright ones."""
    is_bright = intensities > 127
    is_faint = (intensities > 0) & ~is_bright
    return bool(is_faint.any() and ndimage.maximum_filter(is_bright, 25)[is_faint].all())


def _is_piecewise_constant(intensities: np.ndarray) -> bool:
    return int(np.count_nonzero(intensities[:, 1:] != intensities[:, :-1])) <= _MAX_EDGE_FRACTION * intensities.size


def _check_bimodal(intensities: np.ndarray, maximum: float) -> None:
    """Raise `ImageError` unless intermediate values occur only at edges between background and foreground."""
    is_background = intensities <= _MAX_MEAN_NOISE / 255 * maximum
    is_foreground = intensities >= 0.75 * maximum
    if is_foreground.all():
        return
    kernel_size = 2 * round(_MAX_RAMP_FRACTION * max(intensities.shape)) + 9
    is_edge = ndimage.maximum_filter(is_background, kernel_size) & ndimage.maximum_filter(is_foreground, kernel_size)
    if not is_background.any() or (~is_background & ~is_foreground & ~is_edge).mean() > _MAX_AMBIGUOUS_FRACTION:
        raise ImageError(_PHOTO_ERROR)
