import csv
import html
import json
import re
import shlex
import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from miniatures import create_surface, write_category
from PIL import Image
from scipy import stats

import coevoad
from coevoad.inference.results import RuleUsed
from coevoad.model.config import Thresholds
from coevoad.reports.acceptance import CategoryAcceptance, LabeledPrediction, Rate, TradeOffCurve
from coevoad.rules.rule import DefectClasses

SCORE_LISTS = st.lists(st.floats(0, 1, width=32) | st.floats(0.5, 0.50001), min_size=1, max_size=8)


def create_predictions(normal_scores, anomalous_scores):
    normal = [LabeledPrediction("", False, "", score) for score in normal_scores]
    return normal + [LabeledPrediction("", True, "", score) for score in anomalous_scores]


def get_suggestion(predictions, thresholds):
    acceptance = CategoryAcceptance(predictions, "", "", thresholds, RuleUsed("", "", None, ""), DefectClasses())
    return acceptance.to_dict()["suggested"]


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_confidence_limits_match_exact_binomial_interval(flags):
    rate, expected = Rate.from_flags(flags), stats.binomtest(sum(flags), len(flags)).proportion_ci()
    assert (rate.low, rate.high) == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("normal_scores", "anomalous_scores", "expected_threshold", "expected_stopped_rate"),
    [([0.1, 0.2], [0.4, 0.9], 0.2 + 0.2 / 6, 0), ([0.1, 0.5], [0.3, 0.9], 0.1 + 0.2 / 6, 0.5)],
)
def test_best_threshold_lies_between_scores_and_prefers_stopping_normal_images_to_escapes(
    normal_scores, anomalous_scores, expected_threshold, expected_stopped_rate
):
    curve = TradeOffCurve.from_predictions(create_predictions(normal_scores, anomalous_scores))
    assert curve.best_threshold == pytest.approx(expected_threshold)
    assert (curve.escape_rates[curve.best_index], curve.stopped_rates[curve.best_index]) == (0, expected_stopped_rate)


@given(SCORE_LISTS, SCORE_LISTS, st.floats(0, 1))
@example([0.500001], [0.500002], 0.1)
@example([0.5, 0.6], [0.1, 0.9], 0.7)
def test_suggested_pair_is_valid_and_reproduces_its_rates(normal_scores, anomalous_scores, fail):
    predictions = create_predictions(normal_scores, anomalous_scores)
    suggestion = get_suggestion(predictions, Thresholds(review=fail / 2, fail=fail))
    thresholds = Thresholds(review=suggestion["review"], fail=suggestion["fail"])
    normal_verdicts, anomalous_verdicts = (
        np.array([*map(thresholds.classify_score, scores)]) for scores in (normal_scores, anomalous_scores)
    )
    assert suggestion["escapes"] == np.mean(anomalous_verdicts == "pass")
    assert suggestion["good_not_passed"] == np.mean(normal_verdicts != "pass")
    assert suggestion["false_rejects"] == np.mean(normal_verdicts == "fail")
    if suggestion["command"]:
        assert suggestion["command"].endswith(f"--review {thresholds.review} --fail {thresholds.fail}")
        assert suggestion["good_not_passed"] <= 0.5
        assert suggestion["escapes"] < 0.2
    else:
        assert (thresholds.review, thresholds.fail) == (fail / 2, fail)
        assert max(normal_scores) >= min(anomalous_scores)


def test_suggested_threshold_counts_accepted_regions_by_their_raw_score():
    predictions = [
        LabeledPrediction("ink", False, "review", 0.3, raw_score=0.9, discounted_score=0.1),
        *[LabeledPrediction("normal", False, "pass", 0.2)] * 9,
        LabeledPrediction("crack", True, "fail", 0.8),
    ]
    suggestion = get_suggestion(predictions, Thresholds(review=0.3, fail=0.6))
    assert (suggestion["good_not_passed"], suggestion["false_rejects"], suggestion["escapes"]) == (0.1, 0, 0)


def test_suggested_command_runs_and_gives_reported_rates(cli, detector, target, tmp_path):
    model_directory = tmp_path / "strict model"
    detector.with_thresholds(0, 0).save(model_directory)
    evaluation = coevoad.evaluate(target / "sheet", model_directory, out=tmp_path / "report")
    suggestion = evaluation.acceptance["sheet"]["suggested"]
    (command,) = re.findall("<pre>(.*)</pre>", (tmp_path / "report/evaluation.html").read_text())
    assert cli(*shlex.split(html.unescape(command))[1:]).status == 0
    rates = coevoad.evaluate(target / "sheet", model_directory).overall
    assert rates["escapes"].share == suggestion["escapes"]
    assert rates["false_rejects"].share == suggestion["false_rejects"] < evaluation.overall["false_rejects"].share


