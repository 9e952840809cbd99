"""A directory that a camera writes image files to. Each file is read as soon as it changes, and is never modified."""

import os
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from coevoad.errors import CoevoadError
from coevoad.io.paths import escape_surrogates
from coevoad.station.project import Project
from coevoad.station.sources.changes import Changes, walk_directories, watch_changes
from coevoad.station.sources.file_tracker import FileTracker
from coevoad.station.sources.snapshots import (
    Deletion,
    FileSignature,
    MissedFile,
    Snapshot,
    read_signature,
    read_snapshot,
)
from coevoad.station.spool import Spool

# Events can be lost, so the whole directory is listed at this interval, but for at most this fraction of the time.
_SCAN_INTERVAL_SECONDS, _SCAN_TIME_FRACTION = 20.0, 0.01
_RECHECK_INTERVAL_SECONDS = 1.0
_MAX_RENAME_NS, _CLOCK_TICK_NS = 100_000_000, 10_000_000
_MAX_QUEUED_BYTES = 256_000_000
_Item = Snapshot | Deletion | MissedFile


class DirectorySource:
    def __init__(self, directory: Path, project: Project, poll: bool) -> None:
        self._directory, self._project, self._poll = directory.resolve(), project, poll
        self.name = escape_surrogates(str(self._directory))

    def acquire_frames(self, spool: Spool, stop: threading.Event) -> None:
        """Reading has threads of its own, so that neither the project's disk nor its write lock delays it."""
        queue, needs_scan = _SnapshotQueue(stop), threading.Event()
        tracker = FileTracker(self._project, spool, self.name)
        with ThreadPoolExecutor(2) as executor:
            readers = [executor.submit(job, queue, needs_scan, stop) for job in (self._read_changes, self._scan_files)]
            try:
                while queue or not all(reader.done() for reader in readers):
                    if any(reader.done() for reader in readers):
                        stop.set()
                    match item := queue.pop_item():
                        case Snapshot():
                            tracker.handle_snapshot(item)
                        case Deletion():
                            tracker.handle_deletion(item)
                        case MissedFile():
                            tracker.handle_missed_file(item)
            finally:
                stop.set()
        try:
            for reader in readers:
                reader.result()
        except OSError as error:
            raise CoevoadError(f"{self.name} can't be watched: {error}") from error

    def reread_frame(self, path: str) -> bytes | None:
        snapshot = read_snapshot(path)
        return snapshot.content if isinstance(snapshot, Snapshot) and isinstance(snapshot.content, bytes) else None

    def _read_changes(self, queue: _SnapshotQueue, needs_scan: threading.Event, stop: threading.Event) -> None:
        missed_files: list[MissedFile] = []
        previous_start_ns = time.time_ns()
        for changes in watch_changes(self._directory, self._poll, stop):
            start_ns = time.time_ns()
            if changes is None:
                needs_scan.set()
                continue
            missing = {path for path in _sort_by_mtime(changes) if not queue.read_file(path)}
            created = {path for path, is_created in changes.items() if is_created}
            # A file that is created and deleted just as another appears was a temporary name of the latter. The
            # second event of a rename may come in the next batch.
            is_within_rename_interval = start_ns - previous_start_ns < _MAX_RENAME_NS
            newly_missed = [MissedFile(path, previous_start_ns - _CLOCK_TICK_NS) for path in sorted(created & missing)]
            if is_within_rename_interval and created - missing:
                missed_files, newly_missed = [], []
            for missed in missed_files + ([] if is_within_rename_interval else newly_missed):
                queue.put_item(missed)
            missed_files = newly_missed if is_within_rename_interval else []
            previous_start_ns = start_ns

    def _scan_files(self, queue: _SnapshotQueue, needs_scan: threading.Event, stop: threading.Event) -> None:
        next_scan_time, next_recheck_time = float("inf"), 0.0
        while not stop.wait(0.02):
            if needs_scan.is_set() or time.monotonic() >= next_scan_time:
                is_first = next_scan_time == float("inf")
                needs_scan.clear()
                start = time.monotonic()
                backlog = self._list_backlog()
                duration = time.monotonic() - start
                for path, signature in backlog:
                    if queue.wait_until_empty() and not queue.read_file(path, is_backlog=True) and is_first:
                        queue.put_item(MissedFile(path, signature.ctime_ns))
                next_scan_time = time.monotonic() + max(_SCAN_INTERVAL_SECONDS, duration / _SCAN_TIME_FRACTION)
            if time.monotonic() >= next_recheck_time:
                os.scandir(self._directory).close()  # Raises if a network share is disconnected.
                for path in self._list_incomplete_files():  # A memory-mapped write causes no event.
                    if queue.wait_until_empty():
                        queue.read_file(path, is_backlog=True)
                next_recheck_time = time.monotonic() + _RECHECK_INTERVAL_SECONDS

    def _list_backlog(self) -> list[tuple[str, FileSignature]]:
        """Return the files that differ from their recorded state, oldest first."""
        backlog = []
        for _, paths in walk_directories(str(self._directory)):
            for path in paths:
                signature = read_signature(path)
                state_rows = self._project.query("SELECT size, times FROM files WHERE path = ?", os.fsencode(path))
                if signature and not (state_rows and tuple(state_rows[0]) == signature.to_columns()):
                    backlog.append((path, signature))
        return sorted(backlog, key=lambda item: (item[1].mtime_ns, item[0]))

    def _list_incomplete_files(self) -> list[str]:
        rows = self._project.query(
            "SELECT path FROM spool CROSS JOIN files USING (path) "
            "WHERE due > ? AND completeness != 'complete' AND NOT is_deleted",
            time.monotonic(),
        )
        return [os.fsdecode(row["path"]) for row in rows]


class _SnapshotQueue:
    """A bounded queue in memory. A file is read and queued under one lock, so its snapshots stay in order."""

    def __init__(self, stop: threading.Event) -> None:
        self._items: deque[_Item] = deque()
        self._byte_count, self._stop = 0, stop
        self._condition, self._read_lock = threading.Condition(), threading.RLock()

    def __len__(self) -> int:
        return len(self._items)

    def read_file(self, path: str, is_backlog: bool = False) -> bool:
        """Queue a snapshot of `path`, and return False if the file is gone."""
        with self._read_lock:
            if snapshot := read_snapshot(path, is_backlog):
                self.put_item(snapshot)
        return not isinstance(snapshot, Deletion)

    def put_item(self, item: _Item) -> None:
        with self._read_lock, self._condition:
            while self._byte_count > _MAX_QUEUED_BYTES and not self._stop.is_set():
                self._condition.wait(0.05)
            self._items.append(item)
            self._byte_count += _get_size(item)
            self._condition.notify_all()

    def pop_item(self) -> _Item | None:
        with self._condition:
            if not self._condition.wait_for(lambda: self._items, 0.05):
                return None
            item = self._items.popleft()
            self._byte_count -= _get_size(item)
            self._condition.notify_all()
            return item

    def wait_until_empty(self) -> bool:
        """Give priority to change events. Return False if the watch has stopped."""
        with self._condition:
            while self._items and not self._stop.is_set():
                self._condition.wait(0.05)
        return not self._stop.is_set()


def _get_size(item: _Item) -> int:
    return len(item.content) if isinstance(item, Snapshot) and isinstance(item.content, bytes) else 0


def _sort_by_mtime(changes: Changes) -> list[str]:
    if len(changes) < 2:
        return list(changes)
    return sorted(changes, key=lambda path: ((read_signature(path) or FileSignature(0, 0, 0)).mtime_ns, path))
