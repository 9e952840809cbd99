"""Decodes any supported file, stream, Pillow image or array to 8-bit RGB, with the EXIF orientation applied."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from PIL import Image

from coevoad.errors import ImageError
from coevoad.io.completeness import check_not_preallocated
from coevoad.io.high_bit_depth import (
    decode_full_depth,
    decode_high_depth_gray,
    get_header_range,
    is_high_depth_gray,
    is_truncated_by_pillow,
)
from coevoad.io.intensity import IntensityRange, convert_to_uint8, estimate_bit_depth, round_up_bit_depth
from coevoad.io.opening import ImageSource, apply_exif_orientation, check_size, open_image

ImageInput = ImageSource | np.ndarray


def read_image(source: ImageInput, intensity_range: IntensityRange | None = None) -> Image.Image:
    """`intensity_range` applies only to samples of more than 8 bits. If it is None, their bit depth is estimated."""
    if isinstance(source, np.ndarray):
        return _convert_array(source, intensity_range)
    with open_image(source) as image:
        check_not_preallocated(image)
        if is_truncated_by_pillow(image):
            return _convert_array(decode_full_depth(image), intensity_range or get_header_range(image))
        if not is_high_depth_gray(image):
            return _convert_to_rgb(apply_exif_orientation(image))
        samples = decode_high_depth_gray(image)
        if image.mode == "F" and intensity_range is None:
            _check_float_samples(samples)
        return _convert_array(samples, intensity_range)


def estimate_intensity_range(sources: Iterable[ImageInput]) -> IntensityRange | None:
    """Return the range of the lowest standard bit depth that fits all `sources`. Unreadable images are ignored.

    Return None if no image has integer samples of an unknown bit depth.
    """
    bit_depths = []
    for source in sources:
        with suppress(ImageError):
            if (samples := _read_samples_of_unknown_depth(source)) is not None and samples.dtype.kind in "ui":
                bit_depths.append(round_up_bit_depth(estimate_bit_depth(_split_alpha(samples)[0])))
    return IntensityRange.from_bit_depth(max(bit_depths)) if bit_depths else None


def _read_samples_of_unknown_depth(source: ImageInput) -> np.ndarray | None:
    if isinstance(source, np.ndarray):
        return None if source.dtype == np.uint8 else source
    with open_image(source) as image:
        if is_truncated_by_pillow(image):
            return None if get_header_range(image) else decode_full_depth(image)
        return decode_high_depth_gray(image) if is_high_depth_gray(image) else None


def _check_float_samples(samples: np.ndarray) -> None:
    """Floats are brightness values if they are at most 1 or all integers. Others, such as heights, need a range."""
    if samples.max() > 1 and (samples != np.rint(samples)).any():
        raise ImageError(
            f"the file holds measurements from {samples.min():g} to {samples.max():g}, not brightness: "
            "say which values are black and white, with --range LOW HIGH"
        )


def _convert_array(array: np.ndarray, intensity_range: IntensityRange | None) -> Image.Image:
    color, alpha = _split_alpha(array)
    del array  # This frees a large file's samples before the Pillow image is allocated.
    if color.dtype != np.uint8:
        color = convert_to_uint8(color, intensity_range)
    image = Image.fromarray(color[..., 0] if color.shape[2] == 1 else color)
    if alpha is not None and alpha.min() < alpha.max():
        alpha_range = IntensityRange(black=0, white=255 if alpha.dtype == np.uint8 else float(alpha.max()))
        image.putalpha(Image.fromarray(convert_to_uint8(alpha, alpha_range)[..., 0]))
    return _convert_to_rgb(image)


def _split_alpha(array: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Validate `array`, and return its (H, W, 1 or 3) color channels and its (H, W, 1) alpha, if it has one."""
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] not in (1, 2, 3, 4) or array.dtype.kind not in "buif":
        raise ImageError(f"an array must hold numbers as height x width (x 3 for RGB), not {array.dtype} {array.shape}")
    check_size(array.shape[1], array.shape[0])
    array = np.atleast_3d(array)
    return (array[..., :-1], array[..., -1:]) if array.shape[2] in (2, 4) else (array, None)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Composite `image` over white. A constant alpha is dropped, because cameras fill that channel with any value."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    min_alpha, max_alpha = image.getchannel("A").getextrema()
    if min_alpha == max_alpha:
        return image.convert("RGB")
    composite = Image.new("RGB", image.size, "white")
    composite.paste(image, mask=image)
    return composite
