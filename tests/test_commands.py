import inspect
import json
import shutil
import subprocess
import sys

import pytest
from miniatures import QUICK_CONFIG, create_surface, save_image, write_category

import coevoad
from coevoad.cli.app import app
from coevoad.evaluation.statistics import compute_paired_change, compute_rank_correlation
from coevoad.evaluation.study import STUDIES

METRIC_NAMES = {"image_auroc", "image_ap", "image_f1", "pixel_auroc", "pixel_ap", "pixel_f1", "pro"}


def test_cli_import_does_not_load_torch_or_numpy():
    code = "import sys, coevoad, coevoad.cli.app; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_summary_is_last_message_of_process_that_compiles(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path / "cache"))
    image_path = save_image(tmp_path / "part.png", create_surface())
    command = [sys.executable, "-m", "coevoad", "detect", image_path, "--model", tiny]
    run = subprocess.run(command, check=True, capture_output=True, text=True)
    assert run.stderr.splitlines()[-1] in ("1 pass", "1 review", "1 fail")


def test_every_command_has_help(cli):
    rule_commands = [["rules", name] for name in ("show", "set", "route")]
    for arguments in ([], *rule_commands, *([command.name] for command in app.registered_commands)):
        run = cli(*arguments, "--help")
        assert (run.status, run.out.startswith("Usage:")) == (0, True)


def test_public_functions_document_parameters_and_have_examples():
    public_objects = [getattr(coevoad, name) for name in coevoad.__all__]
    methods = [method for name, method in vars(coevoad.Detector).items() if not name.startswith("_")]
    for function in filter(inspect.isfunction, [*public_objects, *methods, coevoad.metrics.pixel_metrics]):
        parameter_names = set(inspect.signature(function).parameters) - {"self"}
        assert all(name in function.__doc__ for name in parameter_names), function
        assert not parameter_names or ">>>" in function.__doc__, function


def test_data_command_reports_layout_and_counts(cli, target):
    summary = json.loads(cli("data", target, "--json").out)
    assert summary["categories"]["sheet"] == {"good": 4, "defective": 4, "masks": 4}
    assert "mvtec" in cli("data", target).out


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ([], "zero-shot"),
        (["--control"], "zero-shot"),
        (["--shots", 2], "2 good images"),
        (["--unlabelled"], "unlabelled"),
        (["--protocol", "paper"], "zero-shot"),
    ],
)
def test_evaluate_command_reports_setting_and_metrics(cli, tiny, target, tmp_path, options, setting):
    run = cli("evaluate", target, "--model", tiny, "--precision", "fp32", "--json", "--out", tmp_path, *options)
    evaluation = json.loads(run.out)
    assert (evaluation["setting"], set(evaluation["categories"])) == (setting, {"panel", "sheet"})
    assert set(evaluation["mean"]) >= METRIC_NAMES
    assert evaluation["mean"]["pixel_auroc"] > 0.9
    assert sum(evaluation["verdicts"]["sheet"]["good"].values()) == 4
    assert setting in (tmp_path / "evaluation.html").read_text()


def test_undefined_metrics_are_none_and_excluded_from_mean(detector, tmp_path):
    write_category(tmp_path / "only_normal", 700, anomalous_count=0)
    shutil.rmtree(write_category(tmp_path / "no_masks", 800) / "ground_truth")
    evaluation = coevoad.evaluate(tmp_path, detector)
    assert set(evaluation.categories["only_normal"].values()) == {None}
    assert evaluation.mean == evaluation.categories["no_masks"]
    assert evaluation.mean["pro"] is None
    assert evaluation.mean["image_auroc"] is not None


def test_evaluate_warns_if_target_overlaps_source(cli, tiny, source):
    assert "plate is not zero-shot" in cli("evaluate", source / "plate", "--model", tiny).out


def test_rule_edit_changes_only_results_of_named_part(cli, tiny, tmp_path):
    model, image_path = shutil.copytree(tiny, tmp_path / "model"), save_image(tmp_path / "a.png", create_surface())

    def detect_image(name):
        return json.loads(cli("detect", image_path, "--model", model, "--name", name, "--json").out)

    lid_before, cap_before = detect_image("lid"), detect_image("cap")
    assert cli("rules", "set", "--model", model, "--name", "lid", "--abnormal", "a dented {name}").status == 0
    lid_after = detect_image("lid")
    assert lid_after["rule"]["abnormal"] == "a dented lid"
    assert lid_after["score"] != lid_before["score"]
    assert detect_image("cap") == cap_before | {"model": coevoad.load(model).model.model_hash}
    assert "a dented {name}" in cli("rules", "show", "--model", model).out
    assert "set manually" in cli("rules", "route", "lid", "--model", model).out


