"""A command replaces or deletes only files that an earlier run wrote and that are unmodified."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from miniatures import QUICK_CONFIG, create_surface, save_image
from test_faults import read_directory_contents

import coevoad
from coevoad.datasets.synthetic.products import PRODUCTS

USER_TEXT = "written by the user"


@pytest.fixture
def image_paths(tmp_path):
    return [save_image(tmp_path / "images" / f"{seed}.png", create_surface(seed)) for seed in range(3)]


@pytest.fixture
def minimal_demo(monkeypatch):
    monkeypatch.setattr("coevoad.demo.PRODUCTS", {"washer": replace(PRODUCTS["washer"], defect_types=("stain",))})
    monkeypatch.setattr("coevoad.demo.SUPPORT_IMAGE_COUNT", 2)
    monkeypatch.setattr("coevoad.demo._TRIAL_NORMAL_COUNT", 2)
    monkeypatch.setattr("coevoad.demo._INSPECTION_NORMAL_COUNT", 1)


@pytest.mark.parametrize("name", ["masks/user.png", "results.csv", "report.html"])
def test_user_file_in_output_directory_is_not_overwritten(detector, image_paths, tmp_path, name):
    user_path = save_image(tmp_path / "out" / name, create_surface(), format="PNG")
    original_bytes = user_path.read_bytes()
    with pytest.raises(coevoad.CoevoadError, match="not from an earlier run"):
        next(coevoad.detect_files(detector, image_paths, out=tmp_path / "out", overwrite=True))
    assert user_path.read_bytes() == original_bytes


def test_overwrite_deletes_only_unmodified_outputs(detector, image_paths, tmp_path):
    directory = tmp_path / "out"
    list(coevoad.detect_files(detector, image_paths, out=directory))
    user_paths = [directory / name for name in ("overlays/notes.txt", "masks/user.png", "notes.txt")]
    user_paths += directory.glob("overlays/0-*")
    for path in user_paths:
        path.write_text(USER_TEXT)
    list(coevoad.detect_files(detector, image_paths[2:], out=directory, overwrite=True))
    assert [path.read_text() for path in user_paths] == [USER_TEXT] * 4
    assert sorted(path.name[0] for path in directory.glob("masks/?-*")) == ["2"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("pattern", ["results.csv", "report.html", "masks/0-*"])
def test_modified_output_aborts_run_before_any_write(detector, image_paths, tmp_path, pattern, overwrite):
    directory = tmp_path / "out"
    list(coevoad.detect_files(detector, image_paths, out=directory))
    (modified_path,) = directory.glob(pattern)
    modified_path.write_bytes(modified_path.read_bytes() + USER_TEXT.encode())
    expected_contents = read_directory_contents(directory)
    with pytest.raises(coevoad.CoevoadError, match=modified_path.name):
        list(coevoad.detect_files(detector, image_paths, out=directory, overwrite=overwrite))
    assert read_directory_contents(directory) == expected_contents


@pytest.mark.usefixtures("minimal_demo")
@pytest.mark.parametrize(
    ("command", "output_name"),
    [("evaluate", "evaluation.json"), ("study", "main.html"), ("demo", "parts/washer/good/good-1.png")],
)
def test_command_replaces_only_its_unmodified_outputs(cli, tiny, source, target, tmp_path, command, output_name):
    operands = {"evaluate": [target], "study": ["main", source, target], "demo": []}[command]
    arguments = [command, *operands, "--model", tiny, "--out", tmp_path]
    assert cli(*arguments).status == cli(*arguments).status == 0
    (tmp_path / output_name).write_text(USER_TEXT)
    run = cli(*arguments)
    assert run.status == 2
    assert output_name in run.err
    assert (tmp_path / output_name).read_text() == USER_TEXT


@pytest.mark.parametrize("config_text", ['{"format": "layers-model"}', '{"format_version": 2}', "[1]", "not JSON"])
def test_model_of_another_program_is_not_overwritten(detector, tmp_path, config_text):
    for name, text in {"model.json": config_text, "weights.safetensors": USER_TEXT, "history.json": USER_TEXT}.items():
        (tmp_path / name).write_text(text)
    expected_contents = read_directory_contents(tmp_path)
    with pytest.raises(coevoad.CoevoadError, match="not a model"):
        detector.save(tmp_path, overwrite=True)
    assert read_directory_contents(tmp_path) == expected_contents


def test_overwriting_model_preserves_other_files_in_its_directory(tiny, trained, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    (directory / "notes.txt").write_text(USER_TEXT)
    coevoad.load(trained).save(directory, overwrite=True)
    expected_contents = read_directory_contents(trained) | {Path("notes.txt"): USER_TEXT.encode()}
    assert read_directory_contents(directory) == expected_contents


def test_user_history_file_in_model_directory_is_preserved(detector, trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "model")
    (directory / "history.json").write_text(USER_TEXT)
    coevoad.load(directory).save(directory, overwrite=True)
    with pytest.raises(coevoad.CoevoadError, match=r"history\.json is not this model's"):
        detector.save(directory, overwrite=True)
    assert (directory / "history.json").read_text() == USER_TEXT


def test_overwriting_model_backs_up_manually_edited_rules(detector, tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    rules_text = json.dumps({"edits": {"*": {"normal": "a fine {name}", "abnormal": "rust"}}})
    (directory / "rules.json").write_text(rules_text)
    detector.save(directory, overwrite=True)
    assert [path.read_text() for path in directory.glob("rules.*.json")] == [rules_text]


def test_user_directory_is_not_used_as_checkpoint(source, trained, tmp_path):
    user_path = save_image(tmp_path / "model.unfinished/user.png", create_surface())
    with pytest.raises(coevoad.CoevoadError, match="not from an unfinished run"):
        coevoad.evolve(source, trained, out=tmp_path / "model", config=QUICK_CONFIG)
    assert user_path.exists()
