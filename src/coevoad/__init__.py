"""Zero-shot visual inspection. Public names are imported on first access, so `import coevoad` does not load torch."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coevoad import metrics as metrics
    from coevoad.adaptation.samples import Defect as Defect
    from coevoad.datasets.dataset import read_dataset as read_dataset
    from coevoad.demo import run_demo as run_demo
    from coevoad.detector import Detector as Detector
    from coevoad.detector import load as load
    from coevoad.errors import CoevoadError as CoevoadError
    from coevoad.errors import ImageError as ImageError
    from coevoad.evaluation.evaluate import evaluate as evaluate
    from coevoad.evaluation.study import study as study
    from coevoad.inference.results import Result as Result
    from coevoad.onnx_export.file import export as export
    from coevoad.station.batch import detect_files as detect_files
    from coevoad.station.history import history as history
    from coevoad.station.watch import watch as watch
    from coevoad.training.evolve import evolve as evolve
    from coevoad.training.train import train as train

__version__ = "0.1.0"

# Each library reads its variable once, at initialization, so both must be set before any import can load them.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

_DEFINING_MODULES = {
    "CoevoadError": "errors",
    "Defect": "adaptation.samples",
    "Detector": "detector",
    "ImageError": "errors",
    "Result": "inference.results",
    "detect_files": "station.batch",
    "evaluate": "evaluation.evaluate",
    "evolve": "training.evolve",
    "export": "onnx_export.file",
    "history": "station.history",
    "load": "detector",
    "read_dataset": "datasets.dataset",
    "run_demo": "demo",
    "study": "evaluation.study",
    "train": "training.train",
    "watch": "station.watch",
}
__all__ = [*_DEFINING_MODULES, "metrics"]


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return importlib.import_module("coevoad.metrics")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'coevoad' has no attribute {name!r}")
    return getattr(importlib.import_module(f"coevoad.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
