"""Opens an image file at its main page and checks its format and size, before the pixels are decoded."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from coevoad.errors import ImageError, format_error
from coevoad.io.discovery import UNREADABLE_SUFFIXES
from coevoad.io.pages import seek_main_page

ImageSource = str | os.PathLike[str] | BinaryIO | Image.Image

MAX_PIXELS = 250_000_000
MIN_IMAGE_SIZE = 8
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "GIF")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `check_size` rejects such an image.
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's default limit is below MAX_PIXELS.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Yield the image. Decoding errors inside the block are raised as `ImageError`."""
    try:
        with _open_source(source) as image:
            seek_main_page(image)
            check_size(*image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise ImageError(f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"the file is empty or not an image in one of: {', '.join(FORMATS)}") from error
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, RuntimeError) as error:
        raise ImageError(f"the image can't be read: {format_error(error)}") from error


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Decode `image` and transpose it. Unlike `ImageOps.exif_transpose`, this copies it only if necessary."""
    image.load()
    return ImageOps.exif_transpose(image) if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 else image


def read_display_size(path: os.PathLike[str]) -> tuple[int, int]:
    """Return the width and height after the EXIF orientation, from the header."""
    with open_image(path) as image:
        # Pillow has already transposed a TIFF's size, and would decode a PNG to search for trailing EXIF data.
        if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
            return image.size
        is_transposed = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.height, image.width) if is_transposed else image.size


def check_suffix(path: Path) -> None:
    """Reject by suffix, because many raw formats are TIFF containers that Pillow would open at their preview."""
    if path.suffix.lower() in UNREADABLE_SUFFIXES:
        raise ImageError(f"{path.suffix} files can't be read: save the image as PNG, TIFF or JPEG")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width} x {height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if min(width, height) < MIN_IMAGE_SIZE:
        raise ImageError(f"{width} x {height} is too small: each side needs {MIN_IMAGE_SIZE} pixels")


@contextmanager
def _open_source(source: ImageSource) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source  # The caller closes it.
        return
    if isinstance(source, str | os.PathLike):
        _check_path(Path(source))
    with Image.open(source, formats=FORMATS) as image:
        yield image


def _check_path(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise ImageError(f"the link points to {path.readlink()}, which does not exist")
    if path.is_dir():
        raise ImageError("this is a folder, and the images in it could not be listed")
    check_suffix(path)
