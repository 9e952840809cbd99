"""Creates project-1/ and project-1.json. It runs under commit 374f5af, with that commit's src/ on PYTHONPATH."""

import json
import shutil
import sqlite3
import tempfile
import threading
from contextlib import closing
from pathlib import Path

from coevoad.station.line import Given, Line

import coevoad
from coevoad.station import review
from coevoad.station.draft import Draft
from coevoad.station.promotion import Promotion

HERE = Path(__file__).parent
IMAGES, OUTPUT_DIRECTORY = HERE / "images", HERE / "project-1"


def promote_draft(line, draft):
    promotion = Promotion(line, draft)
    promotion.promote(promotion.compare(None)["candidate"]["model"])


def inspect_image(line, file_name, part_id):
    return line.record(line.inspect(file_name, (IMAGES / file_name).read_bytes()), part_id)["number"]


def create_project(directory):
    camera, project = directory / "camera", directory / "project"
    detector = coevoad.load("fast", precision="fp32").adapt([IMAGES / "good-0.jpg", IMAGES / "good-1.jpg"], "bracket")
    camera.mkdir()
    shutil.copy(IMAGES / "good-2.jpg", camera / "SN-1.jpg")
    stop = threading.Event()
    model = detector.with_thresholds(0, 0.9).model
    for _ in coevoad.watch(camera, project, model, precision="fp32", keep_gb=2, stop=stop):
        stop.set()
    line = Line.open(project, Given(precision="fp32"))
    review.decide(line.project, 1, "good")
    review.decide(line.project, inspect_image(line, "damaged.jpg", "SN-2"), "bad", "crack")
    line.project.set("published", 2)
    inspect_image(line, "good-3.jpg", "SN-3")
    inspect_image(line, "speck.jpg", "SN-4")
    line.record(line.inspect("broken.png", b""))
    line.images.label(line.images.add((IMAGES / "good-0.jpg").read_bytes(), "good-0.jpg", True), "good", insisted=True)
    draft = Draft(line)
    draft.edit({"abnormal": "a cracked {name}", "review": 0.6, "fail": 0.9})
    promote_draft(line, draft)
    inspect_image(line, "good-1.jpg", "SN-6")
    draft.edit({"review": 0.5, "fail": 0.8})
    promote_draft(line, draft)
    line.versions.roll_back()
    draft.close()
    return line


with tempfile.TemporaryDirectory() as temporary_directory:
    line = create_project(Path(temporary_directory))
    for name in ("images", "models"):
        shutil.copytree(line.project.folder / name, OUTPUT_DIRECTORY / name)
    with closing(sqlite3.connect(line.project.folder / "project.sqlite")) as database:
        database.execute("VACUUM INTO ?", [str(OUTPUT_DIRECTORY / "project.sqlite")])
    with closing(sqlite3.connect(OUTPUT_DIRECTORY / "project.sqlite")) as database:
        database.execute("PRAGMA journal_mode = WAL")
    detectors = {number: line.live()[1].with_model(line.versions.model(number)) for number in (1, 2, 3)}
    golden = {
        "history": list(coevoad.history(line.project.folder)),
        "log": line.project.latest_changes(100),
        "scores": {number: detector.detect(IMAGES / "good-3.jpg").score for number, detector in detectors.items()},
    }
    (HERE / "project-1.json").write_text(json.dumps(golden) + "\n")
