"""Input formats, invalid inputs and ignore masks, through the Python API, the command line and the server."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from miniatures import create_mask, create_surface, disable_quality_checks, save_image
from PIL import Image
from test_images import encode_png

import coevoad
from coevoad.server.app import create_app

DEFECT_BOX = (30, 20, 60, 50)


@pytest.fixture(params=["api", "cli", "server"])
def inspect_files(request, tiny, detector, cli):
    """Return a function from paths and a part name to rows like those of `detect --json`."""

    def inspect_with_api(paths, name="plate"):
        try:
            return list(coevoad.detect_files(detector, paths, name))
        except coevoad.CoevoadError as error:
            return [{"error": str(error)}]

    def inspect_with_cli(paths, name="plate"):
        run = cli("detect", *paths, "--model", tiny, f"--name={name}", "--json")
        if run.status == 2:
            return [{"error": run.err}]
        rows = [json.loads(line) for line in run.out.splitlines()]
        assert run.status == any("error" in row for row in rows)
        return rows

    def inspect_with_server(paths, name="plate"):
        client = TestClient(create_app(detector), "http://localhost")
        responses = [
            client.post("/detect", files={"file": (path.name, path.read_bytes())}, data={"name": name})
            for path in paths
        ]
        assert all(response.status_code == (422 if "error" in response.json() else 200) for response in responses)
        return [response.json() for response in responses]

    return {"api": inspect_with_api, "cli": inspect_with_cli, "server": inspect_with_server}[request.param]


def read_result_rows(output_directory):
    return list(csv.DictReader((output_directory / "results.csv").read_text().splitlines()))


def test_supported_formats_and_unicode_file_names_are_inspected(inspect_files, detector, tmp_path):
    names = ["a.JPG", "b.Png", "c.tiff", "d.bmp", "e.webp", "two words é.png", "部品.png"]
    paths = [save_image(tmp_path / name, create_surface(defect_box=DEFECT_BOX)) for name in names]
    for path, row in zip(paths, inspect_files(paths), strict=True):
        assert row == {"path": row["path"]} | detector.detect(path, "plate").to_dict()
        assert row["path"].endswith(path.name)


def test_color_modes_and_bit_depths_match_rgb_score(inspect_files, tmp_path):
    gray = Image.fromarray(create_surface(defect_box=DEFECT_BOX)).convert("L")
    intensities = np.asarray(gray, np.uint16)
    images = [gray.convert(mode) for mode in ("RGB", "L", "P", "RGBA", "CMYK")]
    images += [intensities * 257, np.rint(intensities / 255 * 4095).astype(np.uint16)]
    rows = inspect_files([save_image(tmp_path / f"{index}.tiff", image) for index, image in enumerate(images)])
    assert [row["score"] for row in rows] == pytest.approx([rows[0]["score"]] * 7, abs=0.02)


def test_region_boxes_follow_exif_orientation(inspect_files, tmp_path):
    pixels, exif = create_surface(0, 96, 160, DEFECT_BOX), Image.Exif()
    exif[0x0112] = 6
    paths = [save_image(tmp_path / "a.png", pixels), save_image(tmp_path / "b.png", np.rot90(pixels), exif=exif)]
    original, rotated = inspect_files(paths)
    assert original["regions"]
    assert rotated["regions"] == original["regions"]


def test_invalid_files_get_errors_and_valid_file_gets_score(inspect_files, tmp_path):
    valid_path = save_image(tmp_path / "valid.jpg", create_surface())
    invalid_files = {
        "cut.jpg": valid_path.read_bytes()[:900],
        "empty.png": b"",
        "text.png": b"hello",
        "huge.png": encode_png(20_000, 20_000, 8, 0, b""),
    }
    for name, content in invalid_files.items():
        (tmp_path / name).write_bytes(content)
    blank_paths = [save_image(tmp_path / f"{value}.png", np.full((96, 96), value, np.uint8)) for value in (0, 3, 255)]
    *error_rows, valid_row = inspect_files([*(tmp_path / name for name in invalid_files), *blank_paths, valid_path])
    expected_messages = ["truncated", "not an image", "not an image", "250 megapixels", *["camera fault"] * 3]
    for message, row in zip(expected_messages, error_rows, strict=True):
        assert message in row["error"]
        assert "score" not in row
    assert valid_row == inspect_files([valid_path])[0]


def test_blank_tile_does_not_reject_image(inspect_files, tmp_path):
    pixels = create_surface(0, 1500, 96)
    pixels[:, :700] = 0
    assert 0 <= inspect_files([save_image(tmp_path / "strip.png", pixels)])[0]["score"] <= 1


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [("metal_nut", "metal nut"), *((name, name) for name in ("PCB-3", "{x}", "{name}", "<b>", "=1+1"))],
)
def test_part_name_is_inserted_into_rules_literally(inspect_files, tmp_path, name, expected_text):
    rule = inspect_files([save_image(tmp_path / "a.png", create_surface())], name)[0]["rule"]
    assert expected_text in rule["normal"] + rule["abnormal"]


def test_part_name_over_length_limit_is_rejected(inspect_files, tmp_path):
    assert "limit is 60" in inspect_files([save_image(tmp_path / "a.png", create_surface())], "x" * 500)[0]["error"]


def test_path_pil_image_and_array_give_same_score(detector, tmp_path):
    path = save_image(tmp_path / "a.png", pixels := create_surface(0, 300, 500, DEFECT_BOX))
    with Image.open(path) as image:
        results = [detector.detect(source) for source in (path, str(path), image, pixels)]
    assert len({result.score for result in results}) == 1
    assert results[0].map.shape == results[0].mask.shape == (500, 300)


def test_recursive_discovery_skips_system_files_and_separates_duplicate_stems(cli, tiny, tmp_path):
    names, output_directory = ["1.png", "1.jpg", "x/1.png", "y/1.png"], tmp_path / "out"
    for index, name in enumerate([*names, ".ipynb_checkpoints/1.png"]):
        save_image(tmp_path / name, create_surface(index))
    for system_file in (".DS_Store", "._a.png", "Thumbs.db"):
        (tmp_path / system_file).write_bytes(b"not an image")
    for _ in range(2):  # The second run must not inspect the first run's overlays and masks.
        assert cli("detect", tmp_path, "--model", tiny, "--out", output_directory).status == 0
        paths = [row["path"] for row in read_result_rows(output_directory)]
        assert sorted(paths) == sorted(str(tmp_path / name) for name in names)
    assert [len(list((output_directory / name).iterdir())) for name in ("overlays", "masks")] == [4, 4]


def test_user_text_is_escaped_in_csv_and_html(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "=1+1 <img src=x>.png", create_surface())
    list(coevoad.detect_files(detector.with_rules("{name}", "@bad {name}"), ["."], "<script>", out="out"))
    (row,) = read_result_rows(tmp_path / "out")
    assert (row["path"], row["abnormal_rule"]) == ("'=1+1 <img src=x>.png", "'@bad <script>")
    html = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<img src=x>" not in html


@pytest.mark.parametrize(("width", "height"), [(96, 96), (200, 300), (1400, 900)])
def test_ignored_pixels_do_not_affect_score_or_map(detector, width, height):
    masked_detector = detector.with_ignore_mask(create_mask(DEFECT_BOX, width, height))
    normal, anomalous = (masked_detector.detect(create_surface(0, width, height, box)) for box in (None, DEFECT_BOX))
    assert normal.score == anomalous.score != detector.detect(create_surface(0, width, height, DEFECT_BOX)).score
    left, top, right, bottom = DEFECT_BOX
    assert anomalous.map[top:bottom, left:right].max() < 1e-3


def test_ignore_option_applies_mask_and_rejects_other_aspect_ratio(cli, tiny, tmp_path):
    paths = [
        save_image(tmp_path / f"{index}.png", create_surface(0, width, defect_box=box))
        for index, (width, box) in enumerate([(96, None), (96, DEFECT_BOX), (200, None)])
    ]
    mask_path = save_image(tmp_path / "mask.png", create_mask(DEFECT_BOX))
    run = cli("detect", *paths, "--model", tiny, "--json", "--ignore", mask_path)
    normal, anomalous, mismatched = map(json.loads, run.out.splitlines())
    assert normal["score"] == anomalous["score"]
    assert "proportions" in mismatched["error"]


def test_hot_pixel_in_10_bit_image_does_not_change_verdict(inspect_files, tmp_path):
    pixels = create_surface(0, 300, 300, DEFECT_BOX)[..., 0].astype(np.uint16) * 4
    original_path = save_image(tmp_path / "original.png", pixels)
    pixels[0, 0] = 1024
    before, after = inspect_files([original_path, save_image(tmp_path / "hot_pixel.png", pixels)])
    assert (after["verdict"], after["score"]) == (before["verdict"], pytest.approx(before["score"], abs=0.02))


def test_intensity_range_is_fixed_by_adaptation_or_by_options(cli, tiny, detector, tmp_path):
    for seed in range(3):
        save_image(tmp_path / "good" / f"{seed}.png", create_surface(seed)[..., 1].astype(np.uint16) * 16)
    assert cli("adapt", tmp_path / "good", "--model", tiny, "--out", tmp_path / "model").status == 0
    pixels_8_bit = create_surface(9)[..., 1] // 3
    # This 12-bit image is so dark that its values also fit in 10 bits.
    path_12_bit = save_image(tmp_path / "dark.png", np.rint(pixels_8_bit / 255 * 4095).astype(np.uint16))
    adapted = disable_quality_checks(coevoad.load(tmp_path / "model"))
    assert adapted.detect(path_12_bit).score == adapted.detect(pixels_8_bit).score
    expected_score = detector.detect(pixels_8_bit).score
    assert detector.detect(path_12_bit).score != expected_score
    for options in (["--bits", 12], ["--range", 0, 4095]):
        assert (
            json.loads(cli("detect", path_12_bit, "--model", tiny, "--json", *options).out)["score"] == expected_score
        )


def test_every_file_is_inspected_rejected_or_counted_as_skipped(cli, tiny, tmp_path, monkeypatch):
    pixels = create_surface()
    save_image(tmp_path / "a.pnm", pixels, format="PPM")
    save_image(tmp_path / "b.mpo", pixels, save_all=True, append_images=[Image.fromarray(pixels).reduce(4)])
    save_image(tmp_path / "c.ARW", pixels, format="TIFF")
    save_image(tmp_path / "locked/d.png", pixels)
    (tmp_path / "line-2").symlink_to("not-mounted")
    for name in ("notes.txt", ".DS_Store"):
        (tmp_path / name).write_text("no image")

    def list_directory(directory, original_iterdir=Path.iterdir):  # File permissions don't apply to root.
        if directory.name == "locked":
            raise PermissionError
        return original_iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", list_directory)
    run = cli("detect", tmp_path, "--model", tiny, "--json", "--out", tmp_path / "out")
    errors = {Path(row["path"]).name: row.get("error") for row in map(json.loads, run.out.splitlines())}
    assert (run.status, errors.pop("a.pnm"), errors.pop("b.mpo")) == (1, None, None)
    expected_messages = {"c.ARW": "can't be read", "line-2": "not-mounted", "locked": "could not be listed"}
    assert errors.keys() == expected_messages.keys()
    for name, message in expected_messages.items():
        assert message in errors[name]
    for summary in (run.err, (tmp_path / "out/report.html").read_text()):
        assert "passed over, as hidden or not images: 2" in summary


def test_every_output_reports_ignored_fraction(cli, tiny, target, tmp_path):
    image_path, output_directory = save_image(tmp_path / "a.png", create_surface()), tmp_path / "out"
    mask_path, model = save_image(tmp_path / "mask.png", create_mask((0, 0, 48, 24))), tmp_path / "model"
    adapt_run = cli("adapt", target / "sheet/train", "--model", tiny, "--ignore", mask_path, "--out", model)
    detect_run = cli("detect", image_path, "--model", model, "--out", output_directory)
    html, evaluate_run = (output_directory / "report.html").read_text(), cli("evaluate", target, "--model", model)
    for text in (adapt_run.err, detect_run.out, detect_run.err, html, evaluate_run.out):
        assert "12.5%" in text
    (csv_row,) = read_result_rows(output_directory)
    client = TestClient(create_app(coevoad.load(model)), "http://localhost")
    server_row = client.post("/detect", files={"file": image_path.read_bytes()}).json()
    json_row = json.loads(cli("detect", image_path, "--model", model, "--json").out)
    assert float(csv_row["ignored"]) == server_row["ignored"] == json_row["ignored"] == 0.125
    hatched_pixels = np.asarray(Image.open(output_directory / csv_row["overlay"]), int)[:24, :48]
    assert (hatched_pixels[..., 0] - hatched_pixels[..., 1]).mean() > 30


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_reading_large_16_bit_image_uses_bounded_memory(tmp_path):
    row = b"\0" + np.repeat((np.arange(6000) % 97 + 80) * 16, 3).astype(">u2").tobytes()
    (tmp_path / "large.png").write_bytes(encode_png(6000, 6000, 16, 2, row * 6000))
    script = r"""if True:
        import re, sys
        from coevoad.io.reading import read_image
        def read_peak_bytes():
            return 1024 * int(re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1])
        initial_bytes = read_peak_bytes()
        read_image(sys.argv[1])
        print(read_peak_bytes() - initial_bytes)"""
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "large.png"])) < 14 * 6000**2


def test_out_of_memory_after_encoders_affects_only_that_image(detector, monkeypatch):
    batch_sizes = iter([2**50, 1])
    monkeypatch.setattr(
        "coevoad.scorers.linear_probe.compute_guidance_image", lambda *_: torch.ones(next(batch_sizes), 2, 1, 1)
    )
    first, second = detector.detect_many([create_surface(0), create_surface(1)])
    assert "not enough memory" in str(first)
    assert 0 < second.score < 1


def test_out_of_memory_while_decoding_affects_only_that_image(detector, tmp_path, monkeypatch):
    def read_image(source, intensity_range):
        if source.name == "large.png":
            raise MemoryError
        return Image.open(source)

    monkeypatch.setattr("coevoad.inference.predictor.read_image", read_image)
    paths = [save_image(tmp_path / name, create_surface()) for name in ("large.png", "small.png")]
    large_row, small_row = coevoad.detect_files(detector, paths)
    assert "not enough memory" in large_row["error"]
    assert "verdict" in small_row


def test_failed_backbone_download_is_reported_in_one_line(cli, tmp_path, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route\nto host")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path / "cache"))
    run = cli("detect", save_image(tmp_path / "a.png", create_surface()))
    assert (run.status, len(run.err.splitlines())) == (2, 1)
    assert "google/siglip2-base-patch16-224" in run.err
    assert "COEVOAD_BACKBONES" in run.err
    assert "no route to host" in run.err
