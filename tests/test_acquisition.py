"""Each frame that a camera writes to a directory gets exactly one record."""

import hashlib
import os
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest
from miniatures import create_surface
from stations import encode_image, list_ids, wait_until

import coevoad
from coevoad.station.project import Project
from coevoad.station.sources import changes, directory


def create_frame(seed, file_format="bmp", **options):
    return encode_image(create_surface(seed), file_format, **options)


def compute_hashes(*contents):
    return [hashlib.sha256(content).hexdigest() for content in contents]


class PausedWatch:
    """A watch that acquires all the time, and inspects only in `collect_rows`."""

    def __init__(self, camera, project, rows):
        self._camera, self._project, self._rows = camera, Project(project), rows

    def write_file(self, name, content, mode="wb"):
        with (self._camera / name).open(mode) as file:
            file.write(content)
        self.wait_for_file(name)

    def wait_for_file(self, name):
        path = self._camera / name
        expected = [path.stat().st_size, f"{path.stat().st_mtime_ns} {path.stat().st_ctime_ns}"]
        statement = "SELECT 1 FROM files WHERE path = ? AND size = ? AND times = ? AND sha256 = ?"
        sha256 = compute_hashes(path.read_bytes())[0]
        wait_until(lambda: self._project.query(statement, os.fsencode(path), *expected, sha256))

    def delete_file(self, name):
        (self._camera / name).unlink()
        statement = "SELECT 1 FROM files WHERE path = ? AND is_deleted"
        wait_until(lambda: self._project.query(statement, os.fsencode(self._camera / name)))

    def collect_rows(self):
        return [next(self._rows) for _ in self._project.query("SELECT 1 FROM spool")]


@pytest.fixture
def start_watch(camera, project, tiny):
    @contextmanager
    def run_paused_watch(**options):
        (camera / "first.bmp").write_bytes(create_frame(time.time_ns()))
        stop = threading.Event()
        timeout_timer = threading.Timer(90, stop.set)
        timeout_timer.start()
        try:
            with closing(coevoad.watch(camera, project, tiny, precision="fp32", stop=stop, **options)) as rows:
                assert next(rows)["id"] == "first"
                yield PausedWatch(camera, project, rows)
        finally:
            timeout_timer.cancel()

    return run_paused_watch


@pytest.fixture(params=[False, True], ids=["events", "poll"])
def watch(request, start_watch):
    with start_watch(poll=request.param) as paused_watch:
        yield paused_watch


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr("coevoad.station.sources.file_tracker.INCOMPLETE_FILE_TIMEOUT_SECONDS", 0.2)


def test_reused_name_gives_a_record_for_each_frame_while_inference_is_busy(watch):
    frames = [create_frame(seed, "jpeg") for seed in range(6)]
    for frame in frames:
        watch.write_file("current.jpg", frame)
    rows = watch.collect_rows()
    assert [row["sha256"] for row in rows if "verdict" in row] == compute_hashes(*frames)


def test_frames_that_a_ring_deletes_are_inspected(watch):
    for seed in range(5):
        watch.write_file(f"{seed}.bmp", create_frame(seed))
        watch.delete_file(f"{seed}.bmp")
    assert [row["id"] for row in watch.collect_rows() if "verdict" in row] == list("01234")


def test_frames_past_the_spool_cap_are_reread_or_recorded_as_overload(start_watch, project):
    with start_watch(spool_gb=1.5 * len(create_frame(0)) / 1e9) as watch:
        for seed, name in enumerate(("spooled", "deleted", "reused", "reused", "kept")):
            watch.write_file(f"{name}.bmp", create_frame(seed))
        for name in ("spooled.bmp", "deleted.bmp"):
            watch.delete_file(name)
        assert len(list((project / "spool").iterdir())) == 1
        rows = watch.collect_rows()
    assert [row.get("cause") for row in rows] == [None, "overload", "overload", None, None]
    assert list((project / "spool").iterdir()) == []


