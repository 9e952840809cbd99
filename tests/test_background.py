"""Tiles that match the references' background skip the encoder."""

import numpy as np
import pytest
from miniatures import create_surface, fill_box

import coevoad

PART_BOX, HAIRLINE_BOX = (0, 0, 150, 150), (500, 300, 560, 302)


def create_frame(seed, noise_std=0.7, hairline_contrast=0):
    pixels = np.random.default_rng(seed).normal(180, noise_std, (400, 600, 3)).round().astype(np.uint8)
    fill_box(pixels, PART_BOX, create_surface(seed, 150, 150))
    return fill_box(pixels, HAIRLINE_BOX, 180 - hairline_contrast) if hairline_contrast else pixels


def adapt_to_frames(tiny, noise_std):
    detector = coevoad.load(tiny, precision="fp32", tile=256)
    return detector.adapt([create_frame(seed, noise_std) for seed in range(4)])


def count_encoded_views(detector, image):
    encoded_image = detector.predictor.encode_image(image)
    return encoded_image.grid.view_count - len(encoded_image.descriptors.skipped_views)


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("background")
    adapt_to_frames(tiny, 0.7).save(directory)
    return coevoad.load(directory, precision="fp32")


def test_only_tiles_that_match_pixel_by_pixel_are_skipped(adapted):
    # The global view and the two tiles that show the part, of seven views.
    assert count_encoded_views(adapted, create_frame(9)) == 3
    assert count_encoded_views(adapted, create_frame(9, hairline_contrast=8)) == 4


def test_noisy_tiles_are_no_background(tiny):
    assert count_encoded_views(adapt_to_frames(tiny, 4), create_frame(9, 4)) == 7


@pytest.mark.parametrize("hairline_contrast", [0, 60])
def test_skipping_changes_no_result(adapted, hairline_contrast):
    image, predictor = create_frame(9, hairline_contrast=hairline_contrast), adapted.with_thresholds(0, 0).predictor
    fully_encoded = list(predictor.encode_images([image], as_samples=True))
    expected, result = predictor.create_results(
        [*fully_encoded, predictor.encode_image(image)], predictor.route_rules()
    )
    assert not fully_encoded[0].descriptors.skipped_views
    assert result.score == pytest.approx(expected.score, abs=0.005)
    assert np.abs(result.map - expected.map).max() < 0.02
    assert result.mask[301, 530] == bool(hairline_contrast)
