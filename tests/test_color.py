"""A part of a wrong color never passes an adapted model, and a change of the light doesn't count as one."""

import numpy as np
import pytest
from miniatures import create_mask, create_small_part, disable_quality_checks, fill_box, save_image

import coevoad

COMPONENT_BOX = (110, 90, 190, 170)


def create_board(seed, component_color=(40, 70, 200)):
    pixels = fill_box(create_small_part(300, 300), COMPONENT_BOX, component_color)
    return (pixels + np.random.default_rng(seed).normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)


def scale_channels(pixels, gains):
    return (pixels * np.array(gains)).clip(0, 255).astype(np.uint8)


def has_wrong_color(detector, image):
    predictor = detector.predictor
    return bool(predictor.score_sample(predictor.encode_image(image), predictor.route_rules().pair).has_wrong_color)


@pytest.fixture(scope="module")
def adapted(detector):
    return disable_quality_checks(detector.adapt([create_board(seed) for seed in range(6)]))


@pytest.mark.parametrize(
    "image",
    [create_board(9, (200, 70, 40)), create_board(9)[..., ::-1], create_board(9).mean(2).astype(np.uint8)],
    ids=["component", "swapped channels", "monochrome"],
)
def test_wrong_color_passes_no_threshold(adapted, image, tmp_path):
    adapted.with_thresholds(1, 1).save(tmp_path / "model")
    result = coevoad.load(tmp_path / "model").detect(image)
    assert result.verdict != "pass"
    assert result.map[130, 150] >= 0.5


@pytest.mark.parametrize("gains", [(0.8, 0.8, 0.8), (1.2, 1.2, 1.2), (1.04, 1, 0.96)])
def test_exposure_and_slight_white_balance_are_no_wrong_color(adapted, gains):
    assert not has_wrong_color(adapted, scale_channels(create_board(9), gains))


def test_each_color_of_the_references_is_normal(detector):
    colors = (40, 70, 200), (200, 70, 40)
    adapted = disable_quality_checks(detector.adapt([create_board(seed, colors[seed % 2]) for seed in range(8)]))
    has_error = [has_wrong_color(adapted, create_board(9, color)) for color in (*colors, (40, 200, 70))]
    assert has_error == [False, False, True]


def test_example_with_only_a_wrong_color_does_not_lower_the_review_threshold(adapted):
    supervised = adapted.adapt([], bad=[create_board(seed, (200, 70, 40)) for seed in (10, 11)])
    adaptation = supervised.model.config.adaptation
    assert min(adaptation.anomalous_scores) > max(adaptation.normal_scores)


def test_color_under_ignore_mask_does_not_count(detector):
    masked = detector.with_ignore_mask(create_mask((100, 80, 200, 180), 300, 300))
    adapted = masked.adapt([create_board(seed) for seed in range(4)])
    assert not has_wrong_color(adapted, create_board(9, (200, 70, 40)))


def test_evaluation_counts_wrong_color_as_stopped(adapted, tmp_path):
    save_image(tmp_path / "good/0.png", create_board(8))
    save_image(tmp_path / "bad/0.png", create_board(9, (200, 70, 40)))
    assert coevoad.evaluate(tmp_path, adapted.with_thresholds(0.9999, 1)).overall["escapes"].count == 0
