"""Reads a file that its writer may change at any moment."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from coevoad.errors import format_error
from coevoad.station.frame_errors import FrameError

_MAX_FILE_BYTES = 2e9
_READ_ATTEMPTS = 3


class FileSignature(NamedTuple):
    """It changes when a file is written or replaced, even if the writer sets the modification time."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> FileSignature:
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @classmethod
    def from_columns(cls, size: int, times: str) -> FileSignature:
        return cls(size, *map(int, times.split()))

    def to_columns(self) -> tuple[int, str]:
        return self.size, f"{self.mtime_ns} {self.ctime_ns}"


@dataclass(frozen=True)
class Snapshot:
    """A file's content at one moment. `is_backlog` is True for a file that a listing found, and not a change event."""

    path: str
    signature: FileSignature
    inode: str
    content: bytes | FrameError = field(repr=False)
    acquired_ns: int
    is_backlog: bool


@dataclass(frozen=True)
class Deletion:
    path: str


@dataclass(frozen=True)
class MissedFile:
    """A file that was seen to exist, no earlier than `created_ns`, and was gone before it could be read."""

    path: str
    created_ns: int


def stat_path(path: str) -> os.stat_result | None:
    """Follow a link, unless it dangles. Return None if nothing is at `path`."""
    for follow_symlinks in (True, False):
        try:
            return os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116 - a Path for each file triples a scan.
        except OSError:
            continue
    return None


def read_signature(path: str) -> FileSignature | None:
    return FileSignature.from_stat(stat) if (stat := stat_path(path)) else None


def read_snapshot(path: str, is_backlog: bool = False) -> Snapshot | Deletion | None:
    """Return None if the file changed during each attempt: its next change event triggers another read."""
    for _ in range(_READ_ATTEMPTS):
        stat, content = _read_file(path)
        if stat is None:
            return Deletion(path)
        if content is not None:
            acquired_ns = min(time.time_ns(), stat.st_mtime_ns) if is_backlog else time.time_ns()
            return Snapshot(path, FileSignature.from_stat(stat), str(stat.st_ino), content, acquired_ns, is_backlog)
    return None


def _read_file(path: str) -> tuple[os.stat_result | None, bytes | FrameError | None]:
    """The content is None if the file was written meanwhile, since it may then mix two frames."""
    try:
        with Path(path).open("rb", buffering=0) as file:
            before = os.fstat(file.fileno())
            if before.st_size > _MAX_FILE_BYTES:
                return before, FrameError("unreadable", f"the file is over the limit of {_MAX_FILE_BYTES / 1e9:g} GB")
            content, after = file.readall(), os.fstat(file.fileno())
    except OSError as error:
        return stat_path(path), FrameError("unreadable", f"the file can't be read: {format_error(error)}")
    is_unchanged = (len(content), before.st_mtime_ns) == (after.st_size, after.st_mtime_ns)
    return after, content if is_unchanged else None
