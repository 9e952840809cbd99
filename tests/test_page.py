"""The page, in real Chromium, against a real server."""

import mimetypes
import re
import shutil

import pytest
from miniatures import create_mask, create_surface, save_image
from playwright.sync_api import expect, sync_playwright
from stations import find_free_port, record_image, run_server

import coevoad
from coevoad.server.app import create_app
from coevoad.server.request_validation import RequestLimits
from coevoad.station.frame_errors import FrameError
from coevoad.station.service import InspectionService

CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
DEFECT_BOX = (9, 9, 40, 40)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1400, "height": 1000}), []
    page.on("pageerror", lambda error: errors.append(error))
    local_url = re.compile(r"(blob:)?http://127\.0\.0\.1:|data:")
    page.on("request", lambda request: local_url.match(request.url) or errors.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    page.close()
    assert not errors


@pytest.fixture
def image_paths(tmp_path):
    for seed in range(4):
        save_image(
            tmp_path / f"parts/<b>{seed}.png", create_surface(seed, defect_box=DEFECT_BOX if seed == 3 else None)
        )
    return sorted((tmp_path / "parts").iterdir())


@pytest.fixture
def teach_page(page, detector, image_paths):
    with run_server(create_app(detector), find_free_port()) as address:
        open_and_upload(page, address, image_paths)
        yield page


def open_and_upload(page, address, paths):
    page.goto(address)
    expect(page.locator("#status")).to_have_text("zero-shot")
    page.set_input_files("#file-input", paths)
    expect(page.locator("article:not(.waiting)")).to_have_count(len(paths))


def find_card(page, name):
    return page.locator("article", has_text=name)


def drag_pointer(page, target, start, end):
    box = target.bounding_box()
    page.mouse.move(box["x"] + start[0] * box["width"], box["y"] + start[1] * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + end[0] * box["width"], box["y"] + end[1] * box["height"], steps=4)
    page.mouse.up()


def drag_review_to_zero(page):
    threshold = float(page.get_attribute("#review-handle", "aria-valuenow"))
    drag_pointer(page, page.locator("#histogram"), (threshold, 1.02), (-0.02, 1.02))
    expect(page.locator("#threshold-summary")).to_contain_text("Set by hand")


def download_model(page, tmp_path):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "model.zip")
    return coevoad.load(tmp_path / "model.zip")


def test_draft_persists_across_a_restart_and_download_matches_the_page(page, detector, image_paths, tmp_path):
    port = find_free_port()
    with run_server(create_app(detector), port) as address:
        open_and_upload(page, address, image_paths)
        page.fill("#abnormal", "a cracked {name}")
        page.fill("#defects", "a crack\nrust")
        for path in image_paths[:2]:
            find_card(page, path.name).locator(".good").click()
        expect(page.locator("#status")).to_contain_text("2 good images")
        expect(page.locator("#project-location")).to_contain_text("project-object")
        page.wait_for_function("async () => (await (await fetch('/page/teach')).json()).fields.defects.length")
        drag_review_to_zero(page)
    expect(page.locator("#alert")).to_contain_text("can't be reached")
    with run_server(create_app(detector), port):
        expect(page.locator("#alert")).to_be_hidden()
        page.reload()
        expect(page.locator("#status")).to_have_text("2 good images")
        expect(page.locator("#defects")).to_have_value("a crack\nrust")
        result = (model := download_model(page, tmp_path)).detect(image_paths[3])
        expect(find_card(page, "<b>3.png").locator(".score")).to_have_text(f"{result.score:.3f}")
        assert (result.rule.abnormal, model.model.config.thresholds.review) == ("a cracked object", 0)
        find_card(page, "<b>3.png").locator(".remove").click()
        expect(page.locator("article")).to_have_count(3)
        page.click("#open-project")
        page.click("#delete-examples")
        expect(page.locator("#storage")).to_contain_text("holds 0 examples")