def test_spooled_frames_survive_a_restart(start_watch, camera, project):
    with start_watch() as watch:
        watch.write_file("gone.bmp", create_frame(0))
        watch.delete_file("gone.bmp")
    with closing(coevoad.watch(camera, project, precision="fp32")) as rows:
        row = next(rows)
    assert (row["id"], "verdict" in row, [row["sha256"]]) == ("gone", True, compute_hashes(create_frame(0)))


def test_frame_that_crashes_each_inspection_gets_an_error(start_watch, camera, project, monkeypatch):
    with start_watch() as watch:
        watch.write_file("poison.bmp", create_frame(0))
    monkeypatch.setattr("coevoad.station.service.read_image", lambda *_: 1 / 0)
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            next(coevoad.watch(camera, project, precision="fp32"))
    with closing(coevoad.watch(camera, project, precision="fp32")) as rows:
        assert "stopped 3 times" in next(rows)["error"]


@pytest.mark.parametrize("file_format", ["bmp", "png", "jpeg"])
@pytest.mark.parametrize("write_mode", ["append", "preallocate", "in place"])
def test_paused_writer_gives_one_record_of_the_complete_file(start_watch, file_format, write_mode):
    name, content, expected = f"slow.{file_format}", create_frame(1, file_format, quality=100), []
    with start_watch() as watch:
        if write_mode == "in place":
            expected = [
                encode_image(create_surface(2, 96, 96 if file_format == "bmp" else 128), file_format, quality=100)
            ]
            watch.write_file(name, expected[0])
        else:
            watch.write_file(name, bytes(len(content) if write_mode == "preallocate" else 0))
        for written_fraction in (0.2, 0.85):
            watch.write_file(name, content[: int(written_fraction * len(content))], "r+b")
            watch.write_file(f"other-{written_fraction}.bmp", create_frame(int(100 * written_fraction)))
        rows = [next(watch._rows) for _ in range(len(expected) + 2)]  # An incomplete file delays no other.
        watch.write_file(name, content, "r+b")
        rows += watch.collect_rows()
    assert list_ids(rows) == ["slow"] * len(expected) + ["other-0.2", "other-0.85", "slow"]
    assert all("verdict" in row for row in rows)


