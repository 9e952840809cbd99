"""The history, versions, the line's status and the page's routes."""

import base64
import csv
import json
import mimetypes
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from miniatures import create_mask, create_surface, save_image
from stations import encode_image, list_ids, record_image, upload_example, wait_for_draft

import coevoad
from coevoad.server.app import create_app
from coevoad.station.project import FORMAT_VERSION, ProjectError
from coevoad.station.service import InspectionService, ModelOptions

DEFECT_BOX = (9, 9, 40, 40)


@pytest.fixture(scope="module")
def adapted_detector(detector):
    return detector.adapt([create_surface(seed) for seed in range(100, 116)], "plate")


@pytest.fixture
def service(adapted_detector, project):
    return InspectionService(project, adapted_detector)


@pytest.fixture
def http(service):
    with TestClient(create_app(service.get_active_detector()[1], service=service), "http://localhost") as client:
        yield client


def test_detect_is_recorded_under_the_callers_id(http, service, cli, tmp_path):
    response = http.post(
        "/detect",
        files={"file": ("a.png", encode_image(create_surface(0, defect_box=DEFECT_BOX)))},
        data={"id": "=SN 1"},
    ).json()
    assert http.post("/detect", files={"file": ("b.png", b"broken")}).status_code == 422
    first, second = map(json.loads, cli("history", "--project", service.project.directory, "--json").out.splitlines())
    assert (first, first["model"], second["id"]) == (response, service.get_active_detector()[1].model.model_hash, "b")
    assert "=SN 1" in cli("history", "--project", service.project.directory, "--id", "=SN 1").out
    arguments = "history", "--project", service.project.directory, "--csv", tmp_path / "all.csv"
    assert (cli(*arguments).status, "exists" in cli(*arguments).err) == (0, True)
    rows = list(csv.DictReader((tmp_path / "all.csv").open(encoding="utf-8")))
    assert [(row["id"], row["verdict"]) for row in rows] == [("'=SN 1", "fail"), ("b", "error")]