def test_labeling_moves_no_card_and_keeps_dragged_thresholds(teach_page):
    drag_review_to_zero(teach_page)
    button_boxes = [button.bounding_box() for button in teach_page.locator("article .good").all()]
    names = teach_page.locator("article .file").all_inner_texts()
    find_card(teach_page, "<b>0.png").locator(".good").click()
    find_card(teach_page, "<b>3.png").locator(".bad").click()
    expect(teach_page.locator("#status")).to_have_text("1 good image and 1 defective")
    assert [button.bounding_box() for button in teach_page.locator("article .good").all()] == button_boxes
    assert teach_page.locator("article .file").all_inner_texts() == names
    expect(teach_page.locator("#review-handle")).to_have_attribute("aria-valuenow", "0.000")
    expect(teach_page.locator("#rates")).to_contain_text("1 of 1 good")
    teach_page.locator("#review-handle").focus()
    drag_pointer(teach_page, teach_page.locator("#histogram"), (0, 1.02), (1.02, 1.02))
    expect(teach_page.locator("#rates")).not_to_contain_text("1 of 1 good")
    expect(teach_page.locator("#rates")).to_contain_text("0 of 1 bad")  # Its wrong color passes no threshold.
    teach_page.click("#sort")
    expect(teach_page.locator("article").first).to_contain_text("<b>3.png")


def test_rule_edit_highlights_changed_verdicts(teach_page, detector, image_paths):
    before = detector.detect(image_paths[0]).score
    after = detector.with_rules(None, "a cracked {name}").detect(image_paths[0]).score
    threshold = (before + after) / 2
    teach_page.request.post(f"{teach_page.url}page/teach/edits", data={"review": threshold, "fail": threshold})
    expect(teach_page.locator("#threshold-summary")).to_contain_text("Set by hand")
    teach_page.fill("#abnormal", "a cracked {name}")
    expect(find_card(teach_page, "<b>0.png").locator(".remark")).to_have_text(
        "was pass" if before < after else "was fail"
    )


def test_invalid_field_shows_an_error_until_it_is_corrected(teach_page):
    teach_page.set_viewport_size({"width": 820, "height": 500})
    teach_page.fill("#accept", "rust\nrust")
    expect(teach_page.locator("aside .field-error")).to_contain_text("Not applied")
    expect(teach_page.locator("aside .field-error")).to_be_in_viewport()
    teach_page.fill("#accept", "rust")
    expect(teach_page.locator("aside .field-error")).to_have_count(0)


def test_dragging_in_the_viewer_pans_without_editing_the_mask(teach_page):
    find_card(teach_page, "<b>3.png").locator(".open").click()
    layers = teach_page.locator("#detail .layers")
    expect(teach_page.locator("#detail .region-list li").first).to_contain_text("“")
    expect(teach_page.locator("#detail .legend img")).to_be_visible()
    teach_page.keyboard.press("1")
    before = layers.bounding_box()
    drag_pointer(teach_page, teach_page.locator("#detail .viewport"), (0.5, 0.5), (0.6, 0.5))
    assert (before["width"], layers.bounding_box()["x"] > before["x"] + 50) == (96, True)
    teach_page.keyboard.press("o")
    expect(layers.locator(".anomaly-map")).to_be_hidden()
    teach_page.keyboard.press("Escape")
    assert teach_page.request.get(f"{teach_page.url}page/teach").json()["mask"] is None


def test_mask_editor_extends_undoes_and_clears_the_models_mask(page, detector, image_paths, tmp_path):
    def paint_stroke(y):
        drag_pointer(page, page.locator("canvas"), (0.7, y), (0.9, y))

    with run_server(create_app(detector.with_ignore_mask(create_mask((0, 80, 24, 96)))), find_free_port()) as address:
        open_and_upload(page, address, image_paths)
        expect(page.locator("#mask-note")).to_contain_text("4.2%")
        expect(page.locator("article .mask").first).to_be_visible()
        for close_key in ("Escape", None):
            page.click("#edit-mask")
            expect(page.locator("canvas")).to_be_visible()
            paint_stroke(0.3 if close_key else 0.8)
            paint_stroke(0.5)
            page.click("#undo-stroke")
            page.keyboard.press(close_key) if close_key else page.click("#apply-mask")
        expect(page.locator("#mask-note")).not_to_contain_text("4.2%")
        mask = download_model(page, tmp_path).model.ignore_mask.mask
        assert [mask[90, 5], mask[76, 76], mask[48, 76], mask[29, 76]] == [True, True, False, False]
        page.click("#edit-mask")
        page.click("#clear-mask")
        page.click("#apply-mask")
        expect(page.locator("#mask-note")).to_be_hidden()


