import os
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings
from miniatures import QUICK_CONFIG, QUICK_PAPER_CONFIG, save_backbone, write_category

import coevoad
from coevoad.cli.app import main

# Ray then binds to loopback. It reads the variable on import, which happens while the tests are collected.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")

REAL_DATA = Path(os.environ.get("COEVOAD_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
MODEL_TYPES = ("siglip", "dinov2", "dinov2_with_registers", "clip")


def build_once(directory, build):
    """Call `build(directory)` in the first xdist worker that needs it, while the others wait. Return `directory`."""
    done_marker = directory.with_name(f"{directory.name}.done")
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        if not done_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # Another worker's build may have failed partway.
            build(directory)
            done_marker.touch()
    return directory


@pytest.fixture(scope="session")
def shared_directory(request, tmp_path_factory):
    """A directory that all xdist workers of this test run share. Tests must not modify the fixtures in it."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if hasattr(request.config, "workerinput") else base_directory) / "shared"
    directory.mkdir(exist_ok=True)
    return directory


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(shared_directory):
    """The workers share one cache, so that each graph is compiled once per test run."""
    os.environ["COEVOAD_CACHE"] = str(shared_directory / "cache")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


@pytest.fixture(autouse=True)
def isolated_user_data(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("data")
    monkeypatch.setenv("XDG_DATA_HOME", str(directory))
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: directory / name)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("needs real images, which are not in the repository: set COEVOAD_TEST_DATA")
    return REAL_DATA


@pytest.fixture(scope="session")
def backbones(shared_directory):
    return {
        model_type: str(build_once(shared_directory / f"tiny-{model_type}", partial(save_backbone, model_type)))
        for model_type in MODEL_TYPES
    }


@pytest.fixture(scope="session")
def source(shared_directory):
    def write_dataset(root):
        write_category(root / "plate", 100)
        write_category(root / "tile", 200)
        write_category(root / "only_bad", 300, normal_count=0, reference_count=0)
        write_category(root / "only_good", 400, normal_count=0, anomalous_count=0, reference_count=3)

    return build_once(shared_directory / "source", write_dataset)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    root = tmp_path_factory.mktemp("target")
    write_category(root / "sheet", 500)
    write_category(root / "panel", 600)
    return root


@pytest.fixture(scope="session")
def trained(shared_directory, source, backbones):
    def train_model(directory):
        coevoad.train(source, out=directory, backbone=[backbones["siglip"], backbones["dinov2"]], config=QUICK_CONFIG)

    return build_once(shared_directory / "trained", train_model)


@pytest.fixture(scope="session")
def tiny(shared_directory, trained, source):
    def evolve_model(directory):
        coevoad.evolve(source, trained, out=directory, config=QUICK_CONFIG)

    return build_once(shared_directory / "evolved", evolve_model)


@pytest.fixture(scope="session")
def tiny_paper(shared_directory, source, backbones):
    def train_and_evolve_model(directory):
        model = coevoad.train(source, preset="paper", backbone=backbones["clip"], config=QUICK_PAPER_CONFIG)
        coevoad.evolve(source, model, out=directory, config=QUICK_PAPER_CONFIG)

    return build_once(shared_directory / "paper", train_and_evolve_model)


@pytest.fixture(scope="session")
def detector(tiny):
    return coevoad.load(tiny)


@pytest.fixture
def camera(tmp_path):
    (tmp_path / "camera").mkdir()
    return tmp_path / "camera"


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def cli(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["coevoad", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=captured.out, err=captured.err)

    return run_command
