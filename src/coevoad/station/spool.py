"""The queue on disk between acquisition and inference. A frame leaves it in the transaction that records it."""

import os
import time
from dataclasses import dataclass

from coevoad.errors import ImageError
from coevoad.station.frame_errors import FrameError
from coevoad.station.image_store import compute_sha256
from coevoad.station.project import Project

DEFAULT_SPOOL_GB = 2.0
_MAX_ATTEMPTS = 3  # Without a limit, a frame that crashes the process would stop the line at every restart.


@dataclass(frozen=True)
class SpooledFrame:
    """`content` is None if it exceeded the spool's size limit, or if its copy is corrupt."""

    number: int
    source: str
    path: str
    sha256: str | None
    content: bytes | ImageError | None
    is_renamed: bool


class Spool:
    """Only the process that holds the project's watch lock opens it. `due` is a time of `time.monotonic`."""

    def __init__(self, project: Project, max_bytes: float) -> None:
        self._project, self._max_bytes, self._directory = project, max_bytes, project.directory / "spool"
        self._claimed_number: int | None = None
        with project.transaction():
            self._directory.mkdir(exist_ok=True)
            names = {str(row["frame"]) for row in project.query("SELECT frame FROM spool WHERE bytes > 0")}
            for path in self._directory.iterdir():
                if path.name not in names:  # A process was killed between the file write and its commit.
                    path.unlink()
            # The monotonic clock has restarted, and a writer may have continued, so each delay restarts.
            project.query("UPDATE spool SET due = ? + delay", time.monotonic())

    def add_frame(
        self,
        source: str,
        path: str,
        content: bytes | ImageError,
        acquired_ns: int,
        delay: float = 0.0,
        is_renamed: bool = False,
    ) -> int:
        """Queue a frame, or the error that replaces it, and return its number.

        Frames are claimed in the order of `acquired_ns`, each no sooner than `delay` seconds from now. Until then,
        its source may still replace it. Past `max_bytes` only the frame's hash is queued.
        """
        with self._project.transaction():
            ((used_bytes,),) = self._project.query("SELECT total(bytes) FROM spool WHERE bytes > 0")
            stored = content if isinstance(content, bytes) and used_bytes + len(content) <= self._max_bytes else b""
            ((number,),) = self._project.query(
                "INSERT INTO spool (source, path, sha256, bytes, acquired_ns, delay, due, is_renamed) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?) RETURNING frame",
                *(source, os.fsencode(path), compute_sha256(content) if isinstance(content, bytes) else None),
                *(len(stored), acquired_ns, delay, time.monotonic() + delay, is_renamed),
            )
            if isinstance(content, ImageError):
                self.update_frame(number, delay, content)
            elif stored:  # It is not synced: after a power failure, the hash detects a corrupt copy.
                (self._directory / str(number)).write_bytes(stored)
        return number

    def update_frame(self, number: int | None, delay: float, error: ImageError | None = None) -> None:
        """Make a queued frame due in `delay` seconds and, with `error`, record that instead of inspecting it."""
        statement = "UPDATE spool SET delay = ?, due = ? WHERE frame = ?"
        self._project.query(statement, delay, time.monotonic() + delay, number)
        if error is not None:
            cause = error.cause if isinstance(error, FrameError) else None
            self._project.query("UPDATE spool SET cause = ?, error = ? WHERE frame = ?", cause, str(error), number)

    def contains_frame(self, number: int | None) -> bool:
        return bool(self._project.query("SELECT 1 FROM spool WHERE frame = ?", number))

    def withdraw_frame(self, number: int | None) -> int | None:
        """Remove a frame and return its `acquired_ns`. Return None if it is already claimed or recorded."""
        with self._project.transaction():
            return None if number == self._claimed_number else self.remove_frame(number)

    def remove_frame(self, number: int | None) -> int | None:
        with self._project.transaction():
            if not (rows := self._project.query("DELETE FROM spool WHERE frame = ? RETURNING acquired_ns", number)):
                return None
            self._project.call_after_commit(lambda: (self._directory / str(number)).unlink(missing_ok=True))
        return rows[0]["acquired_ns"]

    def claim_frame(self) -> SpooledFrame | None:
        """Return the oldest frame that is due, if there is one."""
        statement = "SELECT * FROM spool WHERE due <= ? ORDER BY acquired_ns, frame LIMIT 1"
        if not self._project.query(statement, time.monotonic()):
            return None
        with self._project.transaction():  # The write lock excludes `withdraw_frame`.
            if not (rows := self._project.query(statement, time.monotonic())):
                return None
            (row,) = rows
            self._claimed_number = row["frame"]
            self._project.query("UPDATE spool SET attempt_count = attempt_count + 1 WHERE frame = ?", row["frame"])
        content: bytes | ImageError | None
        if row["error"] is not None:
            content = FrameError(row["cause"], row["error"]) if row["cause"] else ImageError(row["error"])
        elif row["attempt_count"] >= _MAX_ATTEMPTS:
            content = FrameError("unreadable", f"the watch stopped {_MAX_ATTEMPTS} times while it inspected this frame")
        else:
            content = self._read_content(row["frame"], row["sha256"])
        path = os.fsdecode(row["path"])
        return SpooledFrame(row["frame"], row["source"], path, row["sha256"], content, bool(row["is_renamed"]))

    def _read_content(self, number: int, sha256: str) -> bytes | None:
        path = self._directory / str(number)
        with self._project.translate_errors():
            content = path.read_bytes() if path.exists() else b""
        return content if compute_sha256(content) == sha256 else None