def test_dropped_directory_sets_labels_and_long_name_shows_its_suffix(teach_page, tmp_path):
    name = f"{'line-4-camera-2-' * 6}SN004471.png"
    save_image(tmp_path / f"dropped/good/{name}", create_surface(10))
    save_image(tmp_path / "dropped/bad/big_dent/1.png", create_surface(11, defect_box=DEFECT_BOX))
    (tmp_path / "dropped/broken.png").write_bytes(b"broken")
    (tmp_path / "dropped/.DS_Store").write_bytes(b"system file")
    session = teach_page.context.new_cdp_session(teach_page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        data = {"items": [], "files": [str(tmp_path / "dropped")], "dragOperationsMask": 1}
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 800, "y": 700, "data": data})
    expect(teach_page.locator("#status")).to_have_text("1 good image and 1 defective")
    expect(teach_page.locator("article .defect-class:visible")).to_have_value("big dent")
    expect(teach_page.locator("#alert")).to_contain_text("Not added: 1\ndropped/broken.png")
    expect(teach_page.locator("#alert")).to_be_in_viewport(ratio=1)
    expect(find_card(teach_page, "SN004471").locator(".name span").last).to_be_in_viewport(ratio=1)


def test_sign_in_rejects_a_wrong_token_and_ignores_the_mime_map(page, detector, image_paths, monkeypatch):
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    with run_server(create_app(detector, RequestLimits(token="sécret")), find_free_port()) as address:
        page.goto(address)
        page.fill("#token", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#wrong-token")).to_be_visible()
        page.fill("#token", "sécret")
        page.keyboard.press("Enter")
        open_and_upload(page, address, image_paths[:1])
        expect(page.locator("article .anomaly-map")).to_be_visible()


def expect_part(page, part_id):
    expect(page.locator("#review-viewer .title")).to_contain_text(part_id)
    expect(page.locator("#review-view")).to_have_attribute("aria-busy", "false")


def list_decisions(service):
    return [row["decision"] for row in coevoad.history(service.project.directory)]


@pytest.fixture
def review_service(page, detector, tmp_path):
    """A service with four parts in review, whose queue the page shows."""
    service = InspectionService(tmp_path / "project", detector.with_thresholds(0, 1))
    for seed in range(4):
        record_image(service, f"SN-{seed}.png", create_surface(seed))
    with run_server(create_app(detector, service=service), find_free_port()) as address:
        page.goto(f"{address}/#review")
        expect_part(page, "SN-0,")
        yield service


def test_double_click_decides_one_part_and_skip_clears_the_defect_class(page, review_service):
    page.evaluate(
        """async () => {
            const button = document.getElementById("decide-good");
            const title = document.querySelector("#review-viewer .title");
            button.click();
            await new Promise((resolve) => new MutationObserver(resolve).observe(title, { childList: true }));
            await new Promise((resolve) => setTimeout(resolve, 200));
            button.click();
        }"""
    )
    expect_part(page, "SN-1,")
    page.fill("#review-defect-class", "dent")
    page.click("#skip")
    expect_part(page, "SN-2,")
    page.keyboard.press("b")
    expect_part(page, "SN-3,")
    assert list_decisions(review_service) == ["good", None, "bad", None]
    assert [example.annotation.defect_class for example in review_service.examples.list_examples()] == [None, None]


def list_annotations(service):
    return [str(example.annotation) for example in service.examples.list_examples()]


def test_review_and_line_decide_acceptable_marks(page, review_service):
    page.keyboard.press("a")
    expect(page.locator("#alert")).to_contain_text("An acceptable mark needs a name")
    expect(page.locator("#review-defect-class")).to_be_focused()
    page.keyboard.type("ink")
    page.keyboard.press("Enter")
    expect_part(page, "SN-1,")
    expect(page.locator("#alert")).to_be_hidden()
    expect(page.locator("#class-names option")).to_have_attribute("value", "ink")
    page.fill("#review-defect-class", "ink")
    page.click("#decide-good")
    expect_part(page, "SN-2,")
    page.fill("#review-defect-class", "ink")
    page.keyboard.press("Enter")
    expect_part(page, "SN-3,")
    page.fill("#review-defect-class", "dent")
    page.keyboard.press("Enter")
    expect(page.locator("#queue-status")).to_have_text("No part is waiting.")
    assert list_annotations(review_service) == ["acceptable, ink", "good", "acceptable, ink", "bad, dent"]
    page.click("nav >> text=Line")
    page.locator("#parts tr", has_text="SN-0").filter(has_text="reviewed as acceptable (ink)").locator("button").click()
    expect(page.locator("#correct-acceptable")).to_have_attribute("aria-pressed", "true")
    for category, expected in (("good", "good"), ("acceptable", "acceptable (stamp)")):
        page.fill("#correction-defect-class", "stamp")
        page.click(f"#correct-{category}")
        expect(page.locator("#correction-status")).to_have_text(f"SN-0 is decided as {expected}.")
    assert (list_decisions(review_service)[0], list_annotations(review_service)[0]) == ("good", "acceptable, stamp")


def test_card_shows_and_sets_an_acceptable_mark(page, review_service, tmp_path):
    page.click("nav >> text=Teach")
    save_image(tmp_path / "dropped/good/printed_ink/a.png", create_surface(40))
    page.set_input_files("#directory-input", tmp_path / "dropped")
    pressed_button, name_input = page.locator("article [aria-pressed=true]"), page.locator("article .defect-class")
    expect(pressed_button).to_have_text("Acceptable")
    expect(name_input).to_have_value("printed ink")
    page.click("article .good")
    expect(pressed_button).to_have_text("Good")
    page.click("article .acceptable")
    page.keyboard.type("discarded")
    page.click("article .good")
    expect(name_input).to_be_hidden()
    page.click("article .acceptable")
    page.keyboard.type("stamp")
    page.keyboard.press("Enter")
    expect(page.locator("#acceptable-names option")).to_have_attribute("value", "stamp")
    name_input.fill("")
    page.keyboard.press("Enter")
    expect(pressed_button).to_have_text("Good")
    labels = [entry["detail"] for entry in review_service.project.read_log(20)[::-1] if entry["action"] == "label"]
    assert labels == [f"a.png: {label}" for label in ("acceptable, printed ink", "good", "acceptable, stamp", "good")]


def test_passed_parts_are_offered_by_descending_score_with_skip_and_undo(page, review_service, detector):
    review_service.versions.import_model(detector.with_thresholds(1, 1).model)
    rows = [record_image(review_service, f"PASS-{seed}.png", create_surface(seed)) for seed in range(10, 13)]
    first, second, third = (row["id"] for row in sorted(rows, key=lambda row: -row["score"]))
    page.select_option("#queue", "passed")
    expect(page.locator("#queue-status")).to_contain_text("3 passed parts")
    for part_id, key in ((first, "s"), (second, "g"), (third, "u"), (second, "b"), (third, "s"), (first, "g")):
        expect_part(page, part_id)
        page.keyboard.press(key)
    expect(page.locator("#queue-status")).to_contain_text("1 passed part to label")
    page.select_option("#queue", "review")
    expect_part(page, "SN-0,")
    page.keyboard.press("u")
    expect_part(page, first)
    expect(page.locator("#queue")).to_have_value("passed")
    examples = review_service.examples.list_examples()
    assert [(example.name, example.annotation.label) for example in examples] == [(f"{second}.png", "bad")]


def test_undo_retried_after_an_outage_undoes_the_same_decision(page, review_service):
    for next_id in ("SN-1,", "SN-2,"):
        page.keyboard.press("g")
        expect_part(page, next_id)
    page.route("**/page/**", lambda route: route.abort(), times=1)
    page.keyboard.press("u")
    expect(page.locator("#alert")).to_contain_text("can't be reached")
    page.keyboard.press("u")
    expect_part(page, "SN-1,")
    assert list_decisions(review_service) == ["good", None, None, None]


def test_second_reviewer_sees_a_conflict_and_can_correct_the_decision(page, review_service):
    page.request.post(page.url.replace("#review", "page/review/1"), data={"label": "bad", "expected_event": None})
    page.keyboard.press("g")
    expect(page.locator("#alert")).to_contain_text("SN-0 was decided as bad meanwhile")
    expect_part(page, "SN-1,")
    assert list_decisions(review_service)[0] == "bad"
    page.click("nav >> text=Line")
    page.locator("#parts tr", has_text="SN-0").locator("button").click()
    page.click("#correct-good")
    expect(page.locator("#correction-status")).to_have_text("SN-0 is decided as good.")
    assert list_decisions(review_service)[0] == "good"


def test_deleting_pictures_keeps_undecided_reviews_unless_asked(page, review_service):
    page.keyboard.press("g")
    expect_part(page, "SN-1,")
    page.click("#open-project")
    expect(page.locator("#storage")).to_contain_text("holds 1 example (")
    for includes_reviews, remaining_count in ((False, 3), (True, 0)):
        page.click("#delete-pictures")
        expect(page.locator("#delete-reviews-option")).to_contain_text("wait for review (3)")
        page.set_checked("#delete-reviews", includes_reviews)
        page.click("#confirm-picture-deletion")
        expect(page.locator("#storage")).to_contain_text(f"and {remaining_count} pictures")
    expect(page.locator("#log tr").first).to_contain_text("SN-3 (inspection 4)")


def test_line_view_shows_lost_frames(page, review_service):
    review_service.record_inspection(review_service.inspect_image("SN-9.png", FrameError("deleted", "it was deleted")))
    page.click("nav >> text=Line")
    expect(page.locator("#line-notes .fail")).to_contain_text("with the cause deleted: 1")
    expect(page.locator("#parts tr").first).to_contain_text("it was deleted")
    page.locator("#parts tr").first.locator("button").click()
    expect(page.locator("#correction-status")).to_have_text("SN-9 is not decided.")
    assert page.locator("#detail").bounding_box()["height"] < 250  # Without a picture, the dialog fits its content.


def test_download_waits_for_pending_edits_and_uploads(teach_page, tmp_path):
    for seed in range(3):
        save_image(tmp_path / f"dropped/good/{seed}.png", create_surface(20 + seed))
    teach_page.set_input_files("#directory-input", tmp_path / "dropped")
    teach_page.fill("#abnormal", "a dented {name}")
    teach_page.locator("#review-handle").press("ArrowLeft")
    model = download_model(teach_page, tmp_path)
    assert (model.detect(create_surface()).rule.abnormal, model.model.config.setting) == (
        "a dented object",
        "3 good images",
    )
    expect(teach_page.locator("#threshold-summary")).to_contain_text(
        f"Review from {model.model.config.thresholds.review:.3f}"
    )
    expect(teach_page.locator("#threshold-summary")).to_contain_text("Set by hand")


def test_upload_under_another_label_shows_a_message(teach_page, tmp_path):
    for directory, message in (("bad/dent", ""), ("good", "it stays labelled “bad, dent”")):
        save_image(tmp_path / f"{directory[:3]}-drop/{directory}/a.png", create_surface(30))
        teach_page.set_input_files("#directory-input", tmp_path / f"{directory[:3]}-drop")
        expect(teach_page.locator("article .defect-class:visible")).to_have_value("dent")
        expect(teach_page.locator("#alert")).to_contain_text(message)


def test_reviewed_parts_train_a_draft_that_is_promoted_and_rolled_back(page, detector, tmp_path):
    service = InspectionService(tmp_path / "project", detector.with_thresholds(0, 1))
    for seed in range(12):
        record_image(service, f"SN-{seed}.png", create_surface(seed, defect_box=DEFECT_BOX if seed == 1 else None))
    with run_server(create_app(detector, service=service), find_free_port()) as address:
        page.goto(f"{address}/#line")
        expect(page.locator("#line-rates")).to_contain_text("12 (100.0%)")
        expect(page.locator("#drift-basis")).to_contain_text("Collecting a baseline")
        page.fill("#id-search", "SN-7")
        expect(page.locator("#parts tr")).to_have_count(1)
        page.click("nav >> text=Review")
        for part_id, key in (
            ("SN-0,", "g"),
            ("SN-1,", "g"),
            ("SN-2,", "u"),
            ("SN-1,", "b"),
            ("SN-2,", "s"),
            ("SN-3,", "g"),
        ):
            expect_part(page, part_id)
            page.keyboard.press(key)
        expect(page.locator("#queue-status")).to_contain_text("9 waiting")
        assert list_decisions(service)[:4] == ["good", "bad", None, "good"]
        page.click("nav >> text=Teach")
        expect(page.locator("#status")).to_have_text("2 good images and 1 defective")
        page.click("#compare")
        expect(page.locator("#comparison-result")).to_contain_text("SN-1.png")
        assert service.versions.active_version == 1
        page.click("#promote")
        expect(page.locator("#versions tr").first).to_contain_text(re.compile("1 defective.*live"))
        assert service.get_active_detector()[1].model.config.setting == "2 good images and 1 defective"
        page.click("#roll-back")
        expect(page.locator("#log tr").first).to_contain_text("from version 2 to version 1")
