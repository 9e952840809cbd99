"""All runtimes and batch sizes give the same scores, and compiled graphs and cached features are reused."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from miniatures import create_mask, create_surface

import coevoad
from coevoad.encoders import runtime
from coevoad.encoders.features import EncoderRunner
from coevoad.encoders.hardware import has_int8
from coevoad.encoders.quantization import format_range_key
from coevoad.hashing import hash_values
from coevoad.io.cache import ArrayCache

IMAGES = [
    create_surface(0),
    create_surface(1, 200, 120, (10, 10, 40, 40)),
    create_surface(2, 700, 100),
    create_surface(3),
]
requires_openvino = pytest.mark.skipif(not runtime.uses_openvino("auto"), reason="OpenVINO is not the runtime here")


def compute_scores(detector, images=IMAGES):
    """An image that is rejected gives None."""
    return [getattr(result, "score", None) for result in detector.detect_many(images)]


def fail_if_called(*_):
    raise AssertionError("the function must not be called")


def test_torch_is_used_if_openvino_is_not_installed(tiny, monkeypatch):
    expected, find_spec = compute_scores(coevoad.load(tiny, precision="fp32")), runtime.importlib.util.find_spec
    monkeypatch.setattr(
        runtime.importlib.util, "find_spec", lambda name, *arguments: name != "openvino" and find_spec(name, *arguments)
    )
    monkeypatch.setattr(runtime, "import_openvino", fail_if_called)
    detector = coevoad.load(tiny)
    assert detector.predictor.encoders.runtime.startswith("torch")
    assert compute_scores(detector) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("cache", [False, True])
def test_batched_scores_equal_single_image_scores(tiny, tmp_path, monkeypatch, cache):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path))
    images = [*IMAGES[:2], np.zeros((50, 50, 3), np.uint8), *IMAGES[2:]]
    expected = compute_scores(coevoad.load(tiny, precision="fp32"), images)
    detector = coevoad.load(tiny, precision="fp32", cache=cache)
    detector.detect(images[1])  # With `cache`, the first batch then has both hits and misses.
    monkeypatch.setattr("coevoad.encoders.features.get_batch_size", lambda: 3)
    assert detector.predictor.encoders.batch_size == 3
    assert len(set(expected)) == len(images)
    assert compute_scores(detector, images) == pytest.approx(expected, abs=1e-5)


@requires_openvino
def test_second_load_reads_no_backbone_and_survives_cache_deletion(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path / "cache"))
    expected = compute_scores(coevoad.load(tiny))
    for module_name in ("vision", "text"):
        monkeypatch.setattr(f"coevoad.encoders.{module_name}.load_encoder", fail_if_called)
    detector = coevoad.load(tiny)
    assert compute_scores(detector) == expected
    shutil.rmtree(tmp_path / "cache")
    _allocations = [torch.ones(2**exponent) for exponent in range(10, 24)]  # These would overwrite freed weights.
    assert compute_scores(detector) == expected


@requires_openvino
def test_failed_graph_deserialization_is_retried(tiny, detector, monkeypatch):
    expected, core_class = compute_scores(detector), runtime.import_openvino().Core
    import_model, pending_errors = core_class.import_model, iter([MemoryError()])

    def fail_first_import(*arguments):
        if error := next(pending_errors, None):
            raise error
        return import_model(*arguments)

    monkeypatch.setattr(core_class, "import_model", fail_first_import)
    assert compute_scores(coevoad.load(tiny)) == expected
    assert not list(pending_errors)


def test_changing_heads_references_rules_or_mask_does_not_recompile(tiny, monkeypatch):
    detector = coevoad.load(tiny)
    original_scores = compute_scores(detector)
    detector.warm_up()
    detector.adapt([create_surface(4)])  # All adapted models share the shorter encoders that this compiles.
    monkeypatch.setattr(runtime, "_convert_module", fail_if_called)
    weights = detector.model.scorer_weights
    model = replace(detector.model, scorer_weights=weights | {"heads": weights["heads"] / 2})
    assert compute_scores(detector.with_model(model)) == compute_scores(coevoad.load(model)) != original_scores
    monkeypatch.setattr("coevoad.encoders.features.create_inference_function", fail_if_called)
    edited = detector.with_model(model).with_ignore_mask(create_mask((0, 0, 9, 9))).with_rules("a clean {name}")
    adapted = edited.adapt([create_surface(5), create_surface(6)])
    assert adapted.detect(create_surface()).score not in original_scores


def test_with_model_loads_different_encoders(detector, tiny_paper):
    paper_detector = coevoad.load(tiny_paper)
    assert compute_scores(detector.with_model(paper_detector.model)) == compute_scores(paper_detector)


def test_evaluating_different_heads_reuses_cached_features(tiny, target, monkeypatch):
    original, model = coevoad.evaluate(target, tiny), coevoad.load(tiny).model
    encode_images = EncoderRunner._encode_images

    def encode_only_crops(runner, pixels):
        return encode_images(runner, pixels) if runner._config.pooled else fail_if_called()

    monkeypatch.setattr(EncoderRunner, "_encode_images", encode_only_crops)
    inverted = replace(model, scorer_weights=model.scorer_weights | {"heads": -model.scorer_weights["heads"]})
    assert coevoad.evaluate(target, inverted).mean["pixel_auroc"] < 0.5 < original.mean["pixel_auroc"]


def test_small_cache_write_does_not_trigger_eviction(tmp_path, monkeypatch):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path))
    monkeypatch.setattr(ArrayCache, "_evict_entries", fail_if_called)
    ArrayCache("test").store_entry(hash_values("key"), [np.ones(768)])
    assert hash_values("key") in ArrayCache("test")


@pytest.mark.parametrize(
    ("encoder_index", "layer_name", "in_features"),
    [(0, "blocks.0.renamed", 32), (7, "blocks.0.mlp.fc1", 32), (0, "blocks.0.mlp.fc1", 5)],
)
@pytest.mark.parametrize("operation", ["detect", "export"])
def test_unmatched_int8_key_is_an_error(detector, tmp_path, encoder_index, layer_name, in_features, operation):
    if operation == "detect" and not (runtime.uses_openvino("auto") and has_int8()):
        pytest.skip("this machine does not run int8")
    ranges = {format_range_key(encoder_index, layer_name): torch.ones(3, in_features).half()}
    model = replace(detector.model, int8_ranges=ranges)
    with pytest.raises(coevoad.CoevoadError, match=r"int8 range '.*blocks\.0\..*' matches no linear layer"):
        if operation == "detect":
            coevoad.load(model).detect(create_surface())
        else:
            coevoad.export(tmp_path / "part.onnx", model, precision="int8")
