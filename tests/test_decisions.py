"""Review decisions, examples and the line's pictures."""

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_surface
from stations import encode_image, record_image, upload_example, wait_for_draft

import coevoad
from coevoad.server.app import create_app
from coevoad.station import review
from coevoad.station.decisions import Decisions
from coevoad.station.events import read_events
from coevoad.station.example_store import Annotation
from coevoad.station.project import ConflictError
from coevoad.station.service import InspectionService

FILE_GB = len(encode_image(create_surface())) / 1e9
THRESHOLDS = {"pass": (1, 1), "review": (0, 1), "fail": (0, 0)}


@pytest.fixture
def service(detector, project):
    return InspectionService(project, detector.with_thresholds(0, 1))


@pytest.fixture
def http(service, detector):
    with TestClient(create_app(detector, service=service), "http://localhost") as client:
        yield client


def decide_part(http, number, label, expected_event=None, defect_class=None):
    return http.post(
        f"/page/review/{number}", json={"label": label, "defect_class": defect_class, "expected_event": expected_event}
    )


def record_verdicts(service, detector, verdicts):
    for verdict in verdicts:
        service.versions.import_model(detector.with_thresholds(*THRESHOLDS[verdict]).model)
        number = len(list(coevoad.history(service.project.directory))) + 1
        record_image(service, f"SN-{number}.png", create_surface(number))


def list_pictures(service):
    return [
        part["number"] for part in review.list_latest_parts(service.project, None, 100)[::-1] if part["has_picture"]
    ]


def list_annotations(service):
    return [str(example.annotation) for example in service.examples.list_examples()]


def list_decisions(service):
    return [row["decision"] for row in coevoad.history(service.project.directory)]


def test_storage_limit_evicts_undecided_reviews_last_and_logs_them(service, detector):
    service.pictures.set_storage_limit(3.5 * FILE_GB)
    record_verdicts(service, detector, ["review", "review", "fail", "fail", "fail"])
    assert list_pictures(service) == [1, 2, 5]
    Decisions(service.project).decide_part(1, Annotation("good"), None)
    record_verdicts(service, detector, ["review"] * 3)
    assert list_pictures(service) == [1, 6, 7, 8]
    entry = service.project.read_log(1)[0]
    assert entry["action"] == "undecided"
    assert "review" in entry["detail"]
    assert "SN-2 (inspection 2)" in entry["detail"]
    assert (len(list(service.images.directory.iterdir())), len(list_decisions(service))) == (4, 8)


def test_sample_of_passed_parts_is_bounded_by_count_and_by_bytes(service, detector, monkeypatch):
    monkeypatch.setattr("coevoad.station.picture_store.MAX_PASSED_PICTURES", 3)
    record_verdicts(service, detector, ["fail"] + ["pass"] * 5)
    assert list_pictures(service) == [1, 4, 5, 6]
    service.pictures.set_storage_limit(25 * FILE_GB)
    record_verdicts(service, detector, ["pass"])
    assert (list_pictures(service), len(list(service.images.directory.iterdir()))) == ([1, 6, 7], 3)


def test_deleting_pictures_deletes_only_the_confirmed_pictures(http, service, detector):
    record_verdicts(service, detector, ["review", "fail", "review", "fail"])
    decide_part(http, 1, "good")
    assert http.delete("/page/pictures?last_number=3&review_count=0").status_code == 409
    assert list_pictures(service) == [1, 2, 3, 4]
    http.delete("/page/pictures?last_number=3")
    assert list_pictures(service) == [3, 4]
    assert service.examples.list_examples()[0].path.exists()


@pytest.mark.parametrize("deletes_all", [False, True])
def test_deleting_examples_keeps_the_lines_pictures(http, service, deletes_all):
    sha256 = record_image(service, "SN-1.png", create_surface())["sha256"]
    upload_example(http, "good/a.png", create_surface())
    assert http.delete("/page/examples?expected_count=2").status_code == 409
    http.delete("/page/examples?expected_count=1" if deletes_all else f"/page/examples/{sha256}")
    assert (list_annotations(service), http.get("/page/review").json()["pending_count"]) == ([], 1)
    assert http.get(f"/page/images/{sha256}/full").status_code == 200
    http.delete("/page/pictures?last_number=1&review_count=1")
    assert list(service.images.directory.iterdir()) == []


