"""A user's lists of defect classes and accepted classes.

The tiny random encoders have no semantics, so these tests mock the embeddings: a crop's position determines its class.
"""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from miniatures import create_mask, create_surface, save_image
from test_stored import FORMAT_1

import coevoad
from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.inference.class_prompts import ClassEmbeddings
from coevoad.inference.peak_regions import outline_peak
from coevoad.model.region_config import RegionConfig

INK_BOX, CRACK_BOX = (40, 40, 70, 70), (220, 200, 250, 230)
# The embedding axis of each mocked class. All other phrases share `OTHER_AXIS`.
CLASS_AXES, OTHER_AXIS = {"ink": 0, "a crack": 1}, 2


def create_plate(*boxes):
    pixels = create_surface(50, 300, 300)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = (230, 20, 20)
    return pixels


def mock_crop_embeddings(monkeypatch, detector, compute_offsets):
    """`compute_offsets` maps the crops' (K, 2) centers and the (C, C) identity to offsets from the mean normal crop."""
    mean_crop = detector.model.scorer.mean_crop_embedding
    axes = torch.eye(len(mean_crop))

    def encode_crops(self, images, proposals):
        return [mean_crop + compute_offsets(regions.centers, axes) for regions in proposals]

    monkeypatch.setattr(AnomalyModel, "encode_crops", encode_crops)


@pytest.fixture(scope="module")
def unmocked_adapted(detector):
    return detector.adapt([create_surface(seed, 300, 300) for seed in range(6)], "plate")


@pytest.fixture
def adapted(unmocked_adapted, monkeypatch):
    """A detector adapted to normal plates. A crop in the top left quadrant embeds as ink, and any other as a crack."""
    axes = torch.eye(len(unmocked_adapted.model.scorer.mean_crop_embedding))

    def embed_phrases(phrases, part_name, text_encoder):
        directions = axes[[CLASS_AXES.get(name, OTHER_AXIS) for name in phrases]]
        return ClassEmbeddings(list(phrases), [f"{name} on a {part_name}" for name in phrases], directions)

    monkeypatch.setattr(ClassEmbeddings, "embed_phrases", embed_phrases)
    mock_crop_embeddings(
        monkeypatch, unmocked_adapted, lambda centers, axes: 0.02 * axes[(centers.amax(1) > 0.5).long()]
    )
    return unmocked_adapted


def set_thresholds_below_ink(detector):
    """Return a detector that fails the inked plate, and would pass it without the ink."""
    raw_score = detector.detect(create_plate(INK_BOX)).score
    return detector.with_thresholds(review=raw_score - 0.2, fail=raw_score - 0.1)


def test_accepted_region_lowers_fail_to_review_and_is_the_only_region(adapted):
    baseline, image = set_thresholds_below_ink(adapted), create_plate(INK_BOX)
    result, thresholds = baseline.with_rules(accept=["ink"]).detect(image), baseline.model.config.thresholds
    assert (baseline.detect(image).verdict, result.verdict, result.score) == ("fail", "review", thresholds.review)
    (region,) = result.regions
    assert (region.defect, region.sentence, region.accepted) == ("ink", "ink on a plate", True)
    left, top, right, bottom = INK_BOX
    assert result.map[top:bottom, left:right].max() < thresholds.region


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([INK_BOX, CRACK_BOX, (100, 20, 112, 32)]), unique=True),
    st.sampled_from([[], ["a crack"]]),
    st.lists(st.floats(0.01, 0.99), min_size=2, max_size=2).map(sorted),
)
def test_accept_list_changes_no_verdict_except_fail_to_review(adapted, boxes, defects, thresholds):
    detector = adapted.with_rules(defects=defects).with_thresholds(*thresholds)
    baseline, accepting = detector.predictor, detector.with_rules(accept=["ink"]).predictor
    encoded_image, pair = baseline.encode_image(create_plate(*boxes)), baseline.route_rules().pair
    before, after = (
        predictor.create_results([encoded_image], predictor.route_rules())[0] for predictor in (baseline, accepting)
    )
    assert after.verdict == before.verdict or (before.verdict, after.verdict) == ("fail", "review")
    prediction = accepting.predict_image(encoded_image, pair, score_only=True)
    unaccepted = baseline.predict_image(encoded_image, pair)
    assert prediction.discounted_score <= prediction.score == after.score <= before.score
    assert prediction.raw_score == unaccepted.raw_score
    if not any(region.accepted for region in after.regions):
        assert prediction.discounted_score == unaccepted.discounted_score


