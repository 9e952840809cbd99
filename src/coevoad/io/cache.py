"""An LRU disk cache of arrays, shared between processes. A missing or corrupt entry is recomputed."""

import logging
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from coevoad.errors import CoevoadError
from coevoad.hashing import DIGEST_PATTERN
from coevoad.io.atomic import write_atomically
from coevoad.io.paths import get_cache_root

DEFAULT_MAX_SIZE_GB = 20.0
_RESERVATION_DIRECTORY = "room"
_RESERVATION_MARGIN = 1.2
# This file grows by one byte per `_COUNTER_UNIT_BYTES` that any process has stored since the last eviction.
_COUNTER_FILE_NAME, _COUNTER_UNIT_BYTES = "written", 4096
# Eviction has to list every entry, so it runs only after this fraction of the maximum size has been stored.
_EVICTION_INTERVAL_FRACTION = 0.05
CacheEntry = list[np.ndarray]
logger = logging.getLogger(__name__)


@contextmanager
def reserve_cache_space(size_bytes: float) -> Iterator[None]:
    """Raise the cache's maximum size during the block, so that `size_bytes` of entries fit.

    A run that reads its entries several times would otherwise evict each before its next use. The maximum stays as it
    is, with a warning, if COEVOAD_CACHE_GB sets it or if the disk has too little free space.
    """
    root, required_bytes = get_cache_root(), _RESERVATION_MARGIN * size_bytes
    with ExitStack() as stack:
        if required_bytes > _get_max_size_bytes():
            (directory := root / _RESERVATION_DIRECTORY).mkdir(parents=True, exist_ok=True)
            used_bytes = sum(entry_bytes for _, entry_bytes, _ in _scan_entries(root))
            if "COEVOAD_CACHE_GB" not in os.environ and required_bytes - used_bytes < shutil.disk_usage(root).free / 2:
                logger.info("The cache may grow to %.0f GB during this run.", required_bytes / 1e9)
                stack.enter_context(FileLock(directory / f"{required_bytes:.0f}-{uuid.uuid4().hex}.lock"))
            else:
                logger.warning(
                    "This run's features need a cache of %.0f GB. With less, images are encoded several times.",
                    required_bytes / 1e9,
                )
        yield


class ArrayCache:
    """Lists of arrays by hash, in the subdirectory `section`. All sections count toward one maximum size."""

    def __init__(self, section: str) -> None:
        self._root = get_cache_root()
        self._directory = self._root / section
        self._max_size_bytes = _get_max_size_bytes()

    def __contains__(self, key: str) -> bool:
        return self._get_entry_path(key).is_file()

    def get_or_compute(
        self, keys: Sequence[str], compute: Callable[[list[int]], Iterable[CacheEntry]], store: bool = True
    ) -> list[CacheEntry]:
        """Return one entry per key. `compute` gets the indices of the missing keys; with `store`, those are cached."""
        entries = [self.load_entry(key) or [] for key in keys]
        if missing_indices := [index for index, entry in enumerate(entries) if not entry]:
            for index, entry in zip(missing_indices, compute(missing_indices), strict=True):
                entries[index] = entry
                if store:
                    self.store_entry(keys[index], entry)
        return entries

    def load_entry(self, key: str) -> CacheEntry | None:
        """Return None if the entry is missing or corrupt."""
        path = self._get_entry_path(key)
        try:
            with np.load(path) as archive:  # Reading a zip archive verifies its checksums.
                arrays = [archive[f"arr_{index}"] for index in range(int(archive["count"]))]
        except OSError, ValueError, EOFError, KeyError, SyntaxError, RuntimeError, zipfile.BadZipFile:
            return None
        with suppress(OSError):
            os.utime(path)
        return arrays

    def store_entry(self, key: str, arrays: Sequence[np.ndarray]) -> None:
        with suppress(OSError):  # With a full or read-only disk, the entry is recomputed next time.
            with write_atomically(self._get_entry_path(key), durable=False) as temporary_path:
                np.savez(temporary_path, *arrays, count=len(arrays))
            with (self._root / _COUNTER_FILE_NAME).open("ab", buffering=0) as counter:
                counter.write(bytes(sum(array.nbytes for array in arrays) // _COUNTER_UNIT_BYTES + 1))
                if counter.tell() * _COUNTER_UNIT_BYTES >= _EVICTION_INTERVAL_FRACTION * self._max_size_bytes:
                    counter.truncate(0)
                    self._evict_entries()

    def _get_entry_path(self, key: str) -> Path:
        return self._directory / key[:2] / f"{key}.npz"

    def _evict_entries(self) -> None:
        """Delete the least recently used entries, leaving space for the writes until the next eviction."""
        max_size_bytes, cumulative_bytes = max(self._max_size_bytes, sum(_scan_reservations(self._root))), 0
        for _, entry_bytes, path in sorted(_scan_entries(self._root), reverse=True):
            cumulative_bytes += entry_bytes
            if cumulative_bytes > (1 - _EVICTION_INTERVAL_FRACTION) * max_size_bytes:
                path.unlink(missing_ok=True)


def _get_max_size_bytes() -> float:
    try:
        return float(os.environ.get("COEVOAD_CACHE_GB", DEFAULT_MAX_SIZE_GB)) * 1e9
    except ValueError as error:
        raise CoevoadError(f"COEVOAD_CACHE_GB must be a number: {error}") from error


def _scan_entries(root: Path) -> Iterator[tuple[float, int, Path]]:
    """Yield the time of last use, the size in bytes and the path of each entry."""
    for path in root.glob(f"*/??/{DIGEST_PATTERN}.npz"):
        with suppress(FileNotFoundError):
            status = path.stat()
            yield status.st_mtime, status.st_size, path


def _scan_reservations(root: Path) -> Iterator[float]:
    """Yield the bytes that each running process has reserved, and delete the lock files of those that have exited."""
    for path in root.glob(f"{_RESERVATION_DIRECTORY}/*-{DIGEST_PATTERN}.lock"):
        try:
            with FileLock(path, timeout=0):
                pass
            path.unlink(missing_ok=True)
        except Timeout:
            yield float(path.name.partition("-")[0])