def test_undo_restores_the_example_and_is_idempotent(http, service):
    upload_example(http, "bad/dent/a.png", create_surface(0))
    for seed in range(2):
        record_image(service, f"SN-{seed}.png", create_surface(seed))
    events = [decide_part(http, number, "good").json()["event"] for number in (2, 1)]
    assert list_annotations(service) == ["good", "good"]
    assert [http.post(f"/page/decisions/{events[1]}/undo").status_code for _ in range(2)] == [204, 204]
    assert (list_annotations(service), list_decisions(service)) == (["bad, dent", "good"], [None, "good"])
    http.post(f"/page/decisions/{events[0]}/undo")
    assert (list_annotations(service), http.get("/page/review").json()["pending_count"]) == (["bad, dent"], 2)


def test_second_decision_conflicts_and_a_correction_is_logged_and_published(http, service):
    sha256 = record_image(service, "SN-1.png", create_surface())["sha256"]
    first_event = decide_part(http, 1, "good").json()["event"]
    assert decide_part(http, 1, "bad").status_code == 409
    decide_part(http, 1, "bad", first_event, "dent")
    assert http.post(f"/page/decisions/{first_event}/undo").status_code == 409
    assert (list_annotations(service), list_decisions(service)) == (["bad, dent"], ["bad"])
    http.post(f"/page/teach/examples/{sha256}", json={"label": "good"})
    assert list_decisions(service) == ["good"]
    actions = [entry["action"] for entry in service.project.read_log(20) if "SN-1 (inspection 1)" in entry["detail"]]
    assert actions == ["correction", "correction", "review"]
    published = [(event.topic, event.payload["decision"]) for event in read_events(service.project, 0, 10)]
    assert published == [("results", None), *(("decisions", label) for label in ("good", "bad", "good"))]


def test_upload_with_conflicting_annotation_warns_and_keeps_the_stored_one(http, service):
    sha256 = upload_example(http, "a.png", create_surface())["sha256"]
    http.post(f"/page/teach/examples/{sha256}", json={"label": "bad", "defect_class": "typed"})
    paths = ("a.png", "NG/a.png", "NG/other/a.png", "good/a.png")
    assert [bool(upload_example(http, path, create_surface())["warning"]) for path in paths] == [
        False,
        False,
        True,
        True,
    ]
    assert list_annotations(service) == ["bad, typed"]


def test_upload_repairs_a_truncated_image(http, service):
    with service.project.transaction():
        sha256 = service.images.add_image(encode_image(create_surface()), "a.png")
        service.examples.save_example(sha256, "a.png", Annotation())
    service.images.get_path(sha256).write_bytes(encode_image(create_surface())[:500])
    assert "error" in wait_for_draft(http)["examples"][0]
    upload_example(http, "a.png", create_surface())
    assert "error" not in wait_for_draft(http)["examples"][0]


def list_published_decisions(service):
    events = read_events(service.project, 0, 999)
    return [(event.payload["decision"], event.payload["kind"]) for event in events if event.topic == "decisions"]


def test_acceptable_needs_a_name_and_good_stores_none(http, service):
    sha256 = record_image(service, "SN-1.png", create_surface())["sha256"]
    response = decide_part(http, 1, "acceptable", defect_class="  ")
    assert (response.status_code, list_decisions(service)) == (422, [None])
    assert "needs a name" in response.json()["error"]
    decide_part(http, 1, "good", defect_class="ink")
    assert http.post(f"/page/teach/examples/{sha256}", json={"label": "acceptable"}).status_code == 422
    http.post(f"/page/teach/examples/{sha256}", json={"label": "good", "defect_class": "ink"})
    assert (list_annotations(service), list_published_decisions(service)) == (["good"], [("good", None)])


