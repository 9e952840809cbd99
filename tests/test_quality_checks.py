"""A frame in which the part can't be seen gets an error, never a verdict."""

import io

import numpy as np
import pytest
from miniatures import create_small_part, create_surface
from PIL import Image, ImageFilter

import coevoad

IMAGE_SIZE = 600


def create_noise(mean, std, seed=0):
    return np.random.default_rng(seed).normal(mean, std, (IMAGE_SIZE, IMAGE_SIZE)).clip(0, 255).astype(np.uint8)


def fill_region(pixels, region, intensity):
    pixels = pixels.copy()
    pixels[region] = intensity
    return pixels


def create_part(seed=0):
    return create_small_part(IMAGE_SIZE, IMAGE_SIZE) + np.random.default_rng(seed).integers(
        0, 3, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8
    )


def compress_jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=70)
    return Image.open(file)


@pytest.fixture(scope="module")
def adapted(detector):
    return detector.adapt([create_part(seed) for seed in range(4)])


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (create_noise(16, 2), "all black"),
        (fill_region(create_noise(3, 1), np.s_[300:302, 300:302], 255), "all black"),
        (create_noise(240, 0), "blown out"),
        (create_noise(180, 1.5), "no part in view"),
        (Image.fromarray(create_noise(180, 3)[:60, :60]).resize((IMAGE_SIZE, IMAGE_SIZE)), "no part in view"),
        (fill_region(create_part(), np.s_[200:], 0), "rows of the frame are lost"),
        (fill_region(create_part(), np.s_[250:300], 0), "rows of the frame are lost"),
    ],
)
def test_blank_or_broken_image_is_rejected_with_its_cause(detector, adapted, pixels, cause):
    for model in (detector, adapted):
        with pytest.raises(coevoad.ImageError, match=cause):
            model.detect(pixels)


@pytest.mark.parametrize(
    "pixels",
    [
        create_small_part(IMAGE_SIZE, IMAGE_SIZE),
        fill_region(create_surface(0, 300, 300), np.r_[:40, 260:300], 0),
        fill_region(create_surface(0, 2000, 300), np.s_[:, :900], 0),
    ],
    ids=["a flat background", "bars above and below", "a blank tile"],
)
def test_flat_areas_in_normal_image_are_accepted(detector, pixels):
    assert 0 < detector.detect(pixels).score < 1


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (Image.fromarray(create_part()).filter(ImageFilter.GaussianBlur(3)), "blurred"),
        (fill_region(np.roll(create_part(), 320, 1), np.s_[:, :320], 201), "out of view"),
        (Image.fromarray(create_part()).resize((400, 400)), "600 x 600"),
    ],
)
def test_image_outside_adapted_limits_is_rejected(adapted, tmp_path, image, cause):
    adapted.save(tmp_path / "model")
    with pytest.raises(coevoad.ImageError, match=cause):
        coevoad.load(tmp_path / "model").detect(image)


def test_blur_is_rejected_even_if_normal_images_are_soft(detector):
    def blur_edge(seed, radius):
        pixels = fill_region(create_noise(200, 1, seed), np.s_[150:450, 150:450], 40)
        return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius))

    soft = detector.adapt([blur_edge(seed, 4.5) for seed in range(3)])
    assert 0 < soft.detect(blur_edge(9, 4.7)).score < 1
    with pytest.raises(coevoad.ImageError, match="blurred"):
        soft.detect(blur_edge(9, 9))


def test_sharp_defect_on_plain_surface_is_not_rejected_as_blur(detector):
    plain = detector.adapt([create_surface(seed, 300, 300) for seed in range(3)])
    assert plain.detect(create_surface(9, 300, 300, (40, 40, 70, 70))).regions


def test_ordinary_variation_is_inspected(adapted):
    rotated = Image.fromarray(create_part()).rotate(5, Image.Resampling.BICUBIC, fillcolor=(201, 201, 201))
    images = [
        *((create_part() * gain).astype(np.uint8) for gain in (0.8, 1.2)),
        compress_jpeg(create_part()),
        np.roll(create_part(), 30, 1),
        rotated,
    ]
    assert [result for result in adapted.detect_many(images) if isinstance(result, coevoad.ImageError)] == []


def test_dark_field_is_inspected_after_adapting(detector):
    dark = detector.adapt([create_noise(4, 1, seed) for seed in range(6)])
    scratched = fill_region(create_noise(4, 1, 9), np.s_[300:306, 100:400], 120)
    assert dark.detect(scratched).score > dark.detect(create_noise(4, 1, 9)).score
    with pytest.raises(coevoad.ImageError, match="blown out"):
        dark.detect(create_noise(240, 1))


def test_blank_normal_sample_is_reported(detector):
    with pytest.raises(coevoad.CoevoadError, match="image 3: camera fault"):
        detector.adapt([create_part(0), create_part(1), create_noise(16, 2)])
