"""The interface between event delivery and one destination."""

from typing import Protocol

from coevoad.errors import CoevoadError
from coevoad.station.events import Event


class SinkError(CoevoadError):
    """Delivery failed. The sink has discarded its unacknowledged events, and the caller must send them again."""


class Sink(Protocol):
    """One destination for events. One thread calls all methods, and all but `disconnect` may raise SinkError."""

    @property
    def destination(self) -> str:
        """The key of this sink's cursor. It is shown to users, so it must not contain credentials."""

    def connect(self, project_id: str) -> None:
        """Open the connection unless it is already open. `project_id` is constant for a project."""

    def send(self, event: Event) -> bool:
        """Start sending `event`. Return False, without sending it, if earlier events must be acknowledged first."""

    def poll(self, timeout_seconds: float) -> int | None:
        """Handle I/O for up to `timeout_seconds`; without a connection, only wait.

        Return the number of the latest newly acknowledged event whose predecessors are all acknowledged, or None.
        """

    def disconnect(self) -> None:
        """Close the connection if it is open, and discard the unacknowledged events."""
