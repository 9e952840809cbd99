"""The exported file, in ONNX Runtime and in OpenVINO."""

import csv
import json

import numpy as np
import onnx
import pytest
from export_cases import FIVE_MEGAPIXELS, PART_NAME, SMALL, VERDICTS, build_export_case
from miniatures import create_mask, create_small_part, create_surface
from PIL import Image, ImageFilter

import coevoad
from coevoad.datasets.synthetic.generator import generate_object_image
from coevoad.encoders.runtime import import_openvino
from coevoad.seeding import create_rng

DEFECT_BOX = (10, 10, 40, 40)


def read_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def create_onnxruntime_runner(path):
    """The runner returns `score`, `map`, `verdict` and `status`."""
    import onnxruntime  # After coevoad, which turns off its telemetry.

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda image: session.run(None, {"image": image})


def create_runners(path):
    compiled = import_openvino().Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [create_onnxruntime_runner(path), lambda image: compiled(image).to_tuple()]


def assert_matches_detect(path, detector, images, rejected_images):
    """`rejected_images` holds pairs of a status name and an image."""
    statuses, results = json.loads(read_metadata(path)["statuses"]), list(detector.detect_many(images, PART_NAME))
    for run in create_runners(path):
        for image, expected in zip(images, results, strict=True):
            score, anomaly_map, verdict, status = run(image)
            assert (float(score), statuses[status]) == (pytest.approx(expected.score, abs=0.002), "ok")
            assert VERDICTS[verdict] == detector.model.config.thresholds.classify_score(float(score))
            assert np.abs(anomaly_map - expected.map).max() < 0.01
        for expected_status, image in rejected_images:
            score, _, verdict, status = run(image)
            assert (score, verdict, statuses[status]) == (1, 3, expected_status)


@pytest.mark.parametrize("setting", ["zero-shot", "adapted"])
def test_untiled_file_matches_detect_at_any_size(tiny, setting):
    case = build_export_case(tiny, setting, SMALL)
    images = [
        *case.images.values(),
        create_surface(9, 1200, 800, DEFECT_BOX),
        create_surface(9, 96, 64, DEFECT_BOX),
        create_small_part(600, 400),
    ]
    rejected_images = [
        ("unsupported_size", create_surface(0, 1500, 1000, DEFECT_BOX)),
        ("unsupported_size", create_surface(0, 400, 100)),
        ("unsupported_size", create_surface(0, 6, 4)),
        ("black", np.zeros((200, 300, 3), np.uint8)),
        *([("mask_mismatch", create_surface())] if setting == "adapted" else []),
    ]
    assert_matches_detect(case.onnx_path, case.detector, images, rejected_images)
    metadata = read_metadata(case.onnx_path)
    assert json.loads(metadata["thresholds"]) == case.detector.model.config.thresholds.model_dump()
    assert float(metadata["ignored"]) == pytest.approx(0.05 if setting == "adapted" else 0)
    assert b"site-packages" not in case.onnx_path.read_bytes()


def test_paper_preset_file_takes_large_images(tiny_paper, tmp_path):
    coevoad.export(tmp_path / "part.onnx", tiny_paper, PART_NAME)
    images = [create_surface(0, 300, 200), create_surface(0, 1500, 1000, DEFECT_BOX), create_surface(0, 400, 100)]
    assert_matches_detect(tmp_path / "part.onnx", coevoad.load(tiny_paper, precision="fp32"), images, [])


def test_status_names_the_quality_check_that_detect_fails(tiny, tmp_path):
    normal = create_small_part(600, 400)
    adapted, with_lost_rows = coevoad.load(tiny, precision="fp32").adapt([normal, normal + 1], PART_NAME), normal.copy()
    with_lost_rows[100:] = 0
    rejected_images = [
        ("lost_rows", with_lost_rows),
        ("blurred", np.asarray(Image.fromarray(normal).filter(ImageFilter.GaussianBlur(3)))),
        ("wrong_size", create_small_part(450, 300)),
        ("blank", 0 * normal + 180),
    ]
    errors = adapted.detect_many(image for _, image in rejected_images)
    assert [isinstance(error, coevoad.ImageError) for error in errors] == [True] * 4
    coevoad.export(tmp_path / "part.onnx", adapted.model)
    assert_matches_detect(tmp_path / "part.onnx", adapted, [normal + 2], rejected_images)


@pytest.mark.parametrize("setting", ["zero-shot", "adapted"])
def test_tiled_file_matches_detect(tiny, setting):
    case = build_export_case(tiny, setting, FIVE_MEGAPIXELS)
    image = list(case.images.values())[1]
    assert_matches_detect(case.onnx_path, case.detector, [image], [("black", 0 * image)])


