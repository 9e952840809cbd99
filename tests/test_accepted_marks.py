"""Examples of acceptable marks."""

from types import SimpleNamespace

import pytest
import torch
from miniatures import create_surface, fill_box, save_image

import coevoad
from coevoad.scorers.accepted_marks import MarkConfig

INK_COLOR = (30, 40, 200)


def create_inked_image(seed, left=24, top=24):
    return fill_box(create_surface(seed), (left, top, left + 24, top + 24), INK_COLOR)


@pytest.fixture(scope="module")
def plain_detector(detector):
    return detector.adapt([create_surface(seed) for seed in range(8)])


@pytest.fixture(scope="module")
def accepting_detector(detector, tmp_path_factory):
    directory = tmp_path_factory.mktemp("marks")
    for seed in range(8):
        save_image(directory / f"parts/good/{seed}.png", create_surface(seed))
    for seed, left in enumerate((8, 32, 56), 10):
        save_image(directory / f"parts/good/blue_ink/{seed}.png", create_inked_image(seed, left, left))
    detector.adapt(directory / "parts").save(directory / "model")
    return coevoad.load(directory / "model")


def test_matching_region_is_accepted_under_its_name(plain_detector, accepting_detector):
    assert accepting_detector.model.config.setting == "8 good images, 3 acceptable"
    result = accepting_detector.detect(create_inked_image(20))
    assert result.score < plain_detector.detect(create_inked_image(20)).score
    (region,) = (region for region in result.regions if region.accepted)
    assert (region.defect, region.box) == ("blue ink", pytest.approx((24, 24, 48, 48), abs=8))


def test_only_patches_with_the_direction_of_a_mark_are_discounted():
    ink, other_ink, crack = torch.eye(3)
    marks = torch.stack([ink, other_ink])
    state = SimpleNamespace(mark_residuals=marks, mark_example_indices=torch.arange(2), mark_prototypes=marks)
    mostly_ink, mostly_crack = torch.stack([other_ink, other_ink, crack]), torch.stack([ink, crack, crack])
    discounts = MarkConfig().compute_discounts(torch.stack([mostly_ink, mostly_crack]), torch.ones(2, 3), state)
    assert discounts.tolist() == [[[0, 1], [0, 1], [0, 0]], [[0, 0]] * 3]


def test_examples_of_marks_are_no_outliers_and_change_no_threshold(plain_detector, accepting_detector):
    assert accepting_detector.model.config.adaptation.accepted_classes == ["blue ink"] * 3
    assert accepting_detector.model.config.thresholds.review == pytest.approx(
        plain_detector.model.config.thresholds.review, abs=1e-3
    )


def test_marks_can_be_added_and_remain_when_other_samples_are(plain_detector):
    adapted = plain_detector.adapt([], acceptable={"ink": [create_inked_image(10)]}).adapt([create_surface(30)])
    assert adapted.model.config.setting == "9 good images, 1 acceptable"
    assert [region.defect for region in adapted.detect(create_inked_image(20)).regions if region.accepted] == ["ink"]


def test_subdirectories_without_plain_images_hold_references(detector, tmp_path):
    for seed in range(4):
        save_image(tmp_path / f"good/day {seed % 2}/{seed}.png", create_surface(seed))
    assert detector.adapt(tmp_path).model.config.setting == "4 good images"


def test_mark_needs_a_name_and_labels(plain_detector):
    with pytest.raises(coevoad.CoevoadError, match="must name a mark"):
        plain_detector.adapt([], acceptable={" ": [create_inked_image(10)]})
    with pytest.raises(coevoad.CoevoadError, match="not both"):
        plain_detector.adapt(
            [create_surface()] * 4, acceptable={"ink": [create_inked_image(10)]}, unlabelled=True, afresh=True
        )
