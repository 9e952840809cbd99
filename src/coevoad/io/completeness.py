"""Determines from a file's bytes whether its writer has finished, without decoding it.

A decoder rejects most truncated files, but it reads the zeros of a preallocated file as pixels.
"""

import io
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image

from coevoad.errors import ImageError
from coevoad.io.opening import FORMATS

Completeness = Literal["complete", "uncertain", "incomplete"]
_MAX_PADDING_BYTES = 16
# Trailing zeros are unwritten if the preceding row is nearly all nonzero, or if this fraction of it is bright.
_NONZERO_FRACTION, _BRIGHT_FRACTION, _BRIGHT_THRESHOLD = 0.9, 0.25, 8
_WEBP_PIXELS_PER_ZERO = 4096  # A lossy WebP file whose image ends in a flat area ends in a few zeros.


@dataclass(frozen=True)
class WriteProgress:
    """`written_size` excludes trailing zeros. `data_end` is the offset after the pixel data, or 0 if unknown."""

    completeness: Completeness
    written_size: int
    data_end: int = 0


def assess_completeness(content: bytes) -> WriteProgress:
    """An "uncertain" file may be finished, but its bytes don't prove it, as when a BMP ends in black background."""
    written_size = len(content.rstrip(b"\0"))
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            completeness, data_end = _ASSESSORS[image.format](image, content, written_size)
    except Image.DecompressionBombError:
        return WriteProgress("uncertain", written_size)
    except Exception:  # A partial header makes a parser raise errors of any type.
        return WriteProgress("incomplete", written_size)
    return WriteProgress("incomplete" if data_end > len(content) else completeness, written_size, data_end)


def check_not_preallocated(image: Image.Image) -> None:
    """Raise `ImageError` if the open file of `image` ends in zeros that its writer has not replaced."""
    file = getattr(image, "fp", None)
    if file is None or file.closed:
        return
    file.seek(max(file.seek(0, io.SEEK_END) - _MAX_PADDING_BYTES, 0))
    if any(file.read()):
        return
    size = file.tell()
    file.seek(0)
    if (progress := assess_completeness(file.read())).completeness == "incomplete":
        raise ImageError(
            f"the file is incomplete: the last {size - progress.written_size} of its {size} bytes are zeros, as in a "
            "preallocated file that is still being written; if the image does end in a black bar, save it as PNG"
        )


def _assess_png(_: Any, content: bytes, __: int) -> tuple[Completeness, int]:
    end_chunk = b"IEND\xaeB`\x82"
    return "complete", content.index(end_chunk) + len(end_chunk)


def _assess_jpeg(image: Any, content: bytes, _: int) -> tuple[Completeness, int]:
    """Search from the start of the scan, because an EXIF thumbnail has an end marker of its own."""
    image.seek(getattr(image, "n_frames", 1) - 1)
    return "complete", content.index(b"\xff\xd9", image.fp.tell()) + 2


def _assess_gif(_: Any, content: bytes, written_size: int) -> tuple[Completeness, int]:
    return "complete" if content.endswith(b"\0;", 0, written_size) else "incomplete", written_size


def _assess_webp(image: Any, content: bytes, written_size: int) -> tuple[Completeness, int]:
    data_end = int.from_bytes(content[4:8], "little") + 8
    if (zero_count := data_end - written_size) <= _MAX_PADDING_BYTES:
        return "complete", data_end
    max_zero_count = 4 * _MAX_PADDING_BYTES + image.width * image.height // _WEBP_PIXELS_PER_ZERO
    return "uncertain" if zero_count <= max_zero_count else "incomplete", data_end


def _assess_bmp(image: Any, content: bytes, _: int) -> tuple[Completeness, int]:
    (tile,) = image.tile
    if tile.codec_name != "raw":
        return "uncertain", 0
    return _assess_rows(image, content, tile.offset, tile.offset + tile.args[1] * image.height)


def _assess_pnm(image: Any, content: bytes, _: int) -> tuple[Completeness, int]:
    (tile,) = image.tile
    if tile.codec_name == "ppm_plain":
        return "uncertain", 0
    is_16_bit = image.mode.startswith("I") or (tile.codec_name == "ppm" and tile.args[1] > 255)
    bit_count = {"1": 1, "F": 32}.get(image.mode, 16 if is_16_bit else 8)
    row_size = (image.width * len(image.getbands()) * bit_count + 7) // 8
    return _assess_rows(image, content, tile.offset, tile.offset + row_size * image.height)


def _assess_tiff(image: Any, content: bytes, _: int) -> tuple[Completeness, int]:
    """Assess the page whose data comes last."""
    spans = []
    for page_index in range(image.n_frames):
        image.seek(page_index)
        tags, is_tiled = image.tag_v2, ExifTags.Base.TileOffsets in image.tag_v2
        offsets = tags[ExifTags.Base.TileOffsets if is_tiled else ExifTags.Base.StripOffsets]
        sizes = tags[ExifTags.Base.TileByteCounts if is_tiled else ExifTags.Base.StripByteCounts]
        if not all(offsets) or not all(sizes):
            return "incomplete", 0
        spans.append((max(map(sum, zip(offsets, sizes, strict=True))), min(offsets), page_index, is_tiled))
    data_end, data_start, page_index, is_tiled = max(spans)
    image.seek(page_index)
    is_compressed = image.tag_v2.get(ExifTags.Base.Compression, 1) != 1
    if not (is_compressed or is_tiled):
        return _assess_rows(image, content, data_start, data_end)
    if any(content[data_end - 4 * _MAX_PADDING_BYTES : data_end]):
        return "complete", data_end
    return "incomplete" if is_compressed else "uncertain", data_end  # Tiles are padded with zeros.


def _assess_rows(image: Any, content: bytes, data_start: int, data_end: int) -> tuple[Completeness, int]:
    """Assess uncompressed rows. Image content approaches zero gradually, whereas unwritten bytes start abruptly."""
    data = content[data_start:data_end]
    row_size, written_size = (data_end - data_start) // image.height, len(data.rstrip(b"\0"))
    zero_count = len(data) - written_size
    if zero_count <= _MAX_PADDING_BYTES:
        return "complete", data_end
    leading_zero_count = len(data) - len(data.lstrip(b"\0"))
    is_letterboxed = leading_zero_count >= row_size and abs(leading_zero_count - zero_count) <= 2 * row_size
    if written_size and (is_letterboxed or image.mode in ("1", "P")):  # Index 0 may be any color.
        return "uncertain", data_end
    if written_size < row_size:
        return "incomplete", data_end
    previous_row = np.frombuffer(data, np.uint8, min(row_size, zero_count), written_size - row_size)
    is_abrupt = (previous_row > 0).mean() > _NONZERO_FRACTION or (
        zero_count >= row_size and (previous_row > _BRIGHT_THRESHOLD).mean() > _BRIGHT_FRACTION
    )
    return "incomplete" if is_abrupt else "uncertain", data_end


_ASSESSORS: dict[str | None, Any] = {
    "BMP": _assess_bmp,
    "GIF": _assess_gif,
    "JPEG": _assess_jpeg,
    "MPO": _assess_jpeg,
    "PNG": _assess_png,
    "PPM": _assess_pnm,
    "TIFF": _assess_tiff,
    "WEBP": _assess_webp,
}
