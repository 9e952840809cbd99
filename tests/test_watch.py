"""The `watch` function and command, alone and together with the server and MQTT brokers."""

import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from brokers import Mosquitto
from fastapi.testclient import TestClient
from miniatures import create_surface, save_image
from stations import find_free_port, list_ids, run_watch, wait_until

import coevoad
from coevoad.server.app import create_app
from coevoad.station.project import Project
from coevoad.station.service import InspectionService

DEFECT_BOX = (9, 9, 40, 40)


@pytest.fixture
def broker(tmp_path):
    broker = Mosquitto(tmp_path)
    yield broker
    broker.close()


def build_command(project, model, *arguments):
    return [sys.executable, "-m", "coevoad", *arguments, "--project", project, "--model", model, "--precision", "fp32"]


@pytest.mark.parametrize("poll", [False, True])
def test_each_file_is_inspected_once_and_never_modified(camera, project, tiny, detector, poll):
    existing_path = save_image(camera / "early.png", create_surface(0, defect_box=DEFECT_BOX))
    with run_watch(camera, project, tiny, precision="auto", poll=poll) as rows:
        wait_until(lambda: rows)
        save_image(camera / ".hidden/a.png", create_surface(1))
        (camera / "notes.txt").write_text("no image")
        save_image(camera / "day 1/späť.PNG", create_surface(2))
        wait_until(lambda: len(rows) == 2)
    save_image(camera / "while down.png", create_surface(3))
    os.utime(existing_path)
    with run_watch(camera, project) as restart_rows:
        wait_until(lambda: restart_rows)
    assert list_ids(coevoad.history(project)) == ["early", "späť", "while down"]
    assert rows[0] | detector.detect(existing_path).to_dict() == rows[0] == next(coevoad.history(project))
    assert rows[0]["sha256"] == hashlib.sha256(existing_path.read_bytes()).hexdigest()
    assert len([path for path in camera.rglob("*") if path.is_file()]) == 5


def test_reused_name_is_a_new_part_even_with_equal_size_and_mtime(camera, project, tiny):
    with run_watch(camera, project, tiny) as rows:
        for count, seed in enumerate((0, 1, 0), 1):
            os.utime(save_image(camera / "last.bmp", create_surface(seed)), (0, 0))
            wait_until(lambda count=count: len(rows) == count)
    assert rows[0]["sha256"] == rows[2]["sha256"] != rows[1]["sha256"]


def test_invalid_directories_and_second_watch_are_rejected(camera, project, tiny, tmp_path):
    for camera_directory, project_directory, options, expected_message in [
        (tmp_path / "nowhere", project, {}, "is not a folder"),
        (camera, camera / "project", {}, "own pictures"),
        (camera, tmp_path, {}, "is not a project"),
        (camera, project, {"mqtt": "http://user:secret@127.0.0.1"}, r"^write the broker as(?!.*secret)"),
    ]:
        with pytest.raises(coevoad.CoevoadError, match=expected_message):
            next(coevoad.watch(camera_directory, project_directory, tiny, **options))
    save_image(camera / "a.png", create_surface())
    with run_watch(camera, project, tiny) as rows:
        wait_until(lambda: rows)
        with pytest.raises(coevoad.CoevoadError, match="another watch"):
            next(coevoad.watch(camera, project))


def test_full_disk_stops_the_watch_and_every_yielded_result_is_recorded(camera, project, tiny, monkeypatch):
    for seed in range(60):
        save_image(camera / f"{seed}.png", create_surface(seed))
    rows, watch = [], coevoad.watch(camera, project, tiny, precision="fp32")
    rows.append(next(watch))
    query = Project.query

    def query_with_full_disk(self, *statement):
        query(self, "PRAGMA max_page_count = 1")  # SQLite then raises SQLITE_FULL.
        return query(self, *statement)

    with monkeypatch.context() as patch, pytest.raises(coevoad.CoevoadError, match="disk is full"):
        patch.setattr(Project, "query", query_with_full_disk)
        rows.extend(watch)
    assert rows == list(coevoad.history(project))
    with run_watch(camera, project) as restart_rows:
        wait_until(lambda: len(rows) + len(restart_rows) == 60)
    assert sorted(map(int, list_ids(coevoad.history(project)))) == list(range(60))


