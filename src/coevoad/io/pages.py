"""Selects the main page of a multi-page file. Thumbnails are skipped, and any other second page is an error."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from coevoad.errors import ImageError

_MAX_PAGE_COUNT = 32
_FINGERPRINT_SIZE = 16
_FINGERPRINT_TOLERANCE = 0.1  # Relative to the brightest cell of the main page's fingerprint.
_MULTIPLE_PAGES_ERROR = "the file holds several pages or frames: save each as a file of its own"


@dataclass(frozen=True)
class _Page:
    index: int
    size: tuple[int, int]
    has_thumbnail_flag: bool


def seek_main_page(image: Image.Image) -> None:
    if getattr(image, "is_animated", False):
        image.seek(_find_main_page(image).index)
    if _get_current_page(image).has_thumbnail_flag:
        raise ImageError("only the file's preview can be read, as in camera raw files: save it as PNG, TIFF or JPEG")


def _find_main_page(image: Image.Image) -> _Page:
    if image.format not in ("TIFF", "MPO"):  # The frames of an animation have equal sizes, so none is a thumbnail.
        raise ImageError(_MULTIPLE_PAGES_ERROR)
    pages = [_get_current_page(frame) for frame in islice(ImageSequence.Iterator(image), _MAX_PAGE_COUNT + 1)]
    main_page, *other_pages = sorted(pages, key=lambda page: -page.size[0] * page.size[1])
    if len(pages) > _MAX_PAGE_COUNT or not all(_is_thumbnail(image, page, main_page) for page in other_pages):
        raise ImageError(_MULTIPLE_PAGES_ERROR)
    return main_page


def _get_current_page(image: Image.Image) -> _Page:
    subfile_type = getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
    return _Page(image.tell(), image.size, has_thumbnail_flag=bool(subfile_type & 1))


def _is_thumbnail(image: Image.Image, page: _Page, main_page: _Page) -> bool:
    if page.has_thumbnail_flag:
        return True
    if image.format == "MPO":  # Cameras add previews, depth maps and gain maps. Only a stereo pair has equal sizes.
        return page.size != main_page.size
    if any(length > main_length // 2 + 1 for length, main_length in zip(page.size, main_page.size, strict=True)):
        return False
    fingerprint, main_fingerprint = _compute_fingerprint(image, page), _compute_fingerprint(image, main_page)
    return bool(np.abs(fingerprint - main_fingerprint).max() <= _FINGERPRINT_TOLERANCE * main_fingerprint.max())


def _compute_fingerprint(image: Image.Image, page: _Page) -> np.ndarray:
    """Return the downsampled brightness divided by its mean, since a thumbnail can have a lower bit depth."""
    image.seek(page.index)
    cells = np.asarray(image.convert("F").resize((_FINGERPRINT_SIZE, _FINGERPRINT_SIZE), Image.Resampling.BOX))
    return cells / max(float(cells.mean()), 1e-6)