def test_defect_list_passes_no_part_until_the_model_is_adapted_under_it(unmocked_adapted):
    image, phrases = create_plate(), ["a crack", "rust", "a dent", "a hole", "a scratch", "a stain", "dirt", "a cut"]
    baseline = unmocked_adapted.with_rules(normal="a plate", abnormal="a broken plate")
    baseline = baseline.with_thresholds(review=baseline.detect(image).score - 1e-6, fail=1)
    candidates = [baseline.with_rules(defects=[phrase]) for phrase in phrases]
    encoded_image, pair = baseline.predictor.encode_image(image), baseline.predictor.route_rules().pair
    listed = min(candidates, key=lambda detector: detector.predictor.score_sample(encoded_image, pair).score)
    review_threshold = baseline.model.config.thresholds.review
    assert listed.predictor.score_sample(encoded_image, pair).score < review_threshold
    result = listed.detect(image)
    assert (result.verdict, result.score, len(result.regions) > 0) == ("review", review_threshold, True)
    prediction = listed.adapt([create_surface(7, 300, 300)]).predictor.predict_image(encoded_image, pair)
    assert prediction.raw_score == prediction.discounted_score


def test_adapting_with_accept_list_gives_same_thresholds(adapted):
    images = [create_plate(INK_BOX), create_surface(7, 300, 300)]
    expected, actual = (
        detector.adapt(images, keep_odd=True).model.config for detector in (adapted, adapted.with_rules(accept=["ink"]))
    )
    assert actual.adaptation.normal_scores == expected.adaptation.normal_scores
    assert actual.thresholds == expected.thresholds


def test_only_defect_list_invalidates_thresholds(adapted):
    accepting = adapted.with_rules(accept=["ink"])
    assert accepting.model.describe_stale_thresholds() is None
    assert accepting.with_thresholds(false_reject=0.3).model.config.adaptation.false_reject == 0.3
    assert "the rules" in adapted.with_rules(defects=["a crack"]).model.describe_stale_thresholds()


def test_outputs_explain_review_for_accepted_region(adapted, cli, tmp_path):
    baseline, directory = set_thresholds_below_ink(adapted), tmp_path / "plate"
    accepting, note = baseline.with_rules(accept=["ink"]), "phrase alone does not pass a part"
    save_image(directory / "good/inked.png", create_plate(INK_BOX))
    save_image(directory / "bad/cracked.png", create_plate(CRACK_BOX))
    accepting.save(tmp_path / "model")
    output = cli("detect", directory, "--model", tmp_path / "model", "--out", tmp_path / "inspection").out
    (explained_line,) = (line for line in output.splitlines() if note in line)
    assert re.match(r"review .*inked\.png  accepted ink at", explained_line)
    assert (tmp_path / "inspection/report.html").read_text().count(note) == 1

    evaluation = coevoad.evaluate(directory, accepting)
    assert evaluation.verdicts["plate"]["good"] == {"pass": 0, "review": 1, "fail": 0}
    assert any(warning.startswith("1 good and 0 defective") and note in warning for warning in evaluation.warnings)
    assert evaluation.mean["image_auroc"] == coevoad.evaluate(directory, baseline).mean["image_auroc"]


def test_accepted_region_does_not_suppress_other_regions(adapted):
    result = adapted.with_rules(defects=["a crack", "rust"], accept=["ink"]).detect(create_plate(INK_BOX, CRACK_BOX))
    region = result.regions[0]
    assert result.verdict == "fail"
    assert (region.defect, region.sentence, region.accepted) == ("a crack", "a crack on a plate", False)
    assert region.box[0] < 235 < region.box[2]


def test_region_equally_similar_to_all_classes_is_unclassified(adapted):
    result = adapted.with_rules(defects=["rust", "a dent"], accept=["a logo"]).detect(create_plate(INK_BOX))
    assert result.verdict == "fail"
    assert (result.regions[0].defect, result.regions[0].sentence) == (None, result.rule.abnormal)


