"""Adapting to normal and unlabeled images, and the thresholds that follow."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_mask, create_surface, save_image
from scipy import special

import coevoad
from coevoad.adaptation.coreset import build_memory_bank
from coevoad.adaptation.pseudo_labels import rank_samples
from coevoad.adaptation.samples import PatchRows
from coevoad.adaptation.thresholds import calibrate_thresholds, compute_thresholds, describe_support
from coevoad.encoders.features import EncoderRunner
from coevoad.model.config import Adaptation
from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.reconstruction import ReconstructionConfig, reconstruct_image

DEFECT_BOX = (30, 20, 60, 50)


@pytest.mark.parametrize("count", [1, 2, 16])
def test_adapted_model_round_trips(detector, tmp_path, count):
    adapted = detector.adapt([create_surface(seed) for seed in range(count)], "my_plate")
    adapted.save(tmp_path / "model")
    loaded = coevoad.load(tmp_path / "model")
    normal, anomalous = loaded.detect(create_surface(50)), loaded.detect(create_surface(50, defect_box=DEFECT_BOX))
    assert anomalous.to_dict() == adapted.detect(create_surface(50, defect_box=DEFECT_BOX)).to_dict()
    assert (normal.verdict != "fail", anomalous.verdict) == (True, "fail")
    assert loaded.model.resolve_part_name() == "my plate"


def test_image_is_excluded_from_its_references_even_if_duplicated(detector):
    outlier, images = create_surface(9, defect_box=DEFECT_BOX), [create_surface(seed) for seed in range(4)]
    adapted = detector.adapt([*images, outlier, outlier.copy()], keep_odd=True)
    assert adapted.model.config.adaptation.image_count == 5
    assert adapted.detect(outlier).score == pytest.approx(max(adapted.model.config.adaptation.normal_scores), abs=0.02)
    assert adapted.detect(outlier).score > adapted.detect(create_surface(10, defect_box=DEFECT_BOX)).score


@given(st.sampled_from([3, 36, 64, 100]), st.integers(0, 99))
def test_reconstruction_equals_least_squares_over_exhaustive_neighbors(patch_count, seed):
    generator = torch.Generator().manual_seed(seed)
    patches = torch.nn.functional.normalize(torch.randn(4, patch_count, 16, generator=generator), dim=2)
    fingerprints = 255 * torch.rand(4, 1, 9, generator=generator)
    bank, _ = build_memory_bank([PatchRows(rows, rows[:, 0], rows[:, :3]) for rows in patches], fingerprints)
    descriptors = PatchDescriptors(patches[:1], fingerprints[0])
    reconstruction = reconstruct_image(descriptors, bank, DescriptorConfig(layer_index=0), ReconstructionConfig())
    others = bank.embeddings[bank.image_indices != 0]
    differences = others[(patches[0] @ others.T).topk(8).indices] - patches[0, :, None]
    gram = differences @ differences.mT
    ridge = 0.01 * differences.square().sum((1, 2), keepdim=True) * torch.eye(8)
    weights = torch.linalg.solve(gram + ridge, torch.ones(patch_count, 8))
    expected_residuals = -((weights / weights.sum(1, keepdim=True))[:, None] @ differences)[:, 0]
    assert torch.allclose(reconstruction.compute_residuals(patches[:1], bank)[0], expected_residuals, atol=1e-4)
    assert torch.allclose(reconstruction.errors[0], expected_residuals.norm(dim=1), atol=1e-4)


def test_clear_part_takes_one_pass_of_one_truncated_encoder(detector, monkeypatch):
    adapted, calls = detector.adapt([create_surface(seed) for seed in range(8)]), []
    encode_images = EncoderRunner.__call__
    monkeypatch.setattr(
        EncoderRunner, "__call__", lambda runner, *arguments: calls.append(runner) or encode_images(runner, *arguments)
    )
    passes = {}
    for seed in range(20, 30):
        calls.clear()
        verdict = adapted.detect(create_surface(seed)).verdict
        passes[verdict] = list(calls)
    calls.clear()
    assert adapted.detect(create_surface(30, defect_box=DEFECT_BOX)).verdict == "fail"
    assert (passes["pass"], calls) == (adapted.predictor.encoders.runners[:1], adapted.predictor.encoders.runners)
    assert [encoder.layers for encoder in adapted.model.config.encoders] == [(2, 3), ()]


def test_rules_move_only_scores_above_the_prompt_gate(detector):
    adapted = detector.adapt([create_surface(seed) for seed in range(8)])
    reworded = adapted.with_rules("a broken {name}", "a clean {name}")
    gate = special.expit(adapted.model.config.scorer.prompt_gate / adapted.model.config.scorer.temperature)
    images = [create_surface(seed) for seed in range(20, 32)]
    before, after = (np.array([item.score for item in each.detect_many(images)]) for each in (adapted, reworded))
    assert (before <= gate).any() and (before > gate).any()
    assert ((before == after) == (before <= gate)).all()
    assert ((after <= gate) == (before <= gate)).all()


def test_outlier_is_reported_and_excluded(detector, tmp_path, caplog):
    for seed in range(8):
        save_image(tmp_path / f"{seed}.png", create_surface(seed))
    clean = detector.adapt(tmp_path)
    save_image(tmp_path / "stray.png", create_surface(9, defect_box=DEFECT_BOX))
    assert detector.adapt(tmp_path).model.model_hash == clean.model.model_hash
    assert "stray.png" in caplog.text
    assert detector.adapt(tmp_path, keep_odd=True).model.config.adaptation.image_count == 9


@pytest.mark.parametrize(
    ("normal_directory", "other_directory"),
    [("good", "bad"), (".", "NG/dent"), ("test/good", "test/dent"), (".", "masks")],
)
def test_files_in_anomalous_or_mask_directories_are_not_normal_samples(
    detector, tmp_path, normal_directory, other_directory
):
    for seed in range(4):
        save_image(tmp_path / (normal_directory if seed < 2 else other_directory) / f"{seed}.png", create_surface(seed))
    assert detector.adapt(tmp_path).model.config.adaptation.image_count == 2


def test_unlabeled_images_may_contain_defects(detector):
    images = [create_surface(seed, defect_box=DEFECT_BOX if seed < 3 else None) for seed in range(12)]
    adapted = detector.adapt(images, unlabelled=True)
    assert [adapted.detect(image).verdict == "fail" for image in images] == [True] * 3 + [False] * 9
    assert "can't support any" in describe_support(adapted.model)


def test_memory_bank_size_is_bounded(detector, monkeypatch):
    monkeypatch.setattr("coevoad.adaptation.coreset._MAX_BANK_SIZE", 300)
    monkeypatch.setattr("coevoad.adaptation.coreset._MAX_CANDIDATES", 900)
    assert (
        len(detector.adapt([create_surface(seed) for seed in range(8)]).model.few_shot_state.memory_bank.embeddings)
        == 300
    )


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (99, 0.05), (39, 0.2)])
def test_false_reject_rate_holds_on_new_normal_scores(detector, count, rate):
    rng, model, rejected = np.random.default_rng(0), detector.model, []
    for _ in range(300):
        scores = special.expit(rng.standard_t(3, count + 200)).tolist()
        record = {"image_count": count, "is_unlabeled": False, "false_reject": rate, "normal_scores": scores[:count]}
        adapted = calibrate_thresholds(model.with_config(adaptation=record), rate)
        rejected += [adapted.config.thresholds.classify_score(score) != "pass" for score in scores[count:]]
    assert np.mean(rejected) == pytest.approx(rate, abs=0.015)


@given(st.lists(st.floats(0.01, 0.99), min_size=1, max_size=40), st.sampled_from([0.001, 0.05, 0.2]))
def test_review_threshold_does_not_exceed_max_normal_score(detector, scores, rate):
    record = {"image_count": len(scores), "is_unlabeled": False, "false_reject": rate, "normal_scores": scores}
    review = calibrate_thresholds(detector.model.with_config(adaptation=record)).config.thresholds.review
    assert review < max(scores)


def compute_logit_thresholds(normal_logits, anomalous_logits):
    scores = {"normal_scores": special.expit(normal_logits), "anomalous_scores": special.expit(anomalous_logits)}
    return compute_thresholds(
        Adaptation(image_count=len(normal_logits), is_unlabeled=False, false_reject=0.4, **scores)
    )


def test_distant_defects_raise_review_threshold_into_the_gap():
    normal_logits = np.linspace(-1.5, -0.5, 16)
    without, near, far, very_far = (
        compute_logit_thresholds(normal_logits, np.linspace(lowest, lowest + 1, count))[0]
        for lowest, count in ((0, 0), (-1.2, 5), (1, 5), (8, 5))
    )
    assert near < -1.2 < without < normal_logits.max() < far < 0
    assert very_far < normal_logits.max() + 1  # Subtler classes than those shown still don't pass.


@given(st.lists(st.floats(-4, 4), min_size=1, max_size=40), st.lists(st.floats(-4, 8), min_size=1, max_size=8))
def test_few_anomalous_samples_never_pass_and_a_review_band_remains(normal_logits, anomalous_logits):
    review, fail = compute_logit_thresholds(normal_logits, anomalous_logits)
    assert review < min(anomalous_logits)
    assert review < fail


def test_miss_rate_holds_on_new_anomalous_scores(detector):
    rng, passed = np.random.default_rng(0), []
    for _ in range(200):
        normal, anomalous = special.expit(rng.normal(0, 1, 50)).tolist(), special.expit(rng.normal(1, 1, 239)).tolist()
        record = {"image_count": 50, "is_unlabeled": False, "false_reject": 0.05, "normal_scores": normal}
        adapted = calibrate_thresholds(
            detector.model.with_config(adaptation=record | {"anomalous_scores": anomalous[:39]}), missed=0.05
        )
        passed += [adapted.config.thresholds.classify_score(score) == "pass" for score in anomalous[39:]]
    assert np.mean(passed) == pytest.approx(0.05, abs=0.01)


def test_adapt_reports_supported_rate_and_thresholds_need_no_images(cli, tiny, tmp_path):
    paths = [save_image(tmp_path / "good" / f"{seed}.png", create_surface(seed)) for seed in range(4)]
    run = cli(
        "adapt",
        tmp_path / "good",
        "--name",
        "plate",
        "--model",
        tiny,
        "--out",
        tmp_path / "model",
        "--false-reject",
        0.01,
    )
    assert run.status == 0
    assert "4 distinct good images can't support a false-reject rate of 1.0%" in run.err
    assert "It needs 99." in run.err
    before = coevoad.load(tmp_path / "model").model.config.thresholds
    for path in paths:
        path.unlink()
    assert cli("thresholds", "--model", tmp_path / "model", "--false-reject", 0.9).status == 0
    assert coevoad.load(tmp_path / "model").model.config.thresholds.review <= before.review
    assert coevoad.load(tmp_path / "model").model.config.adaptation.false_reject == 0.9


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ([], None),
        (["--name", "lid"], "the part's name"),
        (["--tile", 64], "the tile size"),
        (["--ignore", "mask.png"], "the ignore mask"),
    ],
)
def test_detect_warns_when_threshold_conditions_change(cli, detector, tmp_path, monkeypatch, options, change):
    monkeypatch.chdir(tmp_path)
    detector.adapt([create_surface(seed) for seed in range(3)], "plate").save("model")
    save_image(tmp_path / "mask.png", create_mask(DEFECT_BOX))
    run = cli("detect", save_image(tmp_path / "a.png", create_surface()), "--model", "model", *options)
    assert (f"thresholds were set: {change}." in run.err) if change else ("thresholds" not in run.err)


def test_false_reject_rate_is_rejected_after_rules_change(detector):
    adapted = detector.adapt([create_surface(seed) for seed in range(3)], "plate")
    assert adapted.with_rules("a clean {name}", name="another part").model.describe_stale_thresholds() is None
    edited = adapted.with_rules(abnormal="a dented {name}")
    assert "the rules" in edited.model.describe_stale_thresholds()
    with pytest.raises(coevoad.CoevoadError, match="support no false-reject rate"):
        edited.with_thresholds(false_reject=0.3)
    assert edited.with_thresholds(review=0.4, fail=0.6).model.describe_stale_thresholds() is None


@pytest.mark.parametrize(
    ("images", "options", "cause"),
    [
        ([], {}, "1 to 1000"),
        ([create_surface()] * 1001, {}, "1 to 1000"),
        ([create_surface()], {"false_reject": 5}, "0.05 for 5%"),
        ([0 * create_surface()], {}, "image 1: camera"),
    ],
)
def test_invalid_requests_are_rejected(detector, images, options, cause):
    with pytest.raises(coevoad.CoevoadError, match=cause):
        detector.adapt(images, **options)


def test_mostly_anomalous_unlabeled_scores_do_not_raise_threshold(detector):
    rng = np.random.default_rng(0)
    scores = special.expit([*rng.normal(-2, 0.3, 40), *rng.normal(1, 1, 60)]).tolist()
    record = {"image_count": 100, "is_unlabeled": True, "false_reject": 0.05, "normal_scores": scores}
    thresholds = calibrate_thresholds(detector.model.with_config(adaptation=record), 0.05).config.thresholds
    passed = [thresholds.classify_score(score) == "pass" for score in scores]
    assert sum(passed[:40]) >= 38
    assert sum(passed[40:]) <= 6


def test_dense_cluster_of_defects_is_not_taken_for_normal_scores():
    scores = special.expit([*np.linspace(-1.6, 0, 20), *np.linspace(2.5, 4, 63)])
    review, _ = compute_thresholds(
        Adaptation(image_count=83, is_unlabeled=True, false_reject=0.5, normal_scores=scores)
    )
    assert -1 < review < 0.5


def test_typical_image_with_a_high_zero_shot_score_is_no_reference():
    samples = [SimpleNamespace(zero_shot_score=score) for score in (0.9, 0.2, 0.1, 0.3)]
    assert rank_samples(samples, [0.1, 0.2, 0.3, 0.4]).tolist() == [1, 2, 0, 3]
