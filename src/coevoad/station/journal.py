"""The append-only file in an output directory from which an interrupted `detect --out` resumes.

Line 1 is a JSON object with the hashes of the run's model and inputs. Each later line is a CRC-32 and one JSON row.
"""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from coevoad.errors import CoevoadError
from coevoad.hashing import DIGEST_PATTERN
from coevoad.io.atomic import append_line, write_text_atomically
from coevoad.io.discovery import OUTPUT_IMAGE_DIRECTORIES, RUN_MARKER
from coevoad.io.manifest import OutputManifest
from coevoad.reports.inspection import REPORT_FILE_NAMES


class Journal:
    def __init__(self, output_directory: Path) -> None:
        self.manifest, self._path = OutputManifest(output_directory), output_directory / RUN_MARKER

    def read_rows(self, is_valid: Callable[[dict[str, Any]], bool] = lambda row: True) -> Iterator[dict[str, Any]]:
        """Yield the rows before the first that fails its checksum or `is_valid`, and truncate the file there."""
        with self._path.open("r+b") as file:
            valid_size = len(file.readline())
            for line in file:
                checksum, _, content = line.partition(b" ")
                if checksum != b"%08x" % zlib.crc32(content) or not is_valid(row := json.loads(content)):
                    break
                valid_size += len(line)
                yield row
            file.truncate(valid_size)

    def append_row(self, row: dict[str, Any]) -> None:
        content = json.dumps(row).encode() + b"\n"
        append_line(self._path, b"%08x %b" % (zlib.crc32(content), content))

    def start_run(self, run_hashes: dict[str, str]) -> None:
        """Delete the unmodified output files of any previous run, and write a new header."""
        # The empty header matches no run, so none resumes from the remaining files if the deletion is interrupted.
        write_text_atomically(self._path, "{}\n")
        self.manifest.delete_files((*REPORT_FILE_NAMES, *(f"{name}/" for name in OUTPUT_IMAGE_DIRECTORIES)))
        write_text_atomically(self._path, json.dumps(run_hashes) + "\n")

    def check_resumable(self, run_hashes: dict[str, str]) -> None:
        """Raise `CoevoadError` unless the header contains every value of `run_hashes`."""
        with self._path.open("rb") as file:
            header = file.readline()
        if changed_keys := [key for key, value in run_hashes.items() if value.encode() not in header]:
            raise CoevoadError(
                f"{self._path.parent} holds a run that differs in its {' and '.join(changed_keys)}: "
                "choose a new folder, or add --overwrite to replace that run"
            )


@contextmanager
def open_journal(
    output_directory: Path, run_hashes: dict[str, str], image_names: list[str], overwrite: bool
) -> Iterator[Journal]:
    """Lock `output_directory`, and resume its run or start a new one.

    Args:
        output_directory: It is created if it does not exist.
        run_hashes: The hashes that a previous run must match, keyed by their description in error messages.
        image_names: The relative paths of the overlays and masks that the run may write.
        overwrite: Whether to replace a previous run instead of resuming it.

    Raises:
        CoevoadError: The directory is locked, holds a different run, or has a user's file at an output path.
            No output file is then modified.
    """
    has_previous_run = (output_directory / RUN_MARKER).exists()
    if not has_previous_run:
        OutputManifest(output_directory).check_writable([*REPORT_FILE_NAMES, *OUTPUT_IMAGE_DIRECTORIES])
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output_directory / ".lock", timeout=0):
            journal = Journal(output_directory)
            if has_previous_run and not overwrite:
                journal.check_resumable(run_hashes)
            journal.manifest.check_writable([*REPORT_FILE_NAMES, *image_names])
            if overwrite or not has_previous_run:
                journal.start_run(run_hashes)
            _delete_temporary_files(output_directory)
            yield journal
    except Timeout as error:
        raise CoevoadError(f"another run is writing to {output_directory}") from error


def _delete_temporary_files(output_directory: Path) -> None:
    for directory in (output_directory, *(output_directory / name for name in OUTPUT_IMAGE_DIRECTORIES)):
        for temporary_path in directory.glob(f".{DIGEST_PATTERN}.partial*"):
            if temporary_path.is_file():
                temporary_path.unlink()
