"""Decides which snapshots of a directory's files are one frame, and gives each frame one entry in the spool."""

import os
import time
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from coevoad.errors import ImageError
from coevoad.io.completeness import Completeness, WriteProgress, assess_completeness
from coevoad.io.opening import check_suffix
from coevoad.station.frame_errors import FrameError
from coevoad.station.image_store import compute_sha256
from coevoad.station.project import Project
from coevoad.station.sources.snapshots import Deletion, FileSignature, MissedFile, Snapshot, stat_path
from coevoad.station.spool import Spool

# How long a frame waits in the spool: for a rename, for more bytes if some may follow, and for missing bytes.
RENAME_TIMEOUT_SECONDS = 0.3
UNCERTAIN_FILE_TIMEOUT_SECONDS = 2.0
INCOMPLETE_FILE_TIMEOUT_SECONDS = 30.0
_MIN_REWRITE_INTERVAL_NS = 100_000_000  # A file server may set the time again when the writer closes the file.
_MIN_HEADER_BYTES, _MAX_HEADER_BYTES = 64, 4096
_MAX_CACHED_FILES, _MAX_CACHED_BYTES = 256, 128_000_000
_MIN_STALE_BYTES, _MIN_CHANGED_FRACTION = 1024, 0.25


@dataclass(frozen=True)
class _FileState:
    """A row of the table `files`. `frame` is the number of the file's latest entry in the spool."""

    path: str
    signature: FileSignature
    sha256: str | None
    inode: str | None
    completeness: Completeness
    written_size: int
    prefix_sha256: str | None
    write_count: int
    is_deleted: bool = False
    frame: int | None = None

    def is_continued_by(self, content: bytes) -> bool:
        return len(content) >= self.written_size and self.prefix_sha256 == _hash_prefix(
            content, self.written_size, self.completeness
        )


