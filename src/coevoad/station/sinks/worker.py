"""The thread that delivers a project's events to one sink."""

import logging
import math
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress

from coevoad.errors import CoevoadError, format_error
from coevoad.station.events import Event, get_latest_event_number, read_events
from coevoad.station.locks import hold_lock
from coevoad.station.project import Project, ProjectError
from coevoad.station.sinks.cursors import get_lock_path, read_cursor, write_cursor
from coevoad.station.sinks.protocol import Sink, SinkError

# After a stop request, events are sent for FLUSH_TIMEOUT_SECONDS. Those in flight are then awaited for
# DRAIN_TIMEOUT_SECONDS, so that the next start does not repeat them.
FLUSH_TIMEOUT_SECONDS = 3.0
DRAIN_TIMEOUT_SECONDS = 2.0
_MIN_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.02
_LOCK_INTERVAL_SECONDS = 0.25
_READ_BATCH_SIZE = 100
logger = logging.getLogger(__name__)


class DeliveryWorker(threading.Thread):
    """Delivers while it holds the destination's lock. If another process holds that lock, it waits to take over."""

    def __init__(self, project: Project, sink: Sink) -> None:
        super().__init__(name=f"sink {sink.destination}", daemon=True)
        self.lock_attempted = threading.Event()
        self._project, self._sink = project, sink
        self._project_id: str = project.get_setting("project_id")
        self._lock_path = get_lock_path(project, sink.destination)
        self._stop_requested = threading.Event()
        self._flush_deadline = math.inf
        self._unsent_events: deque[Event] = deque()
        self._cursor = self._last_sent_number = 0
        self._error: str | None = None
        self._stored_state: tuple[int, str | None] | None = None
        self._is_delivering = False
        self._logged_errors: set[str] = set()
        self._retry_time, self._retry_delay_seconds = 0.0, _MIN_RETRY_DELAY_SECONDS

    def request_stop(self) -> None:
        self._flush_deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
        self._stop_requested.set()

    def run(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.lock_attempted.set)
            if self._acquire_destination(stack):
                stack.callback(self._sink.disconnect)
                self._deliver_until_stopped()
                self._log_backlog()

    def _acquire_destination(self, stack: ExitStack) -> bool:
        """Take the lock and then load the cursor. Return False if a stop is requested first."""
        destination = self._sink.destination
        while True:
            try:
                with ExitStack() as attempt:
                    attempt.enter_context(hold_lock(self._lock_path, "another process of this project publishes there"))
                    self._cursor = self._last_sent_number = read_cursor(self._project, destination)
                    stack.enter_context(attempt.pop_all())
                    return True
            except (CoevoadError, OSError) as error:
                if not self.lock_attempted.is_set():
                    logger.info("This process is on standby for %s: %s.", destination, error)
            finally:
                self.lock_attempted.set()
            if self._stop_requested.wait(_LOCK_INTERVAL_SECONDS):
                return False

    def _deliver_until_stopped(self) -> None:
        is_finished = False
        while not is_finished and time.monotonic() < self._flush_deadline + DRAIN_TIMEOUT_SECONDS:
            # The flag is read before the events, so the last iteration sees all that precede the stop request.
            is_stopping = self._stop_requested.is_set()
            try:
                now = time.monotonic()
                if (is_stopping or now >= self._retry_time) and now < self._flush_deadline:
                    self._send_events()
                is_finished = is_stopping and self._last_sent_number == self._cursor
                if not is_finished:
                    self._receive_acknowledgements()
            except Exception as error:  # Any failure is reported and retried; it must not end the thread.
                self._handle_failure(error)
                is_finished = is_stopping
            self._store_state()

    def _send_events(self) -> None:
        self._sink.connect(self._project_id)
        events = self._unsent_events
        if not events:
            events.extend(read_events(self._project, self._last_sent_number, _READ_BATCH_SIZE))
        if not events and self._last_sent_number == self._cursor:
            self._handle_success()
        while events and self._sink.send(events[0]):
            self._last_sent_number = events.popleft().number

    def _receive_acknowledgements(self) -> None:
        if (number := self._sink.poll(_POLL_INTERVAL_SECONDS)) is not None:
            self._cursor = number
            self._handle_success()

    def _handle_success(self) -> None:
        if not self._is_delivering:
            logger.info("Publishing to %s", self._sink.destination)
        self._is_delivering, self._error, self._retry_delay_seconds = True, None, _MIN_RETRY_DELAY_SECONDS
        self._logged_errors.clear()

    def _handle_failure(self, error: Exception) -> None:
        """Rewind to the cursor and schedule a retry with exponential backoff. Log each cause once per outage."""
        if not isinstance(error, SinkError):
            self._sink.disconnect()
        message = format_error(error) if isinstance(error, CoevoadError) else repr(error)
        if message not in self._logged_errors:
            self._logged_errors.add(message)
            logger.warning("Events for %s are kept and will be retried: %s.", self._sink.destination, message)
        self._is_delivering, self._error = False, message
        self._unsent_events.clear()
        self._last_sent_number = self._cursor
        self._retry_time = time.monotonic() + self._retry_delay_seconds
        self._retry_delay_seconds = min(2 * self._retry_delay_seconds, _MAX_RETRY_DELAY_SECONDS)

    def _store_state(self) -> None:
        """If the database is not writable, delivery continues from memory and the next call tries again."""
        if (state := (self._cursor, self._error)) != self._stored_state:
            with suppress(ProjectError):
                write_cursor(self._project, self._sink.destination, *state)
                self._stored_state = state

    def _log_backlog(self) -> None:
        with suppress(ProjectError):
            if backlog := get_latest_event_number(self._project) - self._cursor:
                logger.warning("%s has a backlog of %d, which the next start sends.", self._sink.destination, backlog)