def test_incomplete_file_gets_one_error_even_if_it_is_completed_later(watch, short_timeout):
    content = create_frame(0)
    watch.write_file("stalled.bmp", content[: len(content) // 2].ljust(len(content), b"\0"))
    assert [row["cause"] for row in watch.collect_rows()] == ["incomplete"]
    watch.write_file("stalled.bmp", content, "r+b")
    assert watch.collect_rows() == []
    watch.write_file("stalled.bmp", create_frame(1))
    assert ["verdict" in row for row in watch.collect_rows()] == [True]


def test_incomplete_file_that_is_deleted_or_overwritten_gets_an_error(watch):
    watch.write_file("a.png", create_frame(0, "png")[:5000])
    watch.delete_file("a.png")
    watch.write_file("b.png", create_frame(1, "png")[:5000])
    watch.write_file("b.png", create_frame(2, "png"))
    assert [row.get("cause") for row in watch.collect_rows()] == ["deleted", "overwritten", None]


def test_file_that_is_deleted_before_it_is_read_gets_an_error(start_watch, monkeypatch, camera, project):
    def delete_then_read(path, is_backlog=False, read_snapshot=directory.read_snapshot):
        (camera / "brief.bmp").unlink(missing_ok=True)
        return read_snapshot(path, is_backlog)

    with start_watch() as watch:
        monkeypatch.setattr(directory, "read_snapshot", delete_then_read)
        (camera / "brief.bmp").write_bytes(create_frame(0))
        assert [(row["id"], row["cause"]) for row in wait_until(watch.collect_rows)] == [("brief", "deleted")]


def test_frozen_camera_gets_errors_even_if_its_metadata_changes(watch, camera):
    for name in ("left", "right"):
        (camera / name).mkdir()
    for index, (name, seed) in enumerate([("a", 0), ("b", 0), ("left/a", 1), ("right/a", 2), ("left/b", 1), ("c", 0)]):
        watch.write_file(f"{name}.jpg", create_frame(seed, "jpeg", comment=str(index)))
    assert [row.get("cause") for row in watch.collect_rows()] == [None, "repeated", None, None, "repeated", "repeated"]


def test_frozen_camera_that_reuses_a_name_gets_errors_but_a_touch_does_not(watch, camera):
    watch.write_file("once.bmp", create_frame(9))
    time.sleep(0.15)
    (camera / "once.bmp").touch()
    for seed in (0, 1, 1, 1):
        watch.write_file("current.bmp", create_frame(seed))
        time.sleep(0.15)
    assert [row.get("cause") for row in watch.collect_rows()] == [None, None, None, "repeated", "repeated"]


def test_frame_under_a_temporary_name_is_recorded_once_under_its_final_name(watch, camera):
    for seed, written_size in enumerate((None, 5000, None)):
        watch.write_file("temporary.bmp", create_frame(seed)[:written_size])
        with (camera / "temporary.bmp").open("ab") as file:
            file.write(create_frame(seed)[file.tell() :])
        (camera / "temporary.bmp").rename(camera / f"SN-{seed}.bmp")
        watch.wait_for_file(f"SN-{seed}.bmp")
    assert [(row["id"], "verdict" in row) for row in watch.collect_rows()] == [(f"SN-{i}", True) for i in range(3)]
    (camera / "archive").mkdir()
    (camera / "SN-2.bmp").rename(camera / "archive/SN-2.bmp")
    watch.wait_for_file("archive/SN-2.bmp")
    assert watch.collect_rows() == []


def test_trailer_after_a_complete_image_is_not_a_new_frame(watch):
    watch.write_file("a.jpg", create_frame(0, "jpeg"))
    assert len(watch.collect_rows()) == 1
    watch.write_file("a.jpg", b"camera trailer", "ab")
    assert watch.collect_rows() == []


def test_each_raw_file_under_a_reused_name_gets_an_error(start_watch):
    with start_watch() as watch:
        for seed in range(3):
            watch.write_file("current.dng", create_frame(seed, "tiff"))
        assert [".dng files can't be read" in row["error"] for row in watch.collect_rows()] == [True] * 3


def test_dangling_link_gets_an_error(watch, camera, short_timeout):
    (camera / "link.png").symlink_to("nowhere.png")
    assert [row["cause"] for row in wait_until(watch.collect_rows)] == ["unreadable"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode file names")
def test_latin_1_file_name_gets_a_record_and_the_watch_continues(watch):
    for seed, name in enumerate((os.fsdecode(b"Geh\xe4use.bmp"), "next.bmp")):
        watch.write_file(name, create_frame(seed))
    assert [(row["id"], "verdict" in row) for row in watch.collect_rows()] == [("Geh\\udce4use", True), ("next", True)]


def test_polling_neither_lists_nor_stats_a_large_unchanged_directory_for_a_new_file(camera, monkeypatch):
    (camera / "archive").mkdir()
    for index in range(500):
        (camera / f"archive/{index}.png").touch()
    batches = changes.watch_changes(camera, True, threading.Event())
    assert next(batches) is None
    calls = []
    monkeypatch.setattr(changes, "_SWEEP_SECONDS", 0)
    for name in ("scan_directory", "read_signature"):
        function = getattr(changes, name)
        monkeypatch.setattr(changes, name, lambda path, function=function: calls.append(path) or function(path))
    next(batches)
    calls.clear()
    (camera / "new.png").touch()
    assert next(batches) == {str(camera / "new.png"): True}
    assert len(calls) < 50