class FileTracker:
    """A file's state and its spool entry change in one transaction, so a kill neither loses nor repeats a frame."""

    def __init__(self, project: Project, spool: Spool, source: str) -> None:
        self._project, self._spool, self._source = project, spool, source
        self._previous_contents: dict[str, bytes] = {}

    def handle_snapshot(self, snapshot: Snapshot) -> None:
        content = snapshot.content if isinstance(snapshot.content, bytes) else b""
        sha256 = compute_sha256(content) if isinstance(snapshot.content, bytes) else None
        known = self._find_state(snapshot.path)
        if known and self._is_known_write(known, snapshot, sha256):
            if sha256 == known.sha256 and (known.signature != snapshot.signature or known.is_deleted):
                write_count = known.write_count + _is_timestamp_update(known, snapshot)
                known = replace(known, signature=snapshot.signature, inode=snapshot.inode, write_count=write_count)
                self._save_state(replace(known, is_deleted=False))
            return
        progress, error = self._assess_snapshot(snapshot, content)
        prefix_sha256 = _hash_prefix(content, progress.written_size, progress.completeness)
        state = _FileState(
            *(snapshot.path, snapshot.signature, sha256, snapshot.inode),
            *(progress.completeness, progress.written_size, prefix_sha256, known.write_count + 1 if known else 1),
        )
        earlier: _FileState | None
        with self._project.transaction():
            if known and not known.is_deleted and known.sha256 != sha256 and known.is_continued_by(content):
                earlier, state = known, replace(state, write_count=known.write_count)
            else:
                if known and not known.is_deleted:
                    self._end_frame(known, FrameError("overwritten", "the file was overwritten before it was complete"))
                earlier = self._take_renamed_state(state, content)
            self._save_state(replace(state, frame=self._queue_frame(snapshot, state, earlier, error or content)))

    def handle_deletion(self, deletion: Deletion) -> None:
        self._previous_contents.pop(deletion.path, None)
        if (known := self._find_state(deletion.path)) and not known.is_deleted:
            with self._project.transaction():
                self._end_frame(known, FrameError("deleted", "the file was deleted before it was complete"))
                self._save_state(replace(known, is_deleted=True))

    def handle_missed_file(self, missed: MissedFile) -> None:
        known = self._find_state(missed.path)
        if not (known and known.signature.ctime_ns >= missed.created_ns):  # Otherwise another thread has read it.
            error = FrameError("deleted", "the file was deleted before it could be read")
            self._spool.add_frame(self._source, missed.path, error, time.time_ns())

    def _is_known_write(self, known: _FileState, snapshot: Snapshot, sha256: str | None) -> bool:
        """Return whether `snapshot` shows nothing that was written since `known`."""
        if sha256 is None:  # Unreadable. While its error is pending, its writer may simply hold a lock.
            is_pending = known.sha256 is None and self._spool.contains_frame(known.frame)
            return known.signature[:2] == snapshot.signature[:2] or is_pending
        if sha256 != known.sha256:
            return False
        if known.signature == snapshot.signature:
            return True
        if known.is_deleted or known.completeness == "incomplete":
            return not known.is_deleted
        # A frozen camera writes the same bytes again. For a name in its first use, that can't be told from a touch.
        is_reused = known.write_count > 1 or known.inode not in (None, snapshot.inode)
        return not (is_reused and _is_timestamp_update(known, snapshot))

    def _assess_snapshot(self, snapshot: Snapshot, content: bytes) -> tuple[WriteProgress, ImageError | None]:
        """Return the progress, and the error to record unless a later snapshot replaces this one."""
        if isinstance(snapshot.content, FrameError):
            return WriteProgress("incomplete", 0), snapshot.content
        try:
            check_suffix(Path(snapshot.path))
        except ImageError as error:
            return WriteProgress("uncertain", len(content.rstrip(b"\0"))), error
        progress = assess_completeness(content)
        if progress.completeness != "incomplete":
            previous_content = self._previous_contents.get(snapshot.path, b"")
            if (stale_offset := _find_stale_offset(content, previous_content, progress.data_end)) is None:
                self._cache_content(snapshot.path, content)
                return progress, None
            progress = WriteProgress("incomplete", stale_offset)
        return progress, FrameError(
            "incomplete",
            f"the file is incomplete, or not an image: it stayed at {progress.written_size} written bytes "
            f"for {INCOMPLETE_FILE_TIMEOUT_SECONDS:g} s",
        )

    def _queue_frame(
        self, snapshot: Snapshot, state: _FileState, earlier: _FileState | None, content: bytes | ImageError
    ) -> int | None:
        """`earlier` is the same frame's previous state. Its entry is replaced, unless it is already recorded."""
        acquired_ns = self._spool.withdraw_frame(earlier.frame) if earlier else None
        is_renamed = False
        if earlier and acquired_ns is None:
            is_renamed = Path(earlier.path).name != Path(state.path).name
            if not is_renamed and _is_record_final(earlier, state, snapshot):
                return None
        delay = {
            "complete": RENAME_TIMEOUT_SECONDS,
            "uncertain": UNCERTAIN_FILE_TIMEOUT_SECONDS,
            "incomplete": INCOMPLETE_FILE_TIMEOUT_SECONDS,
        }[state.completeness]
        acquired_ns = snapshot.acquired_ns if acquired_ns is None else acquired_ns
        return self._spool.add_frame(self._source, state.path, content, acquired_ns, delay, is_renamed)

    def _end_frame(self, state: _FileState, error: FrameError) -> None:
        """No more bytes can follow under this name, though the file may reappear under another."""
        if state.completeness != "complete":
            is_lost = state.completeness == "incomplete"
            self._spool.update_frame(state.frame, RENAME_TIMEOUT_SECONDS, error if is_lost else None)

    def _take_renamed_state(self, state: _FileState, content: bytes) -> _FileState | None:
        """Find this file's state under an earlier name. Inodes are reused, so the content must match too."""
        for earlier in self._select_states("inode = ? AND path != ?", state.inode, os.fsencode(state.path)):
            is_same_write = earlier.completeness != "complete" or earlier.signature[:2] == state.signature[:2]
            stat = stat_path(earlier.path)
            if stat and str(stat.st_ino) == state.inode:
                continue  # A link is a frame of its own.
            self._save_state(replace(earlier, inode=None))
            if is_same_write and earlier.is_continued_by(content):
                self._save_state(replace(earlier, inode=None, frame=None, is_deleted=True))
                return earlier
        return None

    def _cache_content(self, path: str, content: bytes) -> None:
        cache = self._previous_contents
        cache.pop(path, None)
        cache[path] = content
        while len(cache) > _MAX_CACHED_FILES or (len(cache) > 1 and sum(map(len, cache.values())) > _MAX_CACHED_BYTES):
            del cache[next(iter(cache))]

    def _find_state(self, path: str) -> _FileState | None:
        return next(iter(self._select_states("path = ?", os.fsencode(path))), None)

    def _select_states(self, condition: str, *values: object) -> list[_FileState]:
        return [
            _FileState(os.fsdecode(row["path"]), FileSignature.from_columns(row["size"], row["times"]), *row[3:])
            for row in self._project.query(f"SELECT * FROM files WHERE {condition}", *values)
        ]

    def _save_state(self, state: _FileState) -> None:
        self._project.query(
            "REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(os.fsencode(state.path), *state.signature.to_columns(), state.sha256, state.inode, state.completeness),
            *(state.written_size, state.prefix_sha256, state.write_count, state.is_deleted, state.frame),
        )


