"""Decodes files with more than 8 bits per sample. Pillow reduces some to the high byte, which darkens 12-bit data."""

from typing import IO, cast

import numpy as np
from PIL import ExifTags, Image

from coevoad.errors import ImageError
from coevoad.io.intensity import IntensityRange
from coevoad.io.opening import apply_exif_orientation

# For each EXIF orientation: whether to mirror the stored image, and the counterclockwise 90° rotations after that.
_ORIENTATIONS = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}
# Values of the TIFF tags PhotometricInterpretation, ExtraSamples and PlanarConfiguration.
_WHITE_IS_ZERO, _PREMULTIPLIED_ALPHA, _SEPARATE_PLANES = 0, 1, 2


def is_truncated_by_pillow(image: Image.Image) -> bool:
    """Return whether the file of `image` needs `decode_full_depth`."""
    tiles = getattr(image, "tile", None)
    if not tiles:  # The image was created in memory, or is already decoded.
        return False
    if image.format == "PPM":
        return _get_pnm_max_value(image) > 255
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return max(_get_tiff_tag(image, ExifTags.Base.BitsPerSample, (8,))) > 8
    return image.format == "PNG" and ";16" in tiles[0].args


def decode_full_depth(image: Image.Image) -> np.ndarray:
    """Return the (H, W, C) samples, with the EXIF orientation applied."""
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's override decodes the file.
    is_mirrored, rotation_count = _ORIENTATIONS.get(orientation, (False, 0))
    samples = _decode_samples(image)
    return np.rot90(samples[:, ::-1] if is_mirrored else samples, rotation_count)


def is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def decode_high_depth_gray(image: Image.Image) -> np.ndarray:
    """Return the oriented (H, W) samples with 0 as black. Pillow inverts WhiteIsZero TIFF files only up to 8 bits."""
    samples = np.asarray(apply_exif_orientation(image))
    if image.format != "TIFF" or image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) != _WHITE_IS_ZERO:  # type: ignore[attr-defined]
        return samples
    if samples.dtype.kind != "f":
        return 2 ** _get_tiff_tag(image, ExifTags.Base.BitsPerSample, ())[0] - 1 - samples
    if samples.max() > 1:
        raise ImageError(f"the file is WhiteIsZero with floats up to {samples.max():g}: save it as BlackIsZero")
    return 1 - samples


def get_header_range(image: Image.Image) -> IntensityRange | None:
    """Return the range in a PNM header, unless its maximum is 65,535, which programs write for an unknown depth."""
    if image.format == "PPM" and (max_value := _get_pnm_max_value(image)) < 65535:
        return IntensityRange(black=0, white=max_value)
    return None


def _decode_samples(image: Image.Image) -> np.ndarray:
    import imagecodecs
    import tifffile

    file, tile = cast(IO[bytes], image.fp), image.tile[0]  # type: ignore[attr-defined]
    if file is None:
        raise ImageError("the image's file has been closed")
    file.seek(tile.offset if image.format == "PPM" else 0)
    if image.format == "PNG":
        return imagecodecs.png_decode(file.read())
    if image.format == "TIFF":
        samples = tifffile.imread(file, key=image.tell())
        is_planar = _get_tiff_tag(image, ExifTags.Base.PlanarConfiguration, 1) == _SEPARATE_PLANES
        return _resolve_extra_samples(image, np.moveaxis(samples, 0, 2) if is_planar else samples)
    shape = (image.height, image.width, len(image.getbands()))
    if tile.codec_name == "ppm_plain":
        return np.array(file.read().split(), np.uint32).reshape(shape)
    return np.frombuffer(file.read(), ">u2", np.prod(shape)).reshape(shape)


def _resolve_extra_samples(image: Image.Image, samples: np.ndarray) -> np.ndarray:
    """Return RGB, or RGB with straight alpha, from a TIFF's (H, W, C) `samples`. Other channels are dropped."""
    samples = samples[..., : len(image.getbands())]
    if _get_tiff_tag(image, ExifTags.Base.ExtraSamples, ())[:1] != (_PREMULTIPLIED_ALPHA,):
        return samples
    max_value, alpha = np.iinfo(samples.dtype).max, samples[..., 3:]
    color = (samples[..., :3] * (np.float32(max_value) / alpha.clip(min=1))).clip(max=max_value)
    return np.concatenate([color.astype(samples.dtype), alpha], 2)


def _get_tiff_tag(image: Image.Image, tag: int, default: object) -> tuple[int, ...]:
    return image.tag_v2.get(tag, default)  # type: ignore[attr-defined]


def _get_pnm_max_value(image: Image.Image) -> int:
    """Pillow keeps the header's maximum in the decoder's arguments, except for files that need no scaling."""
    tile = image.tile[0]  # type: ignore[attr-defined]
    return tile.args[1] if tile.codec_name != "raw" and image.mode != "1" else 255
