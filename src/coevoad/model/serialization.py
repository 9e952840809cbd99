"""Reads and writes a model's directory: model.json, rules.json, weights.safetensors and history.json."""

import json
import logging
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch

from coevoad.errors import CoevoadError, format_error
from coevoad.hashing import hash_bytes, hash_file
from coevoad.io.atomic import write_atomically, write_text_atomically
from coevoad.model.config import ModelConfig
from coevoad.model.migrations import migrate_config
from coevoad.model.migrations.tensor_keys import migrate_tensor_keys
from coevoad.model.model import Model
from coevoad.rules.routing import PromptRegistry

BUILTIN_DIRECTORY = Path(__file__).parents[1] / "builtin"
BUILTIN_NAMES = ("default", "fast")
_CONFIG, _RULES, _WEIGHTS, _HISTORY = "model.json", "rules.json", "weights.safetensors", "history.json"
ModelSource = str | os.PathLike[str] | Model
logger = logging.getLogger(__name__)


def read_model(source: ModelSource) -> Model:
    """`source` is a built-in name, a model's directory, or a zip file of one."""
    if isinstance(source, Model):
        return source
    path = _locate_model(source)
    with _report_file_errors(path / _CONFIG):
        directory: Any = path if path.is_dir() else zipfile.Path(path)
        config, digests = _read_config(directory)
    with _report_file_errors(path / _RULES):
        rules = _read_rules(directory)
    with _report_file_errors(path / _WEIGHTS):
        weights = (directory / _WEIGHTS).read_bytes()
        if hash_bytes(weights) != digests.get(_WEIGHTS):
            raise ValueError("the file is damaged or belongs to another model; copy it again")
    with _report_file_errors(path / _HISTORY):
        history = (directory / _HISTORY).read_bytes().decode() if _has_model_history(directory) else None
    return Model.from_tensors(config, rules, migrate_tensor_keys(safetensors.torch.load(weights)), history)


def serialize_model(model: Model) -> dict[str, bytes]:
    files = {_RULES: _format_rules(model).encode(), _WEIGHTS: safetensors.torch.save(model.to_tensors())}
    if model.history:
        files[_HISTORY] = model.history.encode()
    digests = {name: hash_bytes(content) for name, content in files.items()}
    return files | {_CONFIG: _format_config(model, digests).encode()}


def write_model(model: Model, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    directory, files = Path(path).resolve(), serialize_model(model)
    validate_destination(directory, overwrite, with_history=_HISTORY in files)
    with write_atomically(directory) as temporary_directory:
        if (directory / _CONFIG).exists():
            shutil.copytree(directory, temporary_directory, symlinks=True)  # The user's other files stay.
            _back_up_edited_rules(temporary_directory, model)
            if _has_model_history(temporary_directory):
                (temporary_directory / _HISTORY).unlink()
        temporary_directory.mkdir(exist_ok=True)
        for name, content in files.items():
            (temporary_directory / name).unlink(missing_ok=True)
            (temporary_directory / name).write_bytes(content)


def save_edit(model: Model, source: str, output_directory: Path | None, overwrite: bool) -> None:
    """Store changed rules or thresholds, in a new model or in the directory `source`."""
    directory = Path(source)
    if output_directory is not None:
        write_model(model, output_directory, overwrite)
    elif source in BUILTIN_NAMES or not directory.is_dir():
        raise CoevoadError(f"{source} can't be changed in place: add --out FOLDER to save a changed copy")
    else:
        _, digests = _read_config(directory)
        if model.rules != _read_rules(directory):
            write_text_atomically(directory / _RULES, _format_rules(model))
            digests[_RULES] = hash_file(directory / _RULES)
        write_text_atomically(directory / _CONFIG, _format_config(model, digests))


def validate_destination(directory: Path, overwrite: bool, with_history: bool = False) -> None:
    """Raise unless `directory` is empty, or holds a model that `overwrite` allows to replace."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    try:
        _, digests = _read_config(directory)
    except (OSError, ValueError) as error:
        raise CoevoadError(f"{directory} exists and is not a model of coevoad: choose a new folder") from error
    if not overwrite:
        raise CoevoadError(f"{directory} already holds a model: choose a new folder, or add --overwrite")
    if (directory / _WEIGHTS).exists() and hash_file(directory / _WEIGHTS) != digests.get(_WEIGHTS):
        raise CoevoadError(f"{directory / _WEIGHTS} is not this model's: move it, or choose a new folder")
    if with_history and (directory / _HISTORY).exists() and not _has_model_history(directory):
        raise CoevoadError(f"{directory / _HISTORY} is not this model's: move it, or choose a new folder")


def _locate_model(source: str | os.PathLike[str]) -> Path:
    path = Path(source)
    if source in BUILTIN_NAMES:
        if (path / _CONFIG).exists() and path.resolve().parent != BUILTIN_DIRECTORY:
            raise CoevoadError(
                f"{source} is a built-in model and also a folder here: write ./{source}, or rename the folder"
            )
        return BUILTIN_DIRECTORY / source
    if not path.exists():
        raise CoevoadError(f"no model {str(source)!r}: give a model's folder, or one of: {', '.join(BUILTIN_NAMES)}")
    return path


@contextmanager
def _report_file_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise CoevoadError(f"{file}: {format_error(error)}") from error


def _read_config(directory: Any) -> tuple[ModelConfig, dict[str, str]]:
    """Return the configuration, and the hash of each other file as it was written."""
    stored = migrate_config(_read_json(directory / _CONFIG))
    digests = stored.pop("digests", None)
    config = ModelConfig.model_validate(stored)
    if not isinstance(digests, dict):
        raise ValueError("'digests' is missing")
    return config, digests


def _read_rules(directory: Any) -> PromptRegistry:
    return PromptRegistry.model_validate(_read_json(directory / _RULES))


def _has_model_history(directory: Any) -> bool:
    """A user may keep a file of that name beside a model that has none."""
    if not (directory / _HISTORY).exists():
        return False
    content, (_, digests) = (directory / _HISTORY).read_bytes(), _read_config(directory)
    if _HISTORY in digests:
        return hash_bytes(content) == digests[_HISTORY]
    return content.startswith(b'{"seed": ') and b'"held_out_by_policy"' in content  # Format 1 kept no digest of it.


def _back_up_edited_rules(directory: Path, model: Model) -> None:
    """Rename a rules.json that the user has edited, unless `model` has the same rules."""
    path, (_, digests) = directory / _RULES, _read_config(directory)
    if not path.exists() or hash_file(path) == digests.get(_RULES):
        return
    try:
        is_unchanged = _read_rules(directory) == model.rules
    except ValueError:
        is_unchanged = False
    if not is_unchanged:
        backup = path.rename(directory / f"rules.{hash_file(path)[:8]}.json")
        logger.warning("The earlier %s may hold edits of yours, and is kept as %s.", _RULES, backup.name)


def _read_json(path: Any) -> dict[str, Any]:
    def reject_duplicate_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in items]
        if duplicates := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"{duplicates[0]!r} is given twice")
        return dict(items)

    content = json.loads(path.read_bytes(), object_pairs_hook=reject_duplicate_keys)
    if not isinstance(content, dict):
        raise ValueError("expected a JSON object")
    return content


def _format_rules(model: Model) -> str:
    return model.rules.model_dump_json(indent=2) + "\n"


def _format_config(model: Model, digests: dict[str, str]) -> str:
    return json.dumps(model.config.model_dump(mode="json") | {"digests": digests}, indent=2, ensure_ascii=False) + "\n"