def test_peak_region_excludes_neighboring_peak():
    y, x = np.mgrid[:32, :32].astype(np.float32)
    logits = np.maximum(6 - 2 * np.hypot(x - 10, y - 10), 3 - 2 * np.hypot(x - 13, y - 13)).clip(min=-4)
    mask = outline_peak(logits, 0, -4, RegionConfig()).patch_mask
    assert [bool(mask[position]) for position in ((10, 10), (8, 7), (13, 13))] == [True, True, False]


def test_peak_region_covers_elongated_anomaly():
    logits = np.full((32, 32), -4, np.float32)
    logits[8:10, 4:24], logits[8, 5] = 4, 5
    region = outline_peak(logits, 0, -4, RegionConfig())
    assert region.patch_mask[8:10, 4:24].all()
    assert region.center.tolist() == [14 / 32, 9 / 32]
    assert region.size_fraction > 20 / 32


def test_region_is_not_accepted_for_negative_similarity_with_defect_classes(adapted, monkeypatch):
    crack_axis = CLASS_AXES["a crack"]
    mock_crop_embeddings(monkeypatch, adapted, lambda centers, axes: -0.05 * axes[[crack_axis] * len(centers)])
    result = adapted.with_rules(defects=["a crack"], accept=["ink"]).detect(create_plate(INK_BOX))
    assert {(region.defect, region.accepted) for region in result.regions} == {(None, False)}


def test_crop_affects_score_and_excludes_ignored_pixels(detector):
    scorer, image = detector.model.config.scorer, create_plate(INK_BOX)
    terms = scorer.terms | {"crop_prompt": scorer.terms["crop_prompt"].replace_fields(score_weight=0)}
    without_crop = detector.with_model(detector.model.with_config(scorer=scorer.replace_fields(terms=terms)))
    assert detector.detect(image).score != without_crop.detect(image).score
    adjacent_box = (85, 40, 100, 70)
    masked = detector.with_ignore_mask(create_mask(adjacent_box, 300, 300))
    assert masked.detect(image).score == masked.detect(create_plate(INK_BOX, adjacent_box)).score


def test_lists_are_set_by_command_line_and_rules_file(cli, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")

    def set_lists(*options):
        run = cli("rules", "set", "--model", model, *options)
        assert run.status == 0
        return run.err

    def get_lists(name):
        rules = json.loads(cli("rules", "show", "--model", model, "--name", name, "--json").out)
        return rules["defects"], rules["accept"]

    set_lists("--defect", "a crack", "--defect", "rust", "--accept", "ink")
    set_lists("--name", "lid", "--accept", "")
    assert (get_lists("cap"), get_lists("lid")) == ((["a crack", "rust"], ["ink"]), (["a crack", "rust"], []))
    (model / "rules.json").write_text('{"lists": {"*": {"defects": ["a dent"]}}}')
    image_path = save_image(tmp_path / "a.png", create_plate(INK_BOX))
    assert cli("thresholds", "--model", model, "--review", 0, "--fail", 0).status == 0
    message = set_lists("--accept", "ink")
    assert "still fails" in message
    assert "earlier rules" not in message
    set_lists("--accept", "")
    regions = json.loads(cli("detect", image_path, "--model", model, "--json").out)["regions"]
    assert regions
    assert {region["defect"] for region in regions} <= {"a dent", None}
    assert all(region["sentence"] for region in regions)


@pytest.mark.parametrize(
    ("lists", "expected_message"),
    [
        ({"defects": ["Ink"], "accept": ["ink"]}, "listed twice"),
        ({"defects": "rust"}, "defects"),
        ({"accept": [" "]}, "1 to 200"),
    ],
)
def test_invalid_lists_are_rejected(detector, lists, expected_message):
    with pytest.raises(coevoad.CoevoadError, match=expected_message):
        detector.with_rules(**lists)


def test_model_without_crops_rejects_lists():
    with pytest.raises(coevoad.CoevoadError, match="reads no regions"):
        coevoad.load(FORMAT_1 / "adapted").with_rules(accept=["ink"])
