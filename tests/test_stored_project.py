"""A project that the released commit stored in format 1. See stored/make_project_1.py."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import coevoad
from coevoad.station import review
from coevoad.station.decisions import Decisions
from coevoad.station.draft import Draft
from coevoad.station.events import read_events
from coevoad.station.example_store import Annotation, ExampleStore
from coevoad.station.locks import WATCH_LOCK, hold_lock
from coevoad.station.project import Project, ProjectError
from coevoad.station.service import InspectionService, ModelOptions

STORED_DIRECTORY = Path(__file__).parent / "stored"
GOLDEN = json.loads((STORED_DIRECTORY / "project-1.json").read_text())


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "project-1", tmp_path / "project")


def dump_database(directory):
    with closing(sqlite3.connect(directory / "project.sqlite")) as database:
        return list(database.iterdump())


def test_history_reads_format_1_without_migrating(directory):
    before = dump_database(directory)
    assert list(coevoad.history(directory)) == GOLDEN["history"]
    assert dump_database(directory) == before


def test_migrated_project_keeps_history_settings_examples_and_scores(directory):
    service = InspectionService.open(directory, ModelOptions(precision="fp32"))
    project, (active_version, detector) = service.project, service.get_active_detector()
    assert (list(coevoad.history(directory)), project.read_log(100)) == (GOLDEN["history"], GOLDEN["log"])
    assert (active_version, service.versions.base_version, service.pictures.keep_gb) == (2, 1, 2)
    assert (Draft(service).edits.abnormal, Draft(service).edits.review) == ("a cracked {name}", 0.5)
    examples = [(example.name, str(example.annotation)) for example in service.examples.list_examples()]
    assert examples == [("SN-1.jpg", "good"), ("damaged.jpg", "bad, crack"), ("good-0.jpg", "good, insisted on")]
    assert sorted(path.name for path in service.images.directory.iterdir()) == sorted(
        path.name for path in (STORED_DIRECTORY / "project-1/images").iterdir()
    )
    assert [part["id"] for part in review.list_undecided_parts(project, ["review", "fail"], 0, 9)[1]] == ["SN-3"]
    assert service.pictures.get_anomaly_map(2).startswith(b"\x89PNG")
    for version, score in GOLDEN["scores"].items():
        result = detector.with_model(service.versions.load_model(int(version))).detect(
            STORED_DIRECTORY / "images/good-3.jpg"
        )
        assert result.score == pytest.approx(score, abs=0.001)
    service.versions.roll_back(service.versions.get_activation().number)
    Decisions(project).decide_part(2, Annotation("good"), review.find_part(project, 2)["event"])
    assert service.record_inspection(service.inspect_image("broken.png", b""))["version"] == 1


def test_migration_creates_no_acceptable_mark(directory):
    # In format 1, relabeling an example did not correct its decision, so a good decision may have a defect's class.
    with closing(sqlite3.connect(directory / "project.sqlite")) as database, database:
        database.execute("UPDATE images SET label = 'bad', kind = 'dent' WHERE name = 'SN-1.jpg'")
    project = Project(directory)
    (part,) = review.list_latest_parts(project, "SN-1", 9)
    assert (part["decision"], part["kind"]) == ("good", None)
    assert ExampleStore(project).list_class_names() == {"acceptable": [], "bad": ["crack", "dent"]}


def test_same_model_after_an_upgrade_undoes_no_promotion(directory):
    service = InspectionService.open(directory, ModelOptions(STORED_DIRECTORY / "project-1/models/1", precision="fp32"))
    assert (service.versions.active_version, len(service.versions.list_versions())) == (2, 3)


def test_unpublished_results_stay_pending_and_old_decisions_are_not_published(directory):
    project = Project(directory)
    ((cursor,),) = project.query("SELECT cursor FROM sinks")
    pending = [(event.topic, event.payload["number"]) for event in read_events(project, cursor, 99)]
    assert pending == [("results", number) for number in (3, 4, 5, 6)]


def test_recorded_file_is_not_inspected_again(directory, camera):
    shutil.copy(STORED_DIRECTORY / "images/good-2.jpg", camera / "SN-1.jpg")
    shutil.copy(STORED_DIRECTORY / "images/good-3.jpg", camera / "SN-7.jpg")
    with closing(sqlite3.connect(directory / "project.sqlite")) as database, database:
        database.execute("UPDATE files SET path = ?", [bytes(camera / "SN-1.jpg")])
    with closing(coevoad.watch(camera, directory, precision="fp32")) as rows:
        assert next(rows)["id"] == "SN-7"


def test_failed_migration_changes_nothing(directory):
    with closing(sqlite3.connect(directory / "project.sqlite")) as database:
        database.execute("CREATE TABLE spool (blocks_the_migration)")
    before = dump_database(directory)
    with pytest.raises(ProjectError, match="spool already exists"):
        Project(directory)
    assert dump_database(directory) == before


def test_migration_waits_for_an_earlier_release_to_stop(directory):
    with hold_lock(directory / WATCH_LOCK, ""), pytest.raises(coevoad.CoevoadError, match="stop it before the upgrade"):
        Project(directory)
