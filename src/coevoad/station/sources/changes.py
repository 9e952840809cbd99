"""Reports the image files that change under a directory, from the operating system's events or by polling."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import watchfiles
from watchfiles._rust_notify import WatchfilesRustInternalError

from coevoad.io.discovery import has_image_suffix, is_excluded, is_image_entry, scan_directory
from coevoad.io.paths import escape_surrogates
from coevoad.station.sources.snapshots import FileSignature, read_signature

# For each changed path, whether it was created. A deleted path is a change too.
Changes = dict[str, bool]
_EVENT_STEP_MS, _EVENT_BATCH_MS = 5, 20
_POLL_INTERVAL_SECONDS, _SWEEP_SECONDS = 0.04, 0.002
_RECENT_PATH_COUNT = 32
_TIMESTAMP_RESOLUTION_SECONDS = 2.0  # That of FAT, the coarsest.
logger = logging.getLogger(__name__)


def walk_directories(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory with its images. One that can't be listed is yielded as an image, to get an error record."""
    if (real_path := os.path.realpath(directory)) in ancestors:  # A symbolic link forms a cycle.
        return
    try:
        images, subdirectories = scan_directory(directory)
    except FileNotFoundError:
        return
    except OSError:
        yield directory, [directory]
        return
    yield directory, [entry.path for entry in images]
    for entry in subdirectories:
        yield from walk_directories(entry.path, (*ancestors, real_path))


def watch_changes(root: Path, poll: bool, stop: threading.Event) -> Iterator[Changes | None]:
    """Yield batches, also empty ones. None means that earlier changes are unknown, and asks for a full listing."""
    if not poll:
        try:
            yield from _read_events(root, stop)
        except (WatchfilesRustInternalError, UnicodeError) as error:  # watchfiles takes only names in UTF-8.
            logger.warning("Polling %s from now on: %s", escape_surrogates(str(root)), escape_surrogates(str(error)))
    if not stop.is_set():
        poller = _Poller(str(root))
        yield None
        while not stop.wait(_POLL_INTERVAL_SECONDS):
            yield poller.poll_changes()


def _read_events(root: Path, stop: threading.Event) -> Iterator[Changes | None]:
    batches = watchfiles.watch(
        root,
        watch_filter=None,
        debounce=_EVENT_BATCH_MS,
        step=_EVENT_STEP_MS,
        stop_event=stop,
        rust_timeout=_EVENT_BATCH_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    for index, events in enumerate(batches):
        if index == 0:  # The listing follows the start of watching, so that no file falls between the two.
            yield None
        created = {name for change, name in events if change == watchfiles.Change.added}
        changes: Changes = {}
        for name in {name for _, name in events}:
            if is_excluded(root, path := Path(name)):
                continue
            if path.is_dir():
                if name in created:
                    changes |= {image: True for _, images in walk_directories(name) for image in images}
            elif is_image_entry(path) or (has_image_suffix(name) and not path.exists()):
                changes[name] = changes.get(name) or name in created
        yield changes


class _Poller:
    """Each poll checks the recently changed paths and a slice of the others, and lists only changed directories."""

    def __init__(self, root: str) -> None:
        self._signatures: dict[str, FileSignature | None] = {}
        self._images: dict[str, set[str]] = {}
        self._relist_times: dict[str, float] = {}
        self._file_sweep: deque[str] = deque()
        self._directory_sweep: deque[str] = deque()
        self._add_tree(root, {})
        paths_by_mtime = sorted(self._signatures, key=lambda path: (self._signatures[path] or (0, 0))[1])
        self._root, self._recent = root, dict.fromkeys(paths_by_mtime[-_RECENT_PATH_COUNT:])

    def poll_changes(self) -> Changes:
        changes: Changes = {}
        for path in {self._root, *self._recent}:
            self._check_path(path, changes)
        for sweep, paths in ((self._directory_sweep, self._images), (self._file_sweep, self._signatures)):
            if not sweep:
                sweep.extend(paths)
            deadline = time.monotonic() + _SWEEP_SECONDS
            while sweep and time.monotonic() < deadline:
                self._check_path(sweep.popleft(), changes)
        # A file that is created within the timestamp resolution of a listing leaves its directory's signature as is.
        for directory in [path for path, due in self._relist_times.items() if due <= time.monotonic()]:
            del self._relist_times[directory]
            self._list_directory(directory, changes)
        return changes

    def _check_path(self, path: str, changes: Changes) -> None:
        if path not in self._signatures or (signature := read_signature(path)) == self._signatures[path]:
            return
        self._signatures[path] = signature
        self._mark_recent(path)
        if path in self._images:
            self._relist_times.setdefault(path, time.monotonic() + _TIMESTAMP_RESOLUTION_SECONDS)
            self._list_directory(path, changes)
        else:
            changes.setdefault(path, False)

    def _list_directory(self, directory: str, changes: Changes) -> None:
        try:
            entries, subdirectories = scan_directory(directory)
        except OSError:
            entries, subdirectories = [], []
        images, previous_images = {entry.path for entry in entries}, self._images.get(directory, set())
        for path in previous_images - images:
            self._signatures.pop(path, None)
            changes[path] = False
        for path in images - previous_images:
            self._signatures[path], changes[path] = read_signature(path), True
            self._mark_recent(path)
        self._images[directory] = images
        if directory != self._root and self._signatures.get(directory) is None:
            self._signatures.pop(directory, None)
            del self._images[directory]
        for entry in subdirectories:
            if entry.path not in self._images:
                self._add_tree(entry.path, changes)
                self._mark_recent(entry.path)

    def _add_tree(self, root: str, changes: Changes) -> None:
        """A directory's signature stays unknown, so that the next poll lists what was created during the walk."""
        for directory, images in walk_directories(root):
            self._images[directory] = set(images) - {directory}
            self._signatures |= {path: read_signature(path) for path in images} | {directory: FileSignature(0, 0, 0)}
            changes |= dict.fromkeys(images, True)

    def _mark_recent(self, path: str) -> None:
        self._recent.pop(path, None)
        self._recent[path] = None
        if len(self._recent) > _RECENT_PATH_COUNT:
            del self._recent[next(iter(self._recent))]