def test_acceptable_decision_is_published_as_good_and_can_be_corrected_and_undone(http, service):
    sha256 = record_image(service, "SN-1.png", create_surface())["sha256"]
    event = decide_part(http, 1, "acceptable", defect_class=" ink ").json()["event"]
    assert (list_decisions(service), service.examples.get_example(sha256).annotation) == (
        ["good"],
        Annotation("good", "ink"),
    )
    assert http.get("/page/review").json()["class_names"] == {"acceptable": ["ink"], "bad": []}
    assert "decided as acceptable meanwhile" in decide_part(http, 1, "good").json()["error"]
    event = decide_part(http, 1, "good", event).json()["event"]
    assert list_annotations(service) == ["good"]
    assert any(entry["detail"].endswith("from acceptable, ink to good") for entry in service.project.read_log(2))
    http.post(f"/page/decisions/{event}/undo")
    assert list_annotations(service) == ["acceptable, ink"]
    for request in ({"label": "good"}, {"label": "acceptable", "defect_class": "stamp"}):
        http.post(f"/page/teach/examples/{sha256}", json=request)
    (part,) = http.get("/page/line").json()["parts"]
    assert (part["decision"], part["kind"]) == ("good", "stamp")
    decide_part(http, 1, "bad", part["event"])
    assert list_published_decisions(service) == [
        *(("good", kind) for kind in ("ink", None, "ink", None, "stamp")),
        ("bad", None),
    ]


def test_undoing_a_correction_that_recreated_the_example_restores_its_annotation(http, service):
    sha256 = record_image(service, "SN-1.png", create_surface())["sha256"]
    event = decide_part(http, 1, "acceptable", defect_class="ink").json()["event"]
    http.delete(f"/page/examples/{sha256}")
    http.post(f"/page/decisions/{decide_part(http, 1, 'good', event).json()['event']}/undo")
    assert (list_annotations(service), list_published_decisions(service)[-1]) == (["acceptable, ink"], ("good", "ink"))


@pytest.mark.parametrize(
    ("directories", "expected_annotation", "expects_warning"),
    [
        (("unsorted", "good/printed_ink"), "acceptable, printed ink", False),
        (("good", "good/ink"), "acceptable, ink", False),
        (("good/ink", "good"), "acceptable, ink", True),
        (("good/ink", "good/stamp"), "acceptable, ink", True),
        (("good", "bad/dent"), "good", True),
        (("bad", "good/ink"), "bad", True),
    ],
)
def test_uploaded_class_name_applies_only_with_its_label(
    http, service, directories, expected_annotation, expects_warning
):
    responses = [upload_example(http, f"{directory}/a.png", create_surface()) for directory in directories]
    assert (list_annotations(service), bool(responses[1]["warning"])) == ([expected_annotation], expects_warning)


def test_upload_that_names_a_mark_corrects_the_decision(http, service):
    record_image(service, "SN-1.png", create_surface())
    decide_part(http, 1, "good")
    upload_example(http, "good/ink/a.png", create_surface())
    assert list_published_decisions(service) == [("good", None), ("good", "ink")]


def list_passed_queue(http, **parameters):
    queue = http.get("/page/review", params={"queue": "passed", **parameters}).json()
    return queue["pending_count"], [part["number"] for part in queue["parts"]]


def test_passed_queue_lists_the_active_versions_parts_by_descending_score(http, service, detector):
    service.versions.import_model(detector.with_rules(None, "a cracked {name}").with_thresholds(1, 1).model)
    assert record_image(service, "SN-1.png", create_surface(1))["verdict"] == "pass"
    record_verdicts(service, detector, ["review"] + ["pass"] * 5)
    for number, score in {1: 0.25, 3: 0.1, 4: 0.3, 5: 0.4, 6: 0.3, 7: 0.5}.items():
        service.project.query("UPDATE inspections SET score = ? WHERE number = ?", score, number)
    upload_example(http, "a.png", create_surface(7))
    assert list_passed_queue(http) == list_passed_queue(http, cursor=1) == (4, [5, 4, 6, 3])
    assert list_passed_queue(http, cursor=4) == (4, [6, 3])
    assert list_passed_queue(http, cursor=6, include_cursor=True) == (4, [6, 3])
    assert list_passed_queue(http, cursor=3) == (4, [])


