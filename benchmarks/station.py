"""Measures the overhead of `watch`, polling latency, queries on a million records, and rule edits on the page.

python benchmarks/station.py [MODEL]
"""

import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from fastapi.testclient import TestClient
from harness import build_command, measure_interleaved, measure_process, measure_seconds, write_synthetic_images

import coevoad
from coevoad.server.app import create_app
from coevoad.station.service import InspectionService
from coevoad.station.sources.snapshots import read_signature

IMAGE_COUNT, RECORD_COUNT, ARCHIVED_FILE_COUNT = 40, 1_000_000, 100_000
# With these thresholds no part passes, so each one's picture is stored: the costliest case.
detector = coevoad.load((sys.argv[1:] or ["default"])[0]).with_thresholds(0, 1)


def measure_watch_overhead(directory):
    paths = write_synthetic_images(directory / "camera", IMAGE_COUNT + 1, (1024, 1024))
    rows, remaining_paths = coevoad.watch(directory / "camera", directory / "project", detector.model), iter(paths)
    seconds = measure_interleaved(
        {"API": lambda: detector.detect(next(remaining_paths)), "watch": partial(next, rows)}, IMAGE_COUNT
    )
    rows.close()
    print(f"an image: API {seconds['API']:.3f} s, watch {seconds['watch'] / seconds['API']:.3f} times that")


def measure_polling(directory):
    camera = directory / "polled"
    (camera / "archive").mkdir(parents=True)
    project = InspectionService(directory / "polled-project", detector).project
    with project.transaction():
        for index in range(ARCHIVED_FILE_COUNT):
            (path := camera / f"archive/{index}.png").touch()
            columns = os.fsencode(path), *read_signature(str(path)).to_columns()
            project.query("INSERT INTO files (path, size, times) VALUES (?, ?, ?)", *columns)
    paths, rows = (
        write_synthetic_images(directory / "new", 8, (1024, 1024)),
        coevoad.watch(camera, project.directory, poll=True),
    )

    def wait_for_record(destination):
        path = paths.pop()
        path.rename(destination / path.name)
        next(rows)

    wait_for_record(camera)
    time.sleep(10)  # Wait for the initial directory scan.
    api_seconds = measure_seconds(lambda: detector.detect(paths[0]))
    for name, destination in (("beside", camera), ("among", camera / "archive")):
        seconds = statistics.median(measure_seconds(partial(wait_for_record, destination)) for _ in range(3))
        print(
            f"--poll, a new file {name} {ARCHIVED_FILE_COUNT} recorded ones: {seconds:.2f} s, API {api_seconds:.2f} s"
        )
    rows.close()


def measure_queries(directory):
    service = InspectionService(directory / "project", detector)
    service.project.query(
        "WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < ?) "
        "INSERT INTO inspections SELECT NULL, strftime('%Y-%m-%dT%H:%M:%fZ', 1.7e9 + n, 'unixepoch'), 'SN-' || n, "
        "sha256, version, verdict, score, brightness, detail, sharpness, row, NULL "
        "FROM counted, inspections WHERE number = 1",
        RECORD_COUNT,
    )
    history_command = build_command("history", "--project", directory / "project", "--id", "SN-654321", "--json")
    print(f"{RECORD_COUNT} records: history --id, with start-up, {measure_process(history_command)[0]:.2f} s")
    with TestClient(create_app(detector, service=service), "http://localhost") as http:
        for path in ("/page/project", "/page/line", "/page/line?id=SN-654321", "/page/review", "/health"):
            seconds = measure_seconds(lambda path=path: http.get(path).raise_for_status())
            print(f"{RECORD_COUNT} records: {path} {seconds:.3f} s")


def measure_rule_edits(directory):
    def apply_edit_and_wait(edit):
        http.post("/page/teach/edits", json=edit).raise_for_status()
        while http.get("/page/teach").json()["progress"]:
            time.sleep(0.15)  # The page's polling interval.

    detector.warm_up()
    with TestClient(
        create_app(detector, service=InspectionService(directory / "teach", detector)), "http://localhost"
    ) as http:
        for index, path in enumerate(write_synthetic_images(directory / "examples", 100, (1024, 1024))):
            upload_path = f"good/{path.name}" if index < 50 else path.name
            http.post("/page/teach/examples", files={"file": path.read_bytes()}, data={"path": upload_path})
        print(
            f"100 examples, 50 of them good: the first draft {measure_seconds(partial(apply_edit_and_wait, {})):.1f} s"
        )
        nonce = time.time_ns() % 997  # It prevents hits in the text embedding cache.
        edits = [{"abnormal": f"a dent {nonce} in a {{name}}"}, {"normal": f"a fine {{name}} {nonce}"}]
        for edit in (*edits, {"defects": ["a crack"]}, {"accept": ["ink"]}, {"accept": [f"ink {nonce}"]}):
            print(f"  {json.dumps(edit)}: {measure_seconds(partial(apply_edit_and_wait, edit)):.2f} s", flush=True)


with tempfile.TemporaryDirectory() as temporary_directory:
    for benchmark in (measure_watch_overhead, measure_polling, measure_queries, measure_rule_edits):
        benchmark(Path(temporary_directory))
