"""Runs every docstring's example, with tiny models under the built-in names."""

import doctest
import importlib
import shutil
import threading
from functools import partial
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pytest
from miniatures import QUICK_CONFIG, create_mask, create_surface, save_image

import coevoad

PACKAGE_DIRECTORY, DEFECT_BOX = Path(coevoad.__file__).parent, (10, 10, 40, 40)


def find_doctests():
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            module = importlib.import_module(".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts))
            yield from (test for test in doctest.DocTestFinder().find(module) if test.examples)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, detector, target):
    """The files that the examples name, and builtin/, whose models pass every part."""
    directory = tmp_path_factory.mktemp("examples")
    for name in ("builtin/default", "builtin/fast", "disc-model"):
        detector.with_thresholds(1, 1).save(directory / name)
    shutil.copytree(target, directory / "my-parts")
    shutil.copytree(target / "sheet", directory / "other-parts/sheet")
    for seed, name in enumerate(("part", "a", "b", "photos/0", "good-photos/0", "good-photos/1", "camera/0")):
        save_image(directory / f"{name}.png", create_surface(seed))
    save_image(directory / "cracked.png", create_surface(9, defect_box=DEFECT_BOX))
    for name in ("cracked_mask.png", "label.png"):
        save_image(directory / name, create_mask(DEFECT_BOX))
    return directory


@pytest.mark.parametrize("test", list(find_doctests()), ids=lambda test: test.name)
def test_docstring_example_runs(test, example_files, detector, backbones, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "examples"))
    monkeypatch.setattr("coevoad.model.serialization.BUILTIN_DIRECTORY", Path("builtin").resolve())
    (stop := threading.Event()).set()
    replacements = {
        "train": partial(coevoad.train, backbone=[backbones["siglip"], backbones["dinov2"]], config=QUICK_CONFIG),
        "study": partial(coevoad.study, seeds=1),
        "watch": partial(coevoad.watch, stop=stop),
        # These take minutes and have tests of their own, so only the examples' arguments are checked.
        "export": create_autospec(coevoad.export),
        "run_demo": create_autospec(coevoad.run_demo),
    }
    if test.name.endswith(".history"):
        list(coevoad.watch("camera", "disc-line", stop=stop))
    if test.name.endswith(".evolve"):
        shutil.copytree(trained, "trained")
    for name, replacement in replacements.items():
        monkeypatch.setattr(coevoad, name, replacement)
    masks = np.stack([create_mask(DEFECT_BOX) > 0])
    namespace = test.globs | {"coevoad": coevoad, "detector": detector, "maps": masks / 2, "masks": masks}
    for example in test.examples:
        if example.want:
            assert repr(eval(example.source, namespace)) == example.want.strip()
        else:
            exec(example.source, namespace)
