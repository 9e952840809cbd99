"""Models that earlier releases stored, and their fp32 results. See stored/make_format_1.py and make_format_2.py."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from PIL import Image
from pydantic import BaseModel

import coevoad
from coevoad.model.config import ModelConfig
from coevoad.model.migrations import migrate_config
from coevoad.model.serialization import read_model

STORED = Path(__file__).parent / "stored"
IMAGES, FORMAT_1, FORMAT_2 = STORED / "images", STORED / "format-1", STORED / "format-2"
GOLDEN = json.loads((STORED / "golden.json").read_text())
GOLDEN_2 = json.loads((FORMAT_2 / "golden.json").read_text())
TOLERANCE = 0.005  # The released commits resized with Pillow, which rounds a few pixels the other way.
FORMAT_2_NAMES = ["default", "fast", "defects", "masked", "tiled", "paper"]


@pytest.fixture(autouse=True)
def stored_backbones(monkeypatch):
    monkeypatch.setenv("COEVOAD_BACKBONES", str(STORED / "backbones"))


@cache
def load_format_1(name):
    return coevoad.load(FORMAT_1 / name, precision="fp32")


@cache
def load_format_2(name):
    """Models of the `fast` preset share one set of loaded encoders."""
    if name in ("defects", "masked", "tiled"):
        return load_format_2("fast").with_model(read_model(FORMAT_2 / name))
    return coevoad.load(FORMAT_2 / name, precision="fp32")


def assert_golden(detector, golden, region_count=3, tolerance=TOLERANCE):
    """Compare only the worst `region_count` regions of each image: the order of weaker ones depends on rounding."""
    assert detector.model.config.thresholds.model_dump() == pytest.approx(golden["thresholds"], abs=TOLERANCE)
    for image, expected in golden["images"].items():
        result = detector.detect(IMAGES / image, "bracket")
        row, cells = result.to_dict(), np.array(Image.fromarray(result.map).resize((6, 6), Image.BOX))
        assert result.score == pytest.approx(expected["score"], abs=tolerance)
        assert cells.ravel() == pytest.approx(expected["map"], abs=tolerance)
        assert (row["verdict"], row["rule"]) == (expected["verdict"], expected["rule"])
        regions = zip(row["regions"][:region_count], expected["regions"][:region_count], strict=True)
        for region, expected_region in regions:
            assert region["box"] == pytest.approx(expected_region["box"], abs=3)
            assert region["defect"] == expected_region["defect"]


@pytest.mark.parametrize("name", ["default", "adapted", "paper"])
def test_format_1_model_matches_golden_results(name):
    assert_golden(load_format_1(name), GOLDEN[name], region_count=1)


def list_unset_fields(record):
    if isinstance(record, dict):
        record = tuple(record.values())
    if isinstance(record, tuple):
        return [name for item in record for name in list_unset_fields(item)]
    if not isinstance(record, BaseModel):
        return []
    unset = set(type(record).model_fields) - record.model_fields_set
    return [*unset, *list_unset_fields(tuple(dict(record).values()))]


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("format-*/*/model.json")), ids=lambda path: "/".join(path.parts[-3:-1])
)
def test_migration_sets_every_field(path):
    content = migrate_config(json.loads(path.read_text()))
    del content["digests"]
    assert list_unset_fields(ModelConfig.model_validate(content)) == []


@pytest.mark.parametrize("operation", ["saved", "edited in place", "zipped"])
def test_format_1_model_round_trips(cli, tmp_path, operation):
    path, original = tmp_path / "model", load_format_1("adapted").model
    if operation == "saved":
        load_format_1("adapted").save(path)
    elif operation == "zipped":
        path = shutil.make_archive(path, "zip", FORMAT_1 / "adapted")
    else:
        shutil.copytree(FORMAT_1 / "adapted", path)
        assert cli("thresholds", "--model", path, "--region", 0.55).status == 0
    reloaded = coevoad.load(path).model
    assert (reloaded.model_hash, reloaded.history) == (
        original.model_hash,
        (FORMAT_1 / "adapted/history.json").read_text(),
    )
    released_tensors = safetensors.torch.load_file(FORMAT_1 / "adapted/weights.safetensors").values()
    assert sorted(tensor.numpy().tobytes() for tensor in reloaded.to_tensors().values()) == sorted(
        tensor.numpy().tobytes() for tensor in released_tensors
    )


def test_auto_precision_keeps_format_1_verdicts():
    detector = coevoad.load(FORMAT_1 / "adapted")
    for image, expected in GOLDEN["adapted"]["images"].items():
        result = detector.detect(IMAGES / image)
        assert (result.verdict, result.score) == (expected["verdict"], pytest.approx(expected["score"], abs=0.03))


def test_format_1_model_can_be_adapted():
    adapted = load_format_1("default").adapt([IMAGES / f"good-{number}.jpg" for number in range(3)], "bracket")
    assert adapted.detect(IMAGES / "good-3.jpg").score < adapted.detect(IMAGES / "damaged.jpg").score
    assert adapted.detect(IMAGES / "damaged.jpg").verdict == "fail"


def test_format_1_references_remain_when_samples_are_added(tmp_path):
    before = load_format_1("adapted")
    before.adapt([IMAGES / "good-3.jpg"]).save(tmp_path / "model")
    after, images = coevoad.load(tmp_path / "model"), before.model.config.adaptation.image_count
    assert (
        after.model.config.adaptation.image_count
        == len(after.model.few_shot_state.memory_bank.image_indices.unique())
        == images + 1
    )
    assert after.detect(IMAGES / "damaged.jpg").verdict == "fail"


@pytest.mark.parametrize("name", ["default", "fast", "defects", "masked", "paper"])
def test_format_2_model_matches_golden_results(name):
    assert_golden(load_format_2(name), GOLDEN_2[name])


@pytest.mark.parametrize("name", ["fast", "tiled"])
def test_format_2_model_inspects_every_tile(name):
    assert_golden(load_format_2(name), GOLDEN_2[f"{name}, every tile"])


def test_screening_tensor_is_dropped_on_load():
    assert "references.marks" in safetensors.torch.load_file(FORMAT_2 / "tiled/weights.safetensors")
    assert not [key for key in read_model(FORMAT_2 / "tiled").to_tensors() if "marks" in key]


@pytest.mark.parametrize(("name", "image"), [("fast", "sheet-0.jpg"), ("tiled", "sheet-2.jpg")])
def test_format_2_model_can_be_adapted_to_tiled_frames(name, image):
    before = load_format_2(name)
    adapted, earlier = before.adapt([IMAGES / image], "bracket"), before.model.config.adaptation
    assert adapted.model.config.adaptation.image_count == 1 + (earlier.image_count if earlier else 0)
    assert adapted.detect(IMAGES / "sheet-1.jpg").score < adapted.detect(IMAGES / "sheet-hairline.jpg").score


@pytest.mark.parametrize("name", FORMAT_2_NAMES)
def test_format_2_model_is_unchanged_by_saving_and_editing_in_place(cli, tmp_path, name):
    detector = load_format_2(name)
    detector.save(tmp_path / "saved")
    shutil.copytree(FORMAT_2 / name, tmp_path / "edited")
    region_threshold = detector.model.config.thresholds.region
    assert cli("thresholds", "--model", tmp_path / "edited", "--region", region_threshold).status == 0
    for directory in ("saved", "edited"):
        reloaded = read_model(tmp_path / directory)
        assert (reloaded.model_hash, reloaded.describe_stale_thresholds()) == (detector.model.model_hash, None)


@pytest.mark.parametrize("name", ["defects", "masked", "tiled"])
def test_format_2_model_accepts_new_false_reject_rate(name):
    assert load_format_2(name).with_thresholds(false_reject=0.1).model.config.adaptation.false_reject == 0.1


def test_format_2_model_keeps_its_samples_and_encoders_unless_adapted_afresh(tmp_path):
    detector = load_format_2("defects")
    detector.adapt([IMAGES / "good-3.jpg"]).save(tmp_path / "model")
    extended = detector.with_model(read_model(tmp_path / "model"))
    assert (extended.model.config.adaptation.image_count, extended.model.config.adaptation.defect_classes) == (
        3,
        ["crack", "stain"],
    )
    assert extended.model.config.encoders == detector.model.config.encoders
    assert extended.detect(IMAGES / "damaged.jpg").verdict == "fail"
    paths = [IMAGES / f"good-{number}.jpg" for number in range(3)]
    expected_score = load_format_2("fast").adapt(paths, "bracket").detect(IMAGES / "damaged.jpg").score
    for adapted in (detector, extended):
        assert adapted.adapt(paths, afresh=True).detect(IMAGES / "damaged.jpg").score == pytest.approx(
            expected_score, abs=1e-3
        )
