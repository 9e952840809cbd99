"""Anomalous samples, adding samples to a model, and misplaced components."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_mask, create_surface, disable_quality_checks, save_image
from scipy import ndimage
from torch.nn import functional

import coevoad
from coevoad.adaptation.sample_storage import restore_samples
from coevoad.adaptation.samples import filter_encoded
from coevoad.adaptation.thresholds import describe_support
from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.few_shot_state import FewShotState, LayoutBank
from coevoad.scorers.layout_cells import pool_layout_cells
from coevoad.scorers.memory_bank import MemoryBank
from coevoad.scorers.terms.registered_layout import RegisteredLayoutTerm

DEFECT_BOX, OTHER_DEFECT_BOX = (30, 20, 54, 44), (60, 60, 84, 84)


def create_normal_images(count, start=0):
    return [create_surface(seed) for seed in range(start, start + count)]


def create_tinted_image(seed, box=DEFECT_BOX, color=(0, 0, 60)):
    pixels = create_surface(seed)
    pixels[box[1] : box[3], box[0] : box[2]] += np.uint8(color)
    return pixels


def save_and_reload(detector, directory):
    detector.save(directory, overwrite=True)
    return coevoad.load(directory)


def test_anomalous_samples_name_regions(cli, tiny, tmp_path):
    for seed in range(6):
        save_image(tmp_path / f"parts/good/{seed}.png", create_surface(seed))
    for seed in (10, 11):
        save_image(tmp_path / f"parts/bad/red_paint/{seed}.png", create_surface(seed, defect_box=DEFECT_BOX))
        save_image(tmp_path / f"parts/bad/blue/{seed}.png", create_tinted_image(seed + 2))
    save_image(tmp_path / "parts/masks/blue/10.png", create_mask(DEFECT_BOX))
    save_image(tmp_path / "parts/bad/blue/11_mask.png", create_mask(DEFECT_BOX))
    run = cli("adapt", tmp_path / "parts", "--model", tiny, "--out", tmp_path / "model")
    assert "6 good images and 4 defective" in run.err
    supervised = coevoad.load(tmp_path / "model")
    images = [create_surface(20, defect_box=OTHER_DEFECT_BOX), create_tinted_image(21, OTHER_DEFECT_BOX)]
    assert [supervised.detect(image).regions[0].defect for image in images] == ["red paint", "blue"]


def test_defect_head_raises_its_class_and_keeps_other_classes(detector):
    unsupervised = detector.adapt(create_normal_images(6))
    supervised = unsupervised.adapt(
        [], bad=[coevoad.Defect(create_tinted_image(seed), mask=create_mask(DEFECT_BOX)) for seed in (10, 11)]
    )
    assert (
        supervised.detect(create_tinted_image(20, OTHER_DEFECT_BOX)).score
        > unsupervised.detect(create_tinted_image(20, OTHER_DEFECT_BOX)).score + 0.005
    )
    assert supervised.detect(create_surface(21, defect_box=OTHER_DEFECT_BOX)).verdict == "fail"


def test_faint_anomalous_sample_lowers_review_threshold(detector):
    supervised = detector.adapt(create_normal_images(16), bad=[create_tinted_image(30, (40, 40, 44, 44), (0, 0, 2))])
    (held_out,) = supervised.model.config.adaptation.anomalous_scores
    assert supervised.model.config.thresholds.review <= held_out
    assert "1 defective example can't support" in describe_support(supervised.model)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (create_mask(DEFECT_BOX, 50, 50), "50 x 50, and the image 96 x 96"),
        (0 * create_mask(DEFECT_BOX), "marks nothing"),
    ],
)
def test_invalid_gt_mask_is_rejected(detector, mask, cause):
    with pytest.raises(coevoad.CoevoadError, match=cause):
        detector.adapt(create_normal_images(2), bad=[coevoad.Defect(create_tinted_image(9), mask=mask)])


def test_duplicate_with_both_labels_is_rejected_but_can_be_relabeled(detector):
    with pytest.raises(coevoad.CoevoadError, match="as good and as bad"):
        detector.adapt(create_normal_images(3), bad=create_normal_images(1))
    assert (
        detector.adapt(create_normal_images(3)).adapt([], bad=create_normal_images(1)).model.config.setting
        == "2 good images and 1 defective"
    )


def test_incremental_adaptation_matches_single_step(detector, tmp_path):
    anomalous, images = [create_surface(30, defect_box=DEFECT_BOX)], [create_surface(40), create_tinted_image(41)]
    single_step = detector.adapt(create_normal_images(8), "plate", bad=anomalous, false_reject=0.3)
    incremental = save_and_reload(
        detector.adapt(create_normal_images(3), "plate", bad=anomalous, false_reject=0.3), tmp_path
    ).adapt(create_normal_images(6, 2))
    assert incremental.model.config.setting == "8 good images and 1 defective"
    assert dict(incremental.model.config.thresholds) == pytest.approx(
        dict(single_step.model.config.thresholds), abs=0.01
    )
    for image in images:
        assert incremental.detect(image).score == pytest.approx(single_step.detect(image).score, abs=0.01)
    assert incremental.adapt(create_normal_images(2), afresh=True).model.config.setting == "2 good images"


def test_large_model_keeps_all_references_and_scores_those_with_features(detector, tmp_path):
    large = save_and_reload(detector.adapt(create_normal_images(30)), tmp_path)
    assert len(filter_encoded(restore_samples(large.model))) == 16
    added, single_step = large.adapt(create_normal_images(1, 30)), detector.adapt(create_normal_images(31))
    assert (added.model.config.adaptation.image_count, len(added.model.config.adaptation.normal_scores)) == (31, 17)
    assert added.model.few_shot_state.memory_bank.image_indices.unique().tolist() == list(range(31))
    assert added.model.config.thresholds.review == pytest.approx(single_step.model.config.thresholds.review, abs=0.01)


def test_samples_are_not_merged_across_masks_or_with_unlabeled_images(detector):
    adapted = detector.adapt(create_normal_images(4))
    with pytest.raises(coevoad.CoevoadError, match=r"the ignore mask.*--afresh"):
        adapted.with_ignore_mask(create_mask(DEFECT_BOX)).adapt(create_normal_images(1, 9))
    with pytest.raises(coevoad.CoevoadError, match="--afresh"):
        adapted.adapt(create_normal_images(4, 9), unlabelled=True)


@pytest.mark.parametrize("copy_name", ["{}.jpg", "copy {}.jpg"])
def test_photo_in_two_formats_counts_once(detector, tmp_path, copy_name):
    for seed in range(4):
        pixels = np.kron(create_surface(seed, 12, 12), np.ones((16, 16, 1), np.uint8)) * 5
        save_image(tmp_path / f"{seed}.png", pixels)
        save_image(tmp_path / copy_name.format(seed), pixels, quality=85)
    assert detector.adapt(tmp_path, keep_odd=True).model.config.adaptation.image_count == 4


def create_assembly(seed, left, right):
    pixels = create_surface(seed, 128, 128)
    pixels[32:96, 16:48], pixels[32:96, 80:112] = left, right
    return pixels


def test_layout_is_registered_by_rotation_and_translation():
    term, rng = RegisteredLayoutTerm(), np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.normal(size=(24, 24, 16)), (1, 1, 0))
    cells = pool_layout_cells(torch.tensor(field).flatten(0, 1), term.grid_size)[:, 0]
    bank = MemoryBank(cells, torch.zeros(len(cells), dtype=torch.long), torch.ones(1, 4), torch.tensor([0]))
    state = FewShotState(bank, 0.0, LayoutBank(cells[..., None], torch.tensor([0])))

    def compute_distance(term, planes):
        descriptors = PatchDescriptors(torch.tensor(planes.copy()).flatten(0, 1)[None], torch.zeros(1, 4))
        return float(term.compute_cell_distances(descriptors, state, DescriptorConfig(layer_index=0)).median())

    rotated = ndimage.rotate(field, 5, reshape=False, mode="nearest")
    assert compute_distance(term, np.roll(field, (1, -2), (0, 1))) == pytest.approx(0, abs=1e-5)
    assert compute_distance(term, rotated) < 0.6 * compute_distance(term.replace_fields(max_degrees=0), rotated)
    assert min(compute_distance(term, planes) for planes in (field[:, ::-1], np.roll(field, 7, 1))) > 0.5


def test_swapped_or_mixed_components_fail(detector, monkeypatch):
    monkeypatch.setattr("coevoad.adaptation.adapter._MAX_PERTURBED_COUNT", 0)  # A random backbone tolerates no shift.
    red, blue, white, black = (200, 30, 30), (30, 30, 200), (240, 240, 240), (20, 20, 20)
    variants = [(red, blue), (white, black)]
    adapted = disable_quality_checks(detector.adapt([create_assembly(seed, *variants[seed % 2]) for seed in range(8)]))
    max_normal_score = max(adapted.detect(create_assembly(20, *variant)).score for variant in variants)
    for wrong in [(blue, red), (red, black)]:
        result = adapted.detect(create_assembly(21, *wrong))
        assert (result.verdict, result.score > max_normal_score + 0.1) == ("fail", True)


@given(grid_size=st.integers(4, 37), seed=st.integers(0, 99))
def test_layout_cells_are_means_of_shifted_squares(grid_size, seed):
    descriptors = torch.randn(grid_size * grid_size, 3, generator=torch.Generator().manual_seed(seed))
    width, margin = max(grid_size // 8, 1), round(grid_size / 16)
    padded = functional.pad(descriptors.T.reshape(1, 3, grid_size, grid_size), [margin] * 4, mode="replicate")
    cells, shifts = pool_layout_cells(descriptors, 8, margin), 2 * margin + 1
    row, column = divmod(seed % len(cells), grid_size // width)
    top, left = row * width + seed % shifts, column * width
    expected = functional.normalize(padded[0, :, top : top + width, left : left + width].mean((1, 2)), dim=0)
    assert torch.allclose(cells[seed % len(cells), seed % shifts * shifts], expected, atol=1e-4)
