"""The paper's training augmentation, applied at the image's original size.

torchvision's transform classes and its `gaussian_noise` draw from torch's global generator, which all threads share.
So every random value here comes from the caller's `rng`, and is passed to torchvision's functional v2 transforms.
"""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from coevoad.datasets.training_samples import ImageMaskPair, SquareResize

_STEP_PROBABILITY = 0.5
_MIN_CROP_SIZE = 8
# The strengths are the defaults of Albumentations 1.3.1, which the paper uses, except for the angle.
_MAX_ANGLE_DEGREES = 30
_COLOR_STRENGTH = 0.2
_NOISE_VARIANCE_RANGE = (10, 50)  # Of intensities from 0 to 255.
_BLUR_KERNEL_SIZES = (3, 5, 7)


def create_mosaic(tiles: Sequence[ImageMaskPair]) -> ImageMaskPair:
    """Arrange four `tiles` in a 2 x 2 grid, each resized to half the longer dimension of the first."""
    _, first_mask = tiles[0]
    resize = SquareResize(max(max(first_mask.shape) // 2, _MIN_CROP_SIZE), keep_thin_defects=False)
    images, masks = zip(*(resize(image, mask) for image, mask in tiles), strict=True)
    return _concatenate_grid(images), _concatenate_grid(masks) > 0


def augment_sample(rng: Generator, image: np.ndarray, mask: np.ndarray) -> ImageMaskPair:
    """Augment an (H, W, 3) uint8 `image` and its (H, W) bool `mask`. The result depends only on the arguments.

    The returned mask is empty only if `mask` is, so the sample's label stays correct.
    """
    if mask.any() and rng.random() < _STEP_PROBABILITY:
        image, mask = _crop_around_defect(rng, image, mask)
    if rng.random() < _STEP_PROBABILITY:
        image, mask = _rotate_sample(image, mask, rng.uniform(-_MAX_ANGLE_DEGREES, _MAX_ANGLE_DEGREES))
    if rng.random() < _STEP_PROBABILITY:
        quarter_turns = int(rng.integers(4))
        image, mask = np.rot90(image, quarter_turns), np.rot90(mask, quarter_turns)
    image = _perturb_intensities(rng, image)
    if rng.random() < _STEP_PROBABILITY:
        transform = (_apply_box_blur, _apply_gaussian_blur, _jitter_colors)[rng.integers(3)]
        image = np.asarray(transform(rng, Image.fromarray(image)))
    return image, mask


def _import_transforms() -> ModuleType:
    """Importing torchvision takes seconds, and only the paper's training needs it."""
    from torchvision.transforms.v2 import functional

    return functional


def _concatenate_grid(tiles: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.concatenate(tiles[:2], 1), np.concatenate(tiles[2:], 1)])


def _crop_around_defect(rng: Generator, image: np.ndarray, mask: np.ndarray) -> ImageMaskPair:
    """Crop a square of half the shorter dimension. It contains a random anomalous pixel, so the label holds."""
    size, anomalous_pixels = max(min(mask.shape) // 2, _MIN_CROP_SIZE), np.argwhere(mask)
    pixel = anomalous_pixels[rng.integers(len(anomalous_pixels))]
    top, left = np.clip(pixel - rng.integers(size, size=2), 0, np.array(mask.shape) - size)
    return image[top : top + size, left : left + size], mask[top : top + size, left : left + size]


def _rotate_sample(image: np.ndarray, mask: np.ndarray, angle_degrees: float) -> ImageMaskPair:
    """Return the sample unchanged if the rotation would move the whole defect out of the image."""
    rotated_mask = _rotate_array(mask, angle_degrees, "nearest")
    if rotated_mask.any() != mask.any():
        return image, mask
    return _rotate_array(image, angle_degrees, "bilinear"), rotated_mask


def _rotate_array(array: np.ndarray, angle_degrees: float, interpolation: str) -> np.ndarray:
    """Rotate an (H, W) or (H, W, 3) `array` about its center, with a reflected border.

    torchvision fills the corners with a constant, which would look like a defect, so the array is padded first. NumPy
    pads it, since torchvision can't reflect by more than the array's size, which an elongated image needs.
    """
    transforms, (height, width) = _import_transforms(), array.shape[:2]
    sin, cos = abs(math.sin(math.radians(angle_degrees))), abs(math.cos(math.radians(angle_degrees)))
    extents = ((height, height * cos + width * sin), (width, width * cos + height * sin))
    margins = [(max(math.ceil((extent - length) / 2), 0) + 1,) * 2 for length, extent in extents]
    padded = Image.fromarray(np.pad(array, margins + [(0, 0)] * (array.ndim - 2), "reflect"))
    rotated = transforms.rotate(padded, angle_degrees, transforms.InterpolationMode(interpolation))
    return np.asarray(transforms.center_crop(rotated, [height, width]))


def _perturb_intensities(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Apply a random gain and offset, and Gaussian noise. torchvision has no additive brightness."""
    intensities = image.astype(np.float32)
    if rng.random() < _STEP_PROBABILITY:
        intensities = intensities * _sample_color_factor(rng) + 255 * rng.uniform(-_COLOR_STRENGTH, _COLOR_STRENGTH)
    if rng.random() < _STEP_PROBABILITY:
        intensities += rng.uniform(*_NOISE_VARIANCE_RANGE) ** 0.5 * rng.standard_normal(image.shape, np.float32)
    return intensities.clip(0, 255).astype(np.uint8)


def _apply_box_blur(rng: Generator, image: Image.Image) -> Image.Image:
    """Apply a 3 x 3 box filter, which torchvision lacks."""
    return image.filter(ImageFilter.BoxBlur(1))


def _apply_gaussian_blur(rng: Generator, image: Image.Image) -> Image.Image:
    """torchvision derives sigma from the kernel size as OpenCV does: 0.8, 1.1 or 1.4."""
    return _import_transforms().gaussian_blur(image, int(rng.choice(_BLUR_KERNEL_SIZES)))


def _jitter_colors(rng: Generator, image: Image.Image) -> Image.Image:
    transforms = _import_transforms()
    for adjust_image in (transforms.adjust_brightness, transforms.adjust_contrast, transforms.adjust_saturation):
        image = adjust_image(image, _sample_color_factor(rng))
    return transforms.adjust_hue(image, rng.uniform(-_COLOR_STRENGTH, _COLOR_STRENGTH))


def _sample_color_factor(rng: Generator) -> float:
    return rng.uniform(1 - _COLOR_STRENGTH, 1 + _COLOR_STRENGTH)