def test_undelivered_results_are_published_after_a_restart(camera, project, tiny, broker):
    with run_watch(camera, project, tiny, mqtt=broker.url) as rows:
        save_image(camera / "first.png", create_surface(0))
        assert wait_until(lambda: broker.results) == wait_until(lambda: rows)
    wait_until(lambda: broker.statuses == ["online", "offline"])
    broker.stop()
    with run_watch(camera, project, mqtt=broker.url) as rows:
        save_image(camera / "second.png", create_surface(1))
        wait_until(lambda: rows)
    with run_watch(camera, project, mqtt=broker.url):
        broker.start()
        wait_until(lambda: list_ids(broker.results) == ["first", "second"])


def test_watch_and_server_each_publish_every_result_and_decision(camera, project, tiny, broker, tmp_path):
    (tmp_path / "second").mkdir()
    second_broker, port = Mosquitto(tmp_path / "second"), find_free_port()
    serve_command = build_command(project, tiny, "serve", "--port", str(port))
    with closing(second_broker), subprocess.Popen([*serve_command, "--mqtt", second_broker.url]) as server:
        try:
            wait_until(lambda: second_broker.statuses)
            with (
                run_watch(camera, project, mqtt=broker.url),
                httpx.Client(transport=httpx.HTTPTransport(retries=7)) as http,
            ):
                wait_until(lambda: broker.statuses)
                for seed in range(20):
                    save_image(camera / f"{seed}.png", create_surface(seed))
                wait_until(lambda: len(broker.results) == 20)
                http.post(f"http://127.0.0.1:{port}/page/review/3", json={"label": "good", "expected_event": None})
                wait_until(lambda: broker.decisions and second_broker.decisions)
        finally:
            server.kill()
    for destination in (broker, second_broker):
        assert [row["number"] for row in destination.results] == list(range(1, 21))
        assert [(row["number"], row["decision"]) for row in destination.decisions] == [(3, "good")]


def test_health_shows_lost_frames_and_a_killed_watch(camera, project, tiny, detector):
    service = InspectionService(project, detector)
    for name in ("a.png", "b.png"):
        save_image(camera / name, create_surface())
    with (
        TestClient(create_app(detector, service=service), "http://localhost") as http,
        subprocess.Popen(build_command(project, tiny, "watch", camera), stdout=subprocess.PIPE) as watch,
    ):
        try:
            lines = [watch.stdout.readline() for _ in range(2)]
            health, metrics = http.get("/health").json(), http.get("/metrics").text
        finally:
            watch.kill()
        watch.wait()
        assert b"frozen" in lines[1]
        assert (health["status"], health["watching"], health["lost_frames"]["repeated"]) == ("degraded", True, 1)
        assert 'coevoad_lost_frames_total{cause="repeated"} 1.0' in metrics
        assert not http.get("/health").json()["watching"]


def test_server_exits_with_an_error_when_the_watched_directory_is_deleted(camera, project, tiny):
    port = find_free_port()
    serve_command = build_command(project, tiny, "serve", "--watch", camera)
    save_image(camera / "a.png", create_surface())
    with subprocess.Popen([*serve_command, "--port", str(port)], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Watching" in line for line in server.stderr)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=6)) as http:
                wait_until(lambda: list_ids(http.get("/page/line").json()["parts"]) == ["a"])
                assert http.get("/health").json()["watching"]
            shutil.rmtree(camera)
            assert (server.wait(60), "can't be watched" in server.stderr.read()) == (2, True)
        finally:
            server.kill()


def test_watch_command_exits_with_status_0_on_sigterm(camera, project, tiny):
    save_image(camera / "a.png", create_surface())
    with subprocess.Popen(
        build_command(project, tiny, "watch", camera, "--name", "lid", "--json"), stdout=subprocess.PIPE
    ) as watch:
        line = watch.stdout.readline()
        watch.terminate()
        assert (watch.wait(30), b" lid" in line) == (0, True)
