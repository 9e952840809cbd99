"""Runs the delivery of events to sinks, and reports its status. The event log is the queue, so none is lost."""

import logging
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from coevoad.station.events import get_latest_event_number
from coevoad.station.locks import is_locked
from coevoad.station.project import Project
from coevoad.station.sinks.cursors import create_cursor, get_lock_path
from coevoad.station.sinks.protocol import Sink
from coevoad.station.sinks.worker import DRAIN_TIMEOUT_SECONDS, FLUSH_TIMEOUT_SECONDS, DeliveryWorker

_DISCONNECT_TIMEOUT_SECONDS = 3.0
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SinkStatus:
    """The state of one destination.

    Attributes:
        destination: Its address, without credentials.
        is_running: Whether a process is delivering to it, or retrying.
        backlog: The number of events that it has not acknowledged.
        error: The cause of the current failure, or of the last one if no process is running; else None.
    """

    destination: str
    is_running: bool
    backlog: int
    error: str | None


@contextmanager
def deliver_events(project: Project, sinks: Iterable[Sink]) -> Iterator[None]:
    """Deliver the project's events to each sink while the block runs, in order and at least once.

    Each destination has its own thread and cursor, so an unreachable one delays no other. A new destination receives
    the events that are recorded from now on. On exit, the backlog is flushed for a bounded time.

    Args:
        project: The project whose events are delivered.
        sinks: The destinations. Sinks with equal `destination` count as one.
    """
    sinks_by_destination = {sink.destination: sink for sink in sinks}
    for destination in sinks_by_destination:
        if create_cursor(project, destination):
            _warn_about_unused_backlogs(project, destination, sinks_by_destination)
    workers = [DeliveryWorker(project, sink) for sink in sinks_by_destination.values()]
    for worker in workers:
        worker.start()
    try:
        for worker in workers:
            worker.lock_attempted.wait()
        yield
    finally:
        for worker in workers:
            worker.request_stop()
        # A worker that is blocked in a system call, such as a DNS lookup, stops by itself when that call returns.
        deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS + DRAIN_TIMEOUT_SECONDS + _DISCONNECT_TIMEOUT_SECONDS
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))


def get_sink_statuses(project: Project) -> list[SinkStatus]:
    """Return the status of each destination that `project` has used, sorted by destination. Any process may call it."""
    rows = project.query("SELECT destination, cursor, error FROM sinks ORDER BY destination")
    latest_number = get_latest_event_number(project)
    return [
        SinkStatus(destination, is_locked(get_lock_path(project, destination)), latest_number - cursor, error)
        for destination, cursor, error in rows
    ]


def _warn_about_unused_backlogs(project: Project, new_destination: str, used_destinations: Container[str]) -> None:
    """A corrected URL is a new destination, and does not inherit the backlog of the old one."""
    for status in get_sink_statuses(project):
        if status.backlog and not status.is_running and status.destination not in used_destinations:
            logger.warning(
                "%s is a new destination and receives only new events. The backlog of %d for %s is not sent to it.",
                new_destination,
                status.backlog,
                status.destination,
            )