def test_escape_is_published_and_logged_and_undo_returns_it_to_the_passed_queue(http, service, detector):
    record_verdicts(service, detector, ["pass"])
    response = decide_part(http, 1, "bad", defect_class="dent").json()
    assert (response["is_example"], list_annotations(service)) == (True, ["bad, dent"])
    assert list_passed_queue(http) == (0, [])
    payload = read_events(service.project, 0, 9)[-1].payload
    assert (payload["verdict"], payload["decision"], payload["kind"]) == ("pass", "bad", "dent")
    log = [(entry["action"], entry["detail"]) for entry in service.project.read_log(2)]
    assert ("review", "SN-1 (inspection 1): from undecided to bad, dent") in log
    http.post(f"/page/decisions/{response['event']}/undo")
    assert (list_annotations(service), list_passed_queue(http)) == ([], (1, [1]))
    http.delete("/page/pictures?last_number=1")
    assert not decide_part(http, 1, "good", response["event"] + 1).json()["is_example"]


def test_passed_queue_does_not_scan_the_inspections(service, detector):
    record_verdicts(service, detector, ["pass"] * 2)
    project, version, progress_calls = service.project, service.versions.active_version, []
    project.query(
        "WITH RECURSIVE counter (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < 5000) "
        "INSERT INTO inspections (time, id, version, verdict, score, row) "
        "SELECT '', n, ?, 'pass', 0.5, '{}' FROM counter",
        version,
    )
    # SQLite calls the handler once in 1,000 instructions, and a scan takes several instructions for each row.
    project._connection.set_progress_handler(lambda: progress_calls.append(None), 1000)
    count, parts = review.list_passed_parts_by_score(project, version, 0, 20)
    assert (count, len(parts), progress_calls) == (2, 2, [])


ANNOTATIONS = st.sampled_from(
    [Annotation("good"), Annotation("good", "ink"), Annotation("bad"), Annotation("bad", "dent")]
)
ACTIONS = st.tuples(
    st.sampled_from(["decide", "undo", "label", "unlabel", "delete", "upload"]), st.integers(0, 2), ANNOTATIONS
)


@given(st.lists(ACTIONS, min_size=4, max_size=14))
def test_labels_decisions_and_queue_agree_after_any_actions(detector, tmp_path_factory, actions):
    service = InspectionService(tmp_path_factory.mktemp("project"), detector.with_thresholds(0, 1))
    decisions, seeds, events = Decisions(service.project), (0, 0, 1), []
    hashes = [record_image(service, f"{seed}.png", create_surface(seed))["sha256"] for seed in seeds]
    for action, index, annotation in actions:
        example = service.examples.find_example(hashes[index])
        if action == "decide":
            expected_event = review.find_part(service.project, index + 1)["event"]
            events.append(decisions.decide_part(index + 1, annotation, expected_event))
        elif action == "undo" and events:
            try:
                decisions.undo_decision(events.pop())
            except ConflictError:
                continue
        elif action in ("label", "unlabel") and example:
            decisions.label_example(hashes[index], annotation if action == "label" else Annotation())
        elif action == "delete" and example:
            service.examples.delete_example(hashes[index])
        elif action == "upload":
            decisions.upload_example(encode_image(create_surface(seeds[index])), "a.png", annotation)
        decided = list_decisions(service)
        published = {
            event.payload["number"]: event.payload["decision"] for event in read_events(service.project, 0, 999)
        }
        assert list(published.values()) == decided
        assert review.list_undecided_parts(service.project, ["review"], 0, 9)[0] == decided.count(None)
        for number, (sha256, decision) in enumerate(zip(hashes, decided, strict=True), 1):
            example = service.examples.find_example(sha256)
            if decision and example:
                kind = review.find_part(service.project, number)["kind"]
                assert example.annotation == Annotation(decision, kind)
            assert service.images.get_path(sha256).exists()