def test_file_for_a_strip_matches_detect_and_takes_only_its_size(tiny, tmp_path):
    coevoad.export(tmp_path / "part.onnx", tiny, PART_NAME, size=(700, 100))
    assert_matches_detect(
        tmp_path / "part.onnx", coevoad.load(tiny, precision="fp32"), [create_surface(8, 700, 100, DEFECT_BOX)], []
    )
    for run in create_runners(tmp_path / "part.onnx"):
        with pytest.raises(Exception, match=r"dimensions|shape"):
            run(create_surface())


def test_model_with_accepted_classes_is_not_exported(detector, tmp_path):
    with pytest.raises(coevoad.CoevoadError, match="accepted marks can't be exported"):
        coevoad.export(tmp_path / "part.onnx", detector.with_rules(accept=["a logo"]).model)


def test_overwrite_replaces_only_an_unchanged_export(tiny, tmp_path):
    path, exported = tmp_path / "part.onnx", build_export_case(tiny, "zero-shot", SMALL).onnx_path.read_bytes()
    for content in (exported.replace(b"zero-shot", b"my change"), b"someone else's model", b""):
        path.write_bytes(content)
        with pytest.raises(coevoad.CoevoadError, match="not an export or has been changed"):
            coevoad.export(path, tiny, overwrite=True)
        assert path.read_bytes() == content
    path.write_bytes(exported)
    with pytest.raises(coevoad.CoevoadError, match="--overwrite"):
        coevoad.export(path, tiny)
    coevoad.export(path, tiny, "tile", overwrite=True)
    assert read_metadata(path)["name"] == "tile"


def test_size_that_the_model_rejects_is_not_exported(detector, tmp_path, cli):
    detector.adapt([create_surface(0), create_surface(1)]).save(tmp_path / "model")
    run = cli("export", "--model", tmp_path / "model", "--size", 2000, 1500, "--out", tmp_path / "part.onnx")
    assert "adapted to frames of 96 x 96, not 2000 x 1500" in run.err
    with pytest.raises(coevoad.CoevoadError, match="mask's proportions"):
        coevoad.export(
            tmp_path / "part.onnx", detector.with_ignore_mask(create_mask(DEFECT_BOX)).model, size=(2000, 1000)
        )
    with pytest.raises(coevoad.CoevoadError, match="no ranges for int8"):
        coevoad.export(tmp_path / "part.onnx", detector.model, precision="int8")
    assert not (tmp_path / "part.onnx").exists()


def test_int8_file_is_small_and_close_to_detect(tmp_path):
    coevoad.export(tmp_path / "part.onnx", "fast", precision="int8")
    assert (tmp_path / "part.onnx").stat().st_size < 150e6
    images, detector = (
        [generate_object_image(create_rng("tests", index), 448, index)[0] for index in range(2)],
        coevoad.load("fast"),
    )
    expected_scores = [result.score for result in detector.detect_many(images)]
    for run in create_runners(tmp_path / "part.onnx"):
        assert [run(image)[0] for image in images] == pytest.approx(expected_scores, abs=0.05)


@pytest.mark.parametrize("size", [SMALL, FIVE_MEGAPIXELS], ids=["small", "5 megapixels"])
@pytest.mark.parametrize("setting", ["zero-shot", "adapted"])
def test_detect_evaluate_and_export_give_same_verdicts(cli, tiny, tmp_path, setting, size):
    case = build_export_case(tiny, setting, size)
    arguments = (case.directory / PART_NAME, "--model", case.directory / "model", "--precision", "fp32")
    detect_output = cli("detect", *arguments, "--name", PART_NAME, "--json").out
    detected = {row["path"]: row for row in map(json.loads, detect_output.splitlines())}
    assert sorted(row["verdict"] for row in detected.values()) == sorted(VERDICTS)

    assert cli("evaluate", *arguments, "--out", tmp_path).status == 0
    evaluated = {row["path"]: row for row in csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())}
    run = create_onnxruntime_runner(case.onnx_path)
    for path, pixels in case.images.items():
        expected, evaluation_row = detected[str(path)], evaluated[str(path)]
        exported_score, _, exported_verdict, _ = run(pixels)
        assert evaluation_row["verdict"] == VERDICTS[exported_verdict] == expected["verdict"]
        scores = [float(evaluation_row["score"]), float(exported_score)]
        assert scores == pytest.approx([expected["score"]] * 2, abs=0.002)
