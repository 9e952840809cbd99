"""Distinguishes partially written files from complete ones by their bytes."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_surface
from PIL import Image
from stations import encode_image

from coevoad.errors import ImageError
from coevoad.io.completeness import assess_completeness
from coevoad.io.reading import read_image

FILES = {
    **{name: encode_image(create_surface(), name) for name in ("bmp", "png", "jpeg", "tiff", "ppm", "webp", "gif")},
    "gray bmp": encode_image(create_surface(0, 97, 61)[..., 0], "bmp"),
    "16-bit pgm": encode_image(create_surface()[..., 0].astype(np.uint16) * 16, "ppm"),
    "16-bit tiff": encode_image(create_surface()[..., 0].astype(np.uint16) * 16, "tiff"),
    "lzw tiff": encode_image(create_surface(), "tiff", compression="tiff_lzw"),
    "progressive jpeg": encode_image(create_surface(), "jpeg", progressive=True),
    "jpeg with a thumbnail": encode_image(
        create_surface(), "jpeg", comment=encode_image(create_surface(1, 8, 8), "jpeg")
    ),
    "mpo": encode_image(
        create_surface(), "mpo", save_all=True, append_images=[Image.fromarray(create_surface(1, 24, 24))]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_finished_file_is_complete_also_with_padding(name):
    for content in (FILES[name], FILES[name] + bytes(4096)):
        assert assess_completeness(content).completeness == "complete"
        assert read_image(io.BytesIO(content)).size in ((96, 96), (97, 61))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FILES)
@given(written_fraction=st.floats(0, 0.9), is_preallocated=st.booleans())
def test_partly_written_file_is_incomplete_and_rejected(name, written_fraction, is_preallocated):
    content = FILES[name][: int(written_fraction * len(FILES[name]))]
    content = content.ljust(len(FILES[name]) * is_preallocated, b"\0")
    assert assess_completeness(content).completeness == "incomplete"
    with pytest.raises(ImageError):
        read_image(io.BytesIO(content))


def create_disc():
    y, x = np.mgrid[:96, :96]
    return create_surface() * (np.hypot(x - 48, y - 58) < 30)[..., None].astype(np.uint8)


IMAGES_ENDING_IN_BLACK = {
    "a part on black": create_disc(),
    "letterbox bars": np.pad(create_surface(), ((12, 12), (0, 0), (0, 0))),
    "rotation fill": np.asarray(Image.fromarray(create_surface()).rotate(4)),
    "a dark field": np.random.default_rng(0).poisson(0.02, (96, 96, 3)).astype(np.uint8),
}


@pytest.mark.parametrize("file_format", ["bmp", "tiff", "ppm"])
@pytest.mark.parametrize("name", IMAGES_ENDING_IN_BLACK)
def test_image_that_ends_in_black_is_read(name, file_format):
    assert np.array_equal(
        read_image(io.BytesIO(encode_image(IMAGES_ENDING_IN_BLACK[name], file_format))), IMAGES_ENDING_IN_BLACK[name]
    )


def test_half_written_part_on_black_is_rejected(detector):
    content = encode_image(create_disc(), "bmp")
    with pytest.raises(ImageError, match="the file is incomplete"):
        detector.detect(io.BytesIO(content[: len(content) // 2].ljust(len(content), b"\0")))
