import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_mask, create_surface, save_image, write_category
from PIL import Image, ImageFilter

import coevoad
from coevoad.io.masks import read_gt_mask, read_mask

REGION = create_mask((10, 20, 41, 47), value=1)
VALID_MASKS = {
    "one.png": REGION,
    "236.png": REGION * 236,
    "255.bmp": REGION * 255,
    "1-bit.png": REGION > 0,
    "16-bit.png": REGION.astype(np.uint16),
    "labels.png": REGION * np.arange(96, dtype=np.uint8).clip(1, 15) % 16,
    "blue.png": np.dstack([0 * REGION, 0 * REGION, REGION * 9]),
    "two-classes.png": REGION * np.where(np.arange(96) < 35, 38, 255).astype(np.uint8),
    "opaque.png": np.dstack([REGION * 255, REGION, REGION, np.full_like(REGION, 255)]),
    "layer.png": np.dstack([0 * REGION] * 3 + [REGION * 255]),
    "lossy.jpg": REGION * 255,
}
NON_BLACK_BACKGROUNDS = {
    "brown.png": np.where(REGION[..., None], (250, 50, 83), (110, 70, 40)),
    "brown.jpg": np.where(REGION[..., None], (250, 50, 83), (110, 70, 40)),
    "only-brown.png": np.full((96, 96, 3), (110, 70, 40)),
    "blue.png": np.where(REGION[..., None], (255, 0, 0), (0, 0, 255)),
    "white.png": 255 - 255 * REGION,
    "labels-from-1.png": REGION + 1,
}


def draw_white_rectangle(photo):
    """Return a copy of the (H, W, 3) `photo` with a white top left corner, and that corner's boolean mask."""
    height, width = photo.shape[:2]
    mask = create_mask((0, 0, width // 8, height // 16), width, height) > 0
    return np.where(mask[..., None], np.uint8(255), photo), mask


def create_mask_on_photo(directory, brightness, source_type):
    photo = (create_surface(0, 320, 320) * float(brightness)).clip(0, 255).astype(np.uint8)
    pixels, expected = draw_white_rectangle(photo)
    return pixels if source_type == "array" else save_image(directory / f"mask.{source_type}", pixels), expected


def compute_mismatch_fraction(detector, source, expected):
    return (detector.with_ignore_mask(source).model.ignore_mask.mask != expected).mean()


@pytest.mark.parametrize("name", VALID_MASKS)
def test_each_mask_encoding_gives_same_region(tmp_path, name):
    assert np.array_equal(read_gt_mask(save_image(tmp_path / name, VALID_MASKS[name])), REGION > 0)


@given(st.floats(0.5, 6), st.integers(40, 150))
def test_blurred_mask_is_thresholded_at_half_maximum(blur_radius, box_size):
    sharp = create_mask((100, 100, 100 + box_size, 100 + box_size), 400, 400)
    blurred = np.asarray(Image.fromarray(sharp).filter(ImageFilter.GaussianBlur(blur_radius)))
    assert (read_mask(blurred) != (sharp > 0)).sum() < 0.15 * box_size**2


def test_mask_that_covers_whole_image_is_read(tmp_path):
    assert read_gt_mask(save_image(tmp_path / "all.png", np.full((96, 96), 255, np.uint8))).all()


@pytest.mark.parametrize("noise_std", [0.7, 3, 6])
def test_black_jpeg_with_noise_gives_empty_mask(tmp_path, noise_std):
    pixels = np.random.default_rng(0).normal(0, noise_std, (96, 96)).clip(0).astype(np.uint8)
    assert not read_gt_mask(save_image(tmp_path / "blank.jpg", pixels, quality=90)).any()


@pytest.mark.parametrize("name", NON_BLACK_BACKGROUNDS)
def test_non_black_background_is_reported_before_scoring(cli, tiny, tmp_path, name):
    mask_directory = write_category(tmp_path / "part", 0, anomalous_count=1) / "ground_truth/spot"
    (mask_directory / "0_mask.png").unlink()
    path = save_image(mask_directory / f"0_mask.{name[-3:]}", NON_BLACK_BACKGROUNDS[name].astype(np.uint8))
    (problem,) = json.loads(cli("data", tmp_path / "part", "--json").out)["problems"]
    assert str(path) in problem
    assert "white on black" in problem
    with pytest.raises(coevoad.CoevoadError, match="has problems"):
        coevoad.evaluate(tmp_path / "part", tiny)


@pytest.mark.parametrize("brightness", [0, 0.03])
@pytest.mark.parametrize("source_type", ["png", "jpg", "array"])
def test_mask_drawn_on_nearly_black_photo_ignores_only_drawn_pixels(detector, tmp_path, brightness, source_type):
    source, expected = create_mask_on_photo(tmp_path, brightness, source_type)
    assert compute_mismatch_fraction(detector, source, expected) < 0.001


@pytest.mark.parametrize("brightness", [0.3, 1, 1.5])
@pytest.mark.parametrize("source_type", ["png", "jpg", "array"])
def test_mask_drawn_on_visible_photo_is_rejected(detector, tmp_path, brightness, source_type):
    source, _ = create_mask_on_photo(tmp_path, brightness, source_type)
    with pytest.raises(coevoad.CoevoadError, match="white on black"):
        detector.with_ignore_mask(source)


def test_photo_with_transparent_region_is_rejected(detector, tmp_path):
    with pytest.raises(coevoad.CoevoadError, match="looks like a photo"):
        detector.with_ignore_mask(save_image(tmp_path / "mask.png", np.dstack([create_surface(), 255 - 255 * REGION])))


def test_mask_drawn_on_real_photo_is_rejected_and_on_black_is_read(detector, real_data, tmp_path):
    directories = sorted(real_data.glob("dev/*/train/good"))
    assert directories
    for directory in directories:
        photo = np.asarray(Image.open(min(directory.iterdir())).convert("RGB"))
        with pytest.raises(coevoad.CoevoadError, match="white on black"):
            detector.with_ignore_mask(save_image(tmp_path / "photo.bmp", draw_white_rectangle(photo)[0]))
        pixels, expected = draw_white_rectangle(np.zeros_like(photo))
        assert compute_mismatch_fraction(detector, save_image(tmp_path / "black.bmp", pixels), expected) < 0.001
