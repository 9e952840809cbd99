"""File locks that show whether a process is running. The operating system releases them when it is killed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from coevoad.errors import CoevoadError

WATCH_LOCK = ".watch.lock"


@contextmanager
def hold_lock(path: Path, message: str) -> Iterator[None]:
    """Hold the lock at `path` during the block. Raise `CoevoadError(message)` if it is already held."""
    with ExitStack() as stack:
        try:
            with _create_probe_lock(path):
                stack.enter_context(FileLock(path, timeout=0, thread_local=False))
        except Timeout as error:
            raise CoevoadError(message) from error
        yield


def is_locked(path: Path) -> bool:
    try:
        with _create_probe_lock(path), FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def _create_probe_lock(path: Path) -> FileLock:
    """Serialize attempts on `path`, so that none mistakes another's brief probe for a holder."""
    return FileLock(path.with_name(".probe.lock"))