def test_manually_edited_rules_file_with_bom_and_crlf_loads(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    rules_json = '{"edits": {"*": {"normal": "a fine {name}", "abnormal": "rust"}}}\r\n'
    (model / "rules.json").write_text(rules_json, "utf-8-sig")
    assert coevoad.load(model).detect(create_surface(), "lid").rule.normal == "a fine lid"


def test_train_and_evolve_read_toml_config(cli, source, backbones, tmp_path):
    config_path, trained_model, evolved_model = tmp_path / "quick.toml", tmp_path / "trained", tmp_path / "evolved"
    lines = []
    for table_name, table in QUICK_CONFIG.items():
        lines += [f"[{table_name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    config_path.write_text("\n".join(lines), "utf-8-sig")
    arguments = [source / "plate", "--config", config_path]
    backbone_options = ["--backbone", backbones["siglip"], "--backbone", backbones["dinov2"]]
    assert cli("train", *arguments, "--out", trained_model, "--preset", "fast", *backbone_options).status == 0
    assert cli("evolve", *arguments, "--model", trained_model, "--out", evolved_model).status == 0
    assert len(json.loads((evolved_model / "history.json").read_text())["categories"][0]["generations"]) == 2


def test_train_stores_search_table_and_evolve_uses_it(trained, source):
    stored_settings = coevoad.load(trained).model.config.search.model_dump()
    assert stored_settings.items() >= QUICK_CONFIG["search"].items()
    history = json.loads(coevoad.evolve(source / "plate", trained).history)
    assert len(history["categories"][0]["generations"]) == QUICK_CONFIG["search"]["generations"] + 1


def test_evolve_reports_unused_train_table(cli, trained, tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("[train]\nepochs = 3")
    run = cli("evolve", tmp_path / "missing", "--model", trained, "--out", tmp_path / "out", "--config", config_path)
    assert "The [train] table is not used" in run.err


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("detect nowhere.png", "does not exist"),
        ("detect TARGET --model nothing", "default, fast"),
        ("detect TARGET --tile 3", "tile"),
        ("data .", "no known layout"),
        ("evaluate TARGET --shots 9", "panel has 4"),
        ("evaluate TARGET --model TINY --false-reject 0.1", "apply only with shots"),
        ("evaluate TARGET --shots 1 --unlabelled", "not both"),
        ("evolve TARGET --out new --config typo.toml", "'populaton' is no search setting"),
        ("train TARGET --out new --backbone TARGET --config table.toml", "'populaton' is no search setting"),
        ("thresholds --review 0.1", "--out"),
        ("rules set --normal {part} --model TINY", "{name}"),
        ("thresholds --review 0.9 --fail 0.1", "must not be above"),
        ("study everything TARGET TARGET", "components"),
        ("serve --host 0.0.0.0", "needs a token"),
        ("adapt TARGET --out TINY", "--overwrite"),
        ("adapt TARGET --out TARGET --overwrite", "not a model"),
    ],
)
def test_invalid_arguments_exit_with_status_2(cli, tiny, target, tmp_path, monkeypatch, command, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("populaton = 3")
    (tmp_path / "table.toml").write_text("[search]\npopulaton = 3")
    run = cli(*({"TARGET": target, "TINY": tiny}.get(argument, argument) for argument in command.split()))
    assert (run.status, run.out) == (2, "")
    assert expected_message in run.err


def test_rules_set_needs_output_directory_for_read_only_model(cli, tiny, tmp_path):
    zip_path = shutil.make_archive(tmp_path / "model", "zip", tiny)
    run = cli("rules", "set", "--normal", "good", "--model", zip_path)
    assert (run.status, run.out, "--out" in run.err) == (2, "", True)


@pytest.mark.parametrize("model_fixture", ["tiny", "tiny_paper"])
def test_every_study_writes_json_and_html_reports(request, cli, source, target, tmp_path, model_fixture):
    model = request.getfixturevalue(model_fixture)
    config_path = tmp_path / "search.toml"
    config_path.write_text("population = 3\npartners = 1")
    options = ["--model", model, "--out", tmp_path, "--seeds", 2, "--config", config_path]
    assert cli("study", "all", source, target, *options).status == 0
    tables = {name: json.loads((tmp_path / f"{name}.json").read_text())["tables"] for name in STUDIES}
    assert all(rows for study_tables in tables.values() for rows in study_tables.values())
    assert len({row["slots"] for row in tables["budget"]["On hidden source categories"]}) == 1
    assert "data:image/png" in (tmp_path / "control.html").read_text()


def test_paired_change_skips_undefined_values():
    change = compute_paired_change([0.9, 0.5, None, 0.6, 0.7], [0.8, 0.7, 0.4, 0.7, 0.7], hardest_count=2)
    values = [change[key] for key in ("change", "rise", "fall", "change_on_2_hardest")]
    assert values == pytest.approx([0.05, 2, 1, 0.15])
    assert -0.1 <= change["low"] < 0 < 0.05 < change["high"] <= 0.2


def test_rank_correlation_is_undefined_for_constant_input():
    assert compute_rank_correlation([1, 2, 3], [9, 5, 4]) == -1
    assert compute_rank_correlation([1, 1, 1], [1, 2, 3]) is None