def test_report_states_that_no_threshold_pair_is_usable(detector, target, tmp_path):
    for label, source_name in (("good", "spot"), ("bad", "good")):
        shutil.copytree(target / "sheet/test" / source_name, tmp_path / "swapped" / label)
    (acceptance,) = coevoad.evaluate(tmp_path / "swapped", detector, out=tmp_path / "report").acceptance.values()
    page = (tmp_path / "report/evaluation.html").read_text()
    assert ("no usable pair of thresholds" in page, "coevoad thresholds" in page) == (True, False)
    assert acceptance["suggested"]["review"] == acceptance["thresholds"]["review"]


def test_output_files_report_rates_at_model_thresholds_and_escape_user_text(cli, detector, tmp_path):
    category_directory, output_directory = write_category(tmp_path / "=<b>lid", 500), tmp_path / "out"
    permissive_detector = detector.with_thresholds(1, 1)
    permissive_detector.save(tmp_path / "model")
    Image.new("L", (96, 96)).save(category_directory / "test/good/0.png")
    run = cli("evaluate", category_directory, "--model", tmp_path / "model", "--out", output_directory, "--maps")
    assert (run.status, "4 of 4: 100.0% (39.8% to 100.0%)" in run.out) == (1, True)

    evaluation = json.loads((output_directory / "evaluation.json").read_text())
    counts = [evaluation["overall"][name]["count"] for name in ("escapes", "false_rejects", "good_in_review")]
    assert counts == [4, 1, 0]

    page = (output_directory / "evaluation.html").read_text()
    assert page.index("Escapes") < page.index("AUROC")
    assert (page.count('alt="Photo and map"'), "<b>lid" in page) == (5, False)
    rule_prefix = evaluation["acceptance"][category_directory.name]["rule"]["normal"].split("<")[0]
    assert all(text in page for text in (permissive_detector.model.model_hash, evaluation["date"], rule_prefix))

    rows = list(csv.DictReader((output_directory / "scores.csv").read_text(encoding="utf-8").splitlines()))
    assert list(rows[0]) == ["part", "path", "label", "score", "verdict", "misjudged", "was_example", "error", "map"]
    assert (len(rows), rows[0]["part"], rows[0]["verdict"]) == (8, "'=<b>lid", "error")
    result = permissive_detector.detect(rows[-1]["path"], category_directory.name)
    assert (float(rows[-1]["score"]), rows[-1]["misjudged"]) == (pytest.approx(result.score, abs=0.002), "escape")
    assert np.allclose(np.asarray(Image.open(output_directory / rows[-1]["map"])), result.map, atol=0.01)


def test_test_images_in_support_set_are_reported_and_marked(detector, target, tmp_path):
    normal_path, anomalous_path = target / "sheet/test/good/0.png", target / "sheet/test/spot/1.png"
    adapted = detector.adapt([normal_path, *(target / "sheet/train/good").iterdir()], "lid", bad=[anomalous_path])
    (warning,) = coevoad.evaluate(target / "sheet", adapted, out=tmp_path).warnings
    assert "adapted to 2 of the 8 test images" in warning
    rows = csv.DictReader((tmp_path / "scores.csv").read_text(encoding="utf-8").splitlines())
    assert {row["path"] for row in rows if row["was_example"] == "True"} == {str(normal_path), str(anomalous_path)}


def test_adapted_model_is_evaluated_with_its_stored_name(detector, target):
    adapted = detector.adapt(target / "sheet/train/good", "plate")
    evaluation = coevoad.evaluate(target / "sheet", adapted.model)
    assert evaluation.acceptance["sheet"]["rule"] == adapted.detect(create_surface()).to_dict()["rule"]
    assert evaluation.warnings == []


def test_anomalous_support_samples_are_excluded_from_test_set(cli, tiny, target):
    evaluation = json.loads(cli("evaluate", target, "--model", tiny, "--shots", 3, "--defects", 2, "--json").out)
    assert (evaluation["setting"], evaluation["warnings"]) == ("3 good images and 2 defective", [])
    assert evaluation["acceptance"]["sheet"]["escapes"]["total"] == 2
    assert "add --shots" in cli("evaluate", target, "--model", tiny, "--defects", 2).err
    assert "sheet has 4" in cli("evaluate", target, "--model", tiny, "--shots", 3, "--defects", 4).err


def test_modified_csv_file_is_not_overwritten(detector, target, tmp_path):
    coevoad.evaluate(target / "sheet", detector, out=tmp_path)
    shutil.copy(tmp_path / "evaluation.json", tmp_path / "scores.csv")
    with pytest.raises(coevoad.CoevoadError, match=r"scores\.csv"):
        coevoad.evaluate(target / "sheet", detector, out=tmp_path)
