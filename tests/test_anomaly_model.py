"""The batched model, its resizing and its terms."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_mask, create_small_part, create_surface, disable_quality_checks
from PIL import Image

import coevoad
from coevoad.preprocessing.resize import resize_images, resize_piecewise
from coevoad.scorers import term, terms
from coevoad.scorers.few_shot import FewShotConfig
from coevoad.scorers.linear_probe import LinearProbeConfig

DEFECT_BOX = (10, 10, 40, 40)


@pytest.fixture(scope="module")
def zero_shot(tiny):
    return coevoad.load(tiny, precision="fp32")


def adapt_detector(detector):
    normal_images = [create_surface(seed, 300, 200) for seed in range(3)]
    return disable_quality_checks(detector.adapt(normal_images, bad=[create_surface(5, 300, 200, DEFECT_BOX)]))


@given(st.integers(8, 1400), st.integers(8, 1400), st.sampled_from([224, 336, 448]))
def test_resizing_matches_pillow_within_rounding(width, height, size):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    expected = Image.fromarray(pixels).resize((size, height), Image.Resampling.BICUBIC)
    expected = np.asarray(expected.resize((size, size), Image.Resampling.BICUBIC), int)
    padded = torch.from_numpy(np.pad(pixels, ((3, 4), (5, 6), (0, 0))))
    resized = resize_images(torch.from_numpy(pixels)[None], size)[0]
    assert resize_piecewise(padded, torch.tensor([[5, 5 + width], [3, 3 + height]]), [size]).equal(resized)
    differences = np.abs(resized.numpy() - expected)
    assert (differences.max() <= 2, differences.mean() < 0.04) == (True, True)


@pytest.mark.parametrize("setting", ["zero-shot", "adapted", "masked", "paper"])
def test_batch_gives_the_results_of_its_images_alone(request, zero_shot, monkeypatch, setting):
    detector = zero_shot
    if setting == "paper":
        detector = coevoad.load(request.getfixturevalue("tiny_paper"), precision="fp32")
    if setting == "masked":
        detector = detector.with_ignore_mask(create_mask((200, 100, 260, 150), 300, 200))
    if setting in ("adapted", "masked"):
        detector = adapt_detector(detector)
    detector = detector.with_thresholds(0, 0)
    images = [
        create_surface(7, 300, 200, DEFECT_BOX),
        create_surface(8, 1800, 1200, DEFECT_BOX),
        np.zeros((200, 300, 3), np.uint8),
        create_small_part(600, 400),
    ]
    expected_results = list(detector.detect_many(images))
    monkeypatch.setattr(type(detector.predictor.encoders), "batch_size", 5)
    batch_sizes, extract_features = [], detector.predictor.encoders.extract_features
    monkeypatch.setattr(
        detector.predictor.encoders,
        "extract_features",
        lambda pixels: batch_sizes.append(len(pixels)) or extract_features(pixels),
    )
    results = list(detector.detect_many(images))
    assert batch_sizes[0] == (4 if setting == "paper" else 5)
    assert str(results.pop(2)) == str(expected_results.pop(2))
    for result, expected in zip(results, expected_results, strict=True):
        assert result.score == pytest.approx(expected.score, abs=1e-5)
        assert np.abs(result.coarse_map - expected.coarse_map).max() < 1e-4
        assert [region.box for region in result.regions] == [region.box for region in expected.regions]


@pytest.mark.parametrize(
    ("is_adapted", "name"),
    [
        *((False, name) for name in LinearProbeConfig.model_fields["terms"].default if name != "isolated_peak"),
        *((True, name) for name in FewShotConfig.model_fields["terms"].default),
    ],
)
def test_removing_a_term_changes_the_result_and_the_model_hash(zero_shot, is_adapted, name):
    detector = adapt_detector(zero_shot) if is_adapted else zero_shot
    images = [create_surface(9, 300, 200, box) for box in (None, DEFECT_BOX)]
    scorer = detector.model.config.scorer
    scorer = scorer.replace_fields(terms={key: value for key, value in scorer.terms.items() if key != name})
    ablated_detector = detector.with_model(detector.model.with_config(scorer=scorer))
    assert detector.model.model_hash != ablated_detector.model.model_hash
    assert any(
        result.score != ablated.score or not np.array_equal(result.coarse_map, ablated.coarse_map)
        for result, ablated in zip(detector.detect_many(images), ablated_detector.detect_many(images), strict=True)
    )


def test_isolated_peak_counts_only_in_tiled_images():
    logits = torch.full((2, 64), -5.0).index_fill(1, torch.tensor([3]), 4.0)
    inputs = term.PoolingInputs(SimpleNamespace(is_tiled=torch.tensor([False, True])), logits, -40.0)
    assert term.discover_terms()["isolated_peak"]().compute_score(inputs).tolist() == [0, 2.5]


NEW_TERM = """
from coevoad.scorers.term import Term

class BiasTerm(Term):
    stage = "pooling"
    bias: float = 0.0

    def compute_score(self, inputs):
        return inputs.logits.new_full((len(inputs.logits),), self.bias)

TERM = BiasTerm
"""


def test_new_term_takes_one_file_and_is_stored(zero_shot, tmp_path, monkeypatch, request):
    (tmp_path / "bias.py").write_text(NEW_TERM)
    monkeypatch.setattr(terms, "__path__", [*terms.__path__, str(tmp_path)])
    term.discover_terms.cache_clear()
    request.addfinalizer(term.discover_terms.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop("coevoad.scorers.terms.bias"))
    scorer = zero_shot.model.config.scorer
    scorer = scorer.replace_fields(terms=scorer.terms | {"bias": {"bias": scorer.temperature}})
    zero_shot.with_model(zero_shot.model.with_config(scorer=scorer)).save(tmp_path / "model")
    detectors = zero_shot, coevoad.load(tmp_path / "model", precision="fp32")
    logits = torch.tensor([detector.detect(create_surface()).score for detector in detectors]).logit()
    assert float(logits[1] - logits[0]) == pytest.approx(1, abs=1e-4)


def test_unknown_term_is_rejected(zero_shot, tmp_path):
    zero_shot.save(tmp_path / "model")
    config = json.loads((tmp_path / "model/model.json").read_text())
    config["scorer"]["terms"]["color"] = {}
    (tmp_path / "model/model.json").write_text(json.dumps(config))
    with pytest.raises(coevoad.CoevoadError, match="unknown term 'color'"):
        coevoad.load(tmp_path / "model")