def test_detect_returns_507_and_no_verdict_if_recording_fails(http, service, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    response = http.post("/detect", files={"file": encode_image(create_surface(0, defect_box=DEFECT_BOX))})
    assert (response.status_code, list(response.json())) == (507, ["error"])
    assert list(coevoad.history(service.project.directory)) == []


def test_history_filters_by_time_and_verdict(service):
    record_image(service, "old.png", create_surface(0, defect_box=DEFECT_BOX))
    service.project.query("UPDATE inspections SET time = '2020-05-01T12:00:00.000Z'")
    record_image(service, "new.png", create_surface(0, defect_box=DEFECT_BOX))

    def find_ids(**filters):
        return [row["id"] for row in coevoad.history(service.project.directory, **filters)]

    assert find_ids(until="2020-05-01T14:01+02:00") == find_ids(until="2020-05-02") == ["old"]
    assert find_ids(since=str(date.today())) == find_ids(since=datetime.now(UTC) - timedelta(hours=1)) == ["new"]
    assert (find_ids(until=str(date.today()), verdict="fail"), find_ids(verdict="pass")) == (["old", "new"], [])
    with pytest.raises(coevoad.CoevoadError, match="is not a valid time"):
        find_ids(since="04/01/2027")


def test_history_keeps_its_order_when_the_clock_steps_back(service, monkeypatch):
    monkeypatch.setattr("coevoad.station.history._PAGE_SIZE", 2)
    for index in range(5):
        service.record_inspection(service.inspect_image(f"{index}.png", b""))
    service.project.query("UPDATE inspections SET time = '2020-05-01T12:00:00.000Z' WHERE number > 3")
    for filters in ({}, {"verdict": "error"}, {"since": "2020-01-01"}):
        assert list_ids(coevoad.history(service.project.directory, **filters)) == list("01234")


def test_paused_history_reader_does_not_block_checkpoints(service):
    for index in range(3):
        service.record_inspection(service.inspect_image(f"{index}.png", b""))
    rows = coevoad.history(service.project.directory)
    next(rows)
    service.record_inspection(service.inspect_image("later.png", b""))
    service.project.query("PRAGMA busy_timeout = 0")
    assert tuple(service.project.query("PRAGMA wal_checkpoint(TRUNCATE)")[0]) == (0, 0, 0)
    assert list_ids(rows) == ["1", "2"]


READ_WITHOUT_PRIVILEGES = """
import os, sys, coevoad
history = coevoad.history
if os.geteuid() == 0:
    os.setuid(65534)
print(len(list(history(sys.argv[1]))))
"""


@pytest.mark.parametrize("has_writer", [False, True])
def test_read_only_user_can_list_history(service, has_writer):
    service.record_inspection(service.inspect_image("a.png", b""))
    with tempfile.TemporaryDirectory() as name, closing(sqlite3.connect(Path(name) / "project.sqlite")) as writer:
        service.project._connection.backup(writer)
        writer.execute("INSERT INTO log VALUES (NULL, '', '', '')").connection.commit()
        if not has_writer:
            writer.close()
        for path in (*Path(name).iterdir(), Path(name)):
            path.chmod(0o555)
        run = subprocess.run([sys.executable, "-c", READ_WITHOUT_PRIVILEGES, name], capture_output=True, text=True)
        Path(name).chmod(0o755)
    assert (run.stdout, run.stderr) == ("1\n", "")


def test_zero_shot_drift_never_compares_parts_with_themselves(detector, tmp_path):
    service = InspectionService(tmp_path, detector)
    with TestClient(create_app(detector, service=service), "http://localhost") as http:
        for seed in range(29):
            if seed == 19:
                assert http.get("/health").json()["drift"] is None
            record_image(service, "part.png", (create_surface(seed) * (1 if seed < 10 else 0.7)).astype("uint8"))
        drift = http.get("/health").json()["drift"]
    assert (drift["changes"]["brightness"], "brightness" in drift["drifting"]) == (pytest.approx(-0.3, abs=0.02), True)


def test_metrics_count_errors_from_detect(http):
    assert http.post("/detect", files={"file": b"broken"}).status_code == 422
    assert 'coevoad_verdicts_total{verdict="error"} 1.0' in http.get("/metrics").text


def test_health_and_metrics_report_drift_and_backlog(http, service):
    for seed in range(10):
        record_image(service, "same.png", create_surface(seed))
    assert http.get("/health").json()["drift"]["drifting"] == []
    for seed in range(11):
        record_image(service, "dim.png", (create_surface(seed) * 0.7).astype("uint8"))
    health, metrics = http.get("/health").json(), http.get("/metrics").text
    assert "brightness" in health["drift"]["drifting"]
    assert health["drift"]["changes"]["brightness"] == pytest.approx(-0.3, abs=0.02)
    assert 'coevoad_drift{measure="brightness"} -0.' in metrics
    assert 'coevoad_backlog{of="files"} 0.0' in metrics


def test_page_and_api_adapt_16_bit_images_to_the_same_model(detector, tmp_path):
    images = [16 * create_surface(seed)[..., 1].astype("uint16") for seed in range(4)]
    with TestClient(create_app(detector), "http://localhost") as http:
        for seed, pixels in enumerate(images):
            upload_example(http, f"parts/{'good' if seed < 3 else 'new'}/{seed}.png", pixels)
        http.post("/page/teach/edits", json={"name": "plate", "abnormal": "a dented {name}"})
        state, archive = wait_for_draft(http), http.post("/page/teach/model").content
    adapted = detector.with_rules(None, "a dented {name}", "plate").adapt(images[:3], "plate")
    assert state["examples"][3]["score"] == pytest.approx(adapted.detect(images[3]).score, abs=1e-4)
    (tmp_path / "model.zip").write_bytes(archive)
    assert coevoad.load(tmp_path / "model.zip").detect(images[3]).score == adapted.detect(images[3]).score


def test_page_accepts_dark_field_examples(detector):
    with TestClient(create_app(detector), "http://localhost") as http:
        for seed in range(3):
            upload_example(http, f"good/{seed}.png", create_surface(seed) // 30)
        assert [image for image in wait_for_draft(http)["examples"] if "error" in image] == []


def test_version_is_activated_only_by_promotion_and_can_be_rolled_back(http, service):
    def get_detect_version():
        return http.post("/detect", files={"file": encode_image(create_surface())}).json()["version"]

    base_model = service.get_active_detector()[1].model
    upload_example(http, "good/1.png", create_surface(1))
    http.post("/page/teach/edits", json={"review": 0, "fail": 0})
    assert (wait_for_draft(http)["setting"], get_detect_version()) == ("17 good images", 1)
    assert (
        "compare"
        in http.post(
            "/page/versions/promote", json={"model_hash": base_model.model_hash, "expected_activation": 1}
        ).json()["error"]
    )
    comparison = http.post("/page/versions/compare", json={"version": None}).json()
    assert [(change["name"], change["candidate"]) for change in comparison["changes"] if change["label"]] == [
        ("1.png", "fail")
    ]
    http.post(
        "/page/versions/promote", json={"model_hash": comparison["candidate"]["model_hash"], "expected_activation": 1}
    )
    restarted_service = InspectionService.open(service.project.directory, ModelOptions(base_model))
    assert get_detect_version() == restarted_service.versions.active_version == 2
    http.post("/page/versions/roll-back", json={"expected_activation": 2})
    assert get_detect_version() == 1
    log = http.get("/page/project").json()["log"]
    assert [entry["action"] for entry in log] == ["roll back", "promote", "edit", "label", "promote"]
    assert "false rejects 1 of 1" in log[1]["detail"]


def prepare_promotion(http, review):
    """Edit the review threshold and compare. Return a function that requests the promotion."""
    http.post("/page/teach/edits", json={"review": review, "fail": 1})
    comparison = http.post("/page/versions/compare", json={"version": None}).json()
    request = {"model_hash": comparison["candidate"]["model_hash"], "expected_activation": comparison["activation"]}
    return lambda: http.post("/page/versions/promote", json=request)


def test_stale_rollback_and_promotion_get_a_conflict(http, service):
    prepare_promotion(http, 0.1)()
    dialog = http.get("/page/project").json()
    stale_promotion = prepare_promotion(http, 0.2)
    prepare_promotion(http, 0.3)()
    rollback = http.post("/page/versions/roll-back", json={"expected_activation": dialog["activation"]})
    assert (rollback.status_code, stale_promotion().status_code, service.versions.active_version) == (409, 409, 3)
    for activation, version in ((3, 2), (4, 1)):
        http.post("/page/versions/roll-back", json={"expected_activation": activation})
        assert service.versions.active_version == version


def test_compare_counts_passed_parts_that_the_draft_rejects(http, service):
    passed = [
        row
        for seed in range(6)
        if (row := record_image(service, f"{seed}.png", create_surface(seed)))["verdict"] == "pass"
    ]
    http.post("/page/teach/edits", json={"review": 0, "fail": 1})
    comparison = http.post("/page/versions/compare", json={"version": None}).json()
    assert (
        comparison["passed_sample"]
        == {"count": len(passed), "rejected_count": len(passed)}
        != {"count": 0, "rejected_count": 0}
    )
    assert sorted(change["name"] for change in comparison["changes"]) == list_ids(passed)


@pytest.mark.parametrize("corrupt_version", [1, 2])
def test_explicit_model_runs_when_a_stored_version_is_corrupt(http, service, corrupt_version, caplog):
    model, directory = service.get_active_detector()[1].model, service.project.directory
    if corrupt_version == 2:
        prepare_promotion(http, 0.1)()
    (directory / f"models/{corrupt_version}/weights.safetensors").write_bytes(b"truncated")
    with pytest.raises(coevoad.CoevoadError, match=f"version {corrupt_version} is damaged.*Give --model"):
        InspectionService.open(directory, ModelOptions())
    reopened = InspectionService.open(directory, ModelOptions(model))
    assert record_image(reopened, "a.png", create_surface())["model"] == model.model_hash
    assert f"version {corrupt_version} is damaged" in caplog.text
    assert "damage" in [entry["action"] for entry in reopened.project.read_log(2)]


def test_rollback_to_a_corrupt_version_is_rejected(http, service):
    prepare_promotion(http, 0.1)()
    (service.project.directory / "models/1/weights.safetensors").write_bytes(b"truncated")
    response = http.post("/page/versions/roll-back", json={"expected_activation": 2})
    assert ("version 1 is damaged" in response.json()["error"], service.versions.active_version) == (True, 2)


@pytest.mark.parametrize("size", [(96, 96), (2450, 2047)])
def test_page_and_compare_give_the_verdicts_of_detect(detector, tmp_path, size):
    paths = [tmp_path / name for name in ("good/0.bmp", "good/1.bmp", "bad/2.bmp", "3.bmp")]
    for seed, path in enumerate(paths):
        save_image(path, create_surface(seed, *size, defect_box={2: (70, 20, 73, 90), 3: DEFECT_BOX}.get(seed)))
    with TestClient(create_app(detector), "http://localhost") as http:
        for path in paths:
            http.post(
                "/page/teach/examples",
                files={"file": path.read_bytes()},
                data={"path": path.relative_to(tmp_path).as_posix()},
            )
        scores = sorted(image["score"] for image in wait_for_draft(http)["examples"])
        http.post("/page/teach/edits", json={"review": sum(scores[:2]) / 2, "fail": sum(scores[2:]) / 2})
        state, comparison = wait_for_draft(http), http.post("/page/versions/compare", json={"version": None}).json()
        (tmp_path / "model.zip").write_bytes(http.post("/page/teach/model").content)
    results = list(coevoad.load(tmp_path / "model.zip").detect_many(paths))
    assert [image["score"] for image in state["examples"]] == pytest.approx(
        [result.score for result in results], abs=1e-3
    )
    assert {result.verdict for result in results} == {"pass", "review", "fail"}
    verdicts = [
        (path.name, detector.detect(path).verdict, result.verdict)
        for path, result in zip(paths[:3], results, strict=False)
    ]
    changes = [(change["name"], change["active"], change["candidate"]) for change in comparison["changes"]]
    assert changes == [(name, active, draft) for name, active, draft in verdicts if active != draft]


def test_another_model_or_name_at_startup_is_activated(service, tiny):
    directory = service.project.directory
    assert InspectionService.open(directory, ModelOptions(name="plate")).versions.active_version == 1
    assert (
        InspectionService.open(directory, ModelOptions(tiny)).get_active_detector()[1].model.config.setting
        == "zero-shot"
    )
    assert (
        InspectionService.open(directory, ModelOptions(name="lid")).get_active_detector()[1].model.resolve_part_name()
        == "lid"
    )
    assert [row["version"] for row in service.versions.list_versions()] == [3, 2, 1]


def test_invalid_edit_is_not_stored(http):
    before = wait_for_draft(http)["fields"]
    full_mask = base64.b64encode(encode_image(create_mask((0, 0, 96, 96)))).decode()
    for changes in (
        {"abnormal": "dented " * 99},
        {"name": " "},
        {"review": 0.9, "fail": 0.1},
        {"mask": full_mask},
        {"x": 1},
    ):
        assert http.post("/page/teach/edits", json=changes).status_code == 422, changes
    assert (wait_for_draft(http)["fields"], len(http.get("/page/project").json()["log"])) == (before, 1)


def test_ignore_mask_applies_to_a_slightly_different_aspect_ratio(detector):
    masked = detector.with_ignore_mask(create_mask((0, 0, 100, 100), 500, 1240))
    assert masked.detect(create_surface(0, 500, 1282)).ignored > 0


def test_script_media_type_is_independent_of_the_system_mime_map(http, monkeypatch):
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    assert http.get("/static/page.js").headers["content-type"].startswith("text/javascript")


def test_newer_or_corrupt_project_raises_a_specific_error(service, tmp_path):
    service.project.query(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(coevoad.CoevoadError, match="upgrade coevoad"):
        coevoad.history(service.project.directory)
    (tmp_path / "project.sqlite").write_text("no database" * 99)
    with pytest.raises(ProjectError, match="not a database"):
        coevoad.history(tmp_path)


def test_strict_detect_exit_status_reports_failed_and_unreadable_parts(cli, service, tmp_path):
    model, image = (
        service.project.directory / "models/1",
        save_image(tmp_path / "parts/a.png", create_surface(0, defect_box=DEFECT_BOX)),
    )
    assert [cli("detect", image, "--model", model, *options).status for options in ([], ["--strict"])] == [0, 3]
    (tmp_path / "parts/b.png").write_bytes(b"broken")
    run = cli("detect", image.parent, "--model", model, "--strict", "--json", "--out", tmp_path / "out")
    assert {json.loads(row)["model"] for row in run.out.splitlines()} == {
        service.get_active_detector()[1].model.model_hash
    }
    page = (tmp_path / "out/report.html").read_text()
    order = [page.index(text) for text in ("Not inspected", "b.png", ">Inspected<", "Color scale", 'alt="Photo"')]
    assert (run.status, order) == (1, sorted(order))