def _is_timestamp_update(known: _FileState, snapshot: Snapshot) -> bool:
    """A write sets the modification time to the present, unlike a copy that restores an older one."""
    mtime_ns = snapshot.signature.mtime_ns
    is_present = mtime_ns > snapshot.signature.ctime_ns - _MIN_REWRITE_INTERVAL_NS
    return not snapshot.is_backlog and is_present and mtime_ns > known.signature.mtime_ns + _MIN_REWRITE_INTERVAL_NS


def _is_record_final(earlier: _FileState, state: _FileState, snapshot: Snapshot) -> bool:
    """Return whether the record of `earlier` also covers `state`. If uncertain, return False, so no frame is lost."""
    if earlier.completeness == "complete" or earlier.sha256 == state.sha256:
        return True
    if earlier.completeness == "uncertain" or isinstance(snapshot.content, FrameError):
        return False
    # Other frames may share a header or a flat background, but not sensor noise.
    end = earlier.written_size
    return end > 2 * _MAX_HEADER_BYTES and _is_noisy(snapshot.content[end - _MAX_HEADER_BYTES : end])


def _hash_prefix(content: bytes, written_size: int, completeness: Completeness) -> str:
    """A writer may fill in its header last, so an incomplete file's header doesn't count."""
    start = 0
    if completeness == "incomplete":
        is_tiff = content.startswith((b"II", b"MM"))
        start = max(_MAX_HEADER_BYTES, written_size // 2) if is_tiff else _MIN_HEADER_BYTES
    return compute_sha256(content[start:written_size])


def _find_stale_offset(content: bytes, previous_content: bytes, data_end: int) -> int | None:
    """Return where the previous frame's bytes start, in a file that is being overwritten without truncation."""
    if len(content) != len(previous_content) or data_end < _MIN_STALE_BYTES:
        return None
    if content[data_end - _MIN_STALE_BYTES : data_end] != previous_content[data_end - _MIN_STALE_BYTES : data_end]:
        return None
    is_changed = np.frombuffer(content, np.uint8, data_end) != np.frombuffer(previous_content, np.uint8, data_end)
    offset = data_end - int(is_changed[::-1].argmax())
    # Two exposures differ in most bytes. A saturated background or a printed banner is equal in both, but not noisy.
    is_stale = is_changed[:offset].mean() > _MIN_CHANGED_FRACTION and _is_noisy(content[offset:data_end][:65536])
    return offset if is_stale else None


def _is_noisy(data: bytes) -> bool:
    return len(zlib.compress(data, 1)) > len(data) / 4
