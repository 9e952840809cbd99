"""Atomic and durable writes of files and directories."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, for a file or a directory, that is renamed to `path` if the block succeeds.

    With `durable`, the content is synced before the rename, so a power failure leaves the old or the new content.
    Content that has its own checksum and can be recomputed does not need that.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        if durable:
            for written_path in (*temporary_path.rglob("*"), temporary_path):
                _sync_path(written_path)
        backup_path = None
        if temporary_path.is_dir() and path.is_dir():
            # A rename can't replace a directory, so the old one is renamed first and deleted last.
            backup_path = path.rename(path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.previous"))
        temporary_path.replace(path)
        if durable:
            _sync_path(path.parent)
        if backup_path:
            shutil.rmtree(backup_path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def append_line(path: Path, line: bytes) -> None:
    """Append `line`, which includes its own separator, and sync the file."""
    with path.open("ab") as file:
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


def _sync_path(path: Path) -> None:
    is_windows = os.name == "nt"  # Windows can't sync a directory, and syncs a file only if it is open for writing.
    if path.is_symlink() or (is_windows and path.is_dir()):
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
