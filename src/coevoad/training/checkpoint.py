"""Checkpoints from which a killed run resumes, provided that its settings and inputs are unchanged."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from coevoad.errors import CoevoadError
from coevoad.hashing import DIGEST_PATTERN, compute_file_checksum
from coevoad.io.atomic import write_atomically, write_text_atomically
from coevoad.model.model import Model
from coevoad.model.serialization import validate_destination, write_model

_RUN_FILE_NAME = "run.json"


class StepState(NamedTuple):
    """`metadata` is any JSON value. `tensors` are on the CPU."""

    metadata: Any
    tensors: dict[str, Tensor]


class Checkpoint:
    """Stores named steps in `directory`. If that is None, it stores nothing."""

    def __init__(self, directory: Path | None = None, output_directory: Path | None = None) -> None:
        self._directory, self._output_directory = directory, output_directory

    def read_step(self, name: str) -> StepState | None:
        """Return None if the step is missing or corrupt."""
        if self._directory is None:
            return None
        path = self._directory / f"{name}.step"
        try:
            if (path / "checksum").read_text() != str(compute_file_checksum(path / "state")):
                return None
            with safetensors.safe_open(path / "state", "pt") as state:
                tensors = {key: state.get_tensor(key) for key in state.keys()}  # noqa: SIM118
                return StepState(json.loads(state.metadata()["notes"]), tensors)
        except OSError, ValueError:
            return None

    def write_step(self, name: str, metadata: object, tensors: dict[str, Tensor] | None = None) -> None:
        if self._directory is None:
            return
        copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in (tensors or {}).items()}
        with write_atomically(self._directory / f"{name}.step") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / "state").write_bytes(safetensors.torch.save(copies, {"notes": json.dumps(metadata)}))
            (temporary_path / "checksum").write_text(str(compute_file_checksum(temporary_path / "state")))

    def save_model(self, model: Model) -> Model:
        """Write `model` to the output directory, if there is one, and return it."""
        if self._output_directory is not None:
            self.write_step("saving", None)
            write_model(model, self._output_directory, overwrite=True)
        return model


@contextmanager
def open_checkpoint(
    output_directory: Path | None, input_hashes: dict[str, str], overwrite: bool
) -> Iterator[Checkpoint]:
    """Yield the checkpoint in OUTPUT_DIRECTORY.unfinished, which is removed if the block succeeds.

    `input_hashes` has a hash of each input of the run. Error messages show its keys.
    """
    if output_directory is None:
        yield Checkpoint()
        return
    output_directory = output_directory.resolve()
    directory = output_directory.with_name(f"{output_directory.name}.unfinished")
    checkpoint, run_file = Checkpoint(directory, output_directory), directory / _RUN_FILE_NAME
    # A run that was killed while it saved the model may overwrite what it had written.
    validate_destination(output_directory, overwrite or checkpoint.read_step("saving") is not None)
    if foreign_paths := _list_foreign_paths(directory):
        raise CoevoadError(
            f"{foreign_paths[0]} is not from an unfinished run: move it, or choose another output folder"
        )
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / "lock", timeout=0):
            stored_hashes = _read_input_hashes(run_file)
            if stored_hashes is None:
                write_text_atomically(run_file, json.dumps(input_hashes))
            elif changed_inputs := [name for name in input_hashes if stored_hashes.get(name) != input_hashes[name]]:
                raise CoevoadError(
                    f"{directory} contains an unfinished run that differs in its {' and '.join(changed_inputs)}: "
                    "repeat that run to finish it, or delete the folder"
                )
            yield checkpoint
    except Timeout as error:
        raise CoevoadError(f"another run is writing {output_directory}") from error
    except CoevoadError:
        # A checkpoint without steps would only make the next run, with the corrected input, fail the hash check.
        if not any(directory.glob("*.step")) and _read_input_hashes(run_file) == input_hashes:
            _remove_checkpoint(directory)
        raise
    _remove_checkpoint(directory)


def _list_checkpoint_paths(directory: Path) -> set[Path]:
    patterns = (_RUN_FILE_NAME, "lock", "*.step/", f".{DIGEST_PATTERN}.partial*", "*.step.*.previous/")
    return {path for pattern in patterns for path in directory.glob(pattern)}


def _list_foreign_paths(directory: Path) -> list[Path]:
    """Return the entries of `directory` that belong to no checkpoint, unless a run has already started there."""
    if not directory.exists() or (directory / _RUN_FILE_NAME).exists():
        return []
    return sorted(set(directory.iterdir()) - _list_checkpoint_paths(directory))


def _remove_checkpoint(directory: Path) -> None:
    for path in _list_checkpoint_paths(directory):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    if not any(directory.iterdir()):
        directory.rmdir()


def _read_input_hashes(run_file: Path) -> dict[str, str] | None:
    """Return None if `run_file` is missing, and no hashes if it is corrupt."""
    try:
        return json.loads(run_file.read_bytes()) if run_file.exists() else None
    except ValueError:
        return {}
