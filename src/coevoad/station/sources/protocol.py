"""The interface between a camera and the inspection loop."""

import threading
from typing import Protocol

from coevoad.station.spool import Spool


class Source(Protocol):
    @property
    def name(self) -> str:
        """The display name, for messages and the page."""

    def acquire_frames(self, spool: Spool, stop: threading.Event) -> None:
        """Add each frame, or an error for it, to `spool` until `stop` is set. It runs in a thread of its own.

        Raises:
            CoevoadError: The source is lost, which stops the watch.
        """

    def reread_frame(self, path: str) -> bytes | None:
        """Return the current content of `path`, or None. It is called for a frame that exceeded the spool's limit."""
