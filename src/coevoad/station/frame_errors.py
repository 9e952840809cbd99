"""The causes for which a frame that was seen is not inspected."""

from typing import Literal, get_args

from coevoad.errors import ImageError

Cause = Literal["incomplete", "overwritten", "deleted", "unreadable", "repeated", "overload"]
CAUSES: tuple[Cause, ...] = get_args(Cause)


class FrameError(ImageError):
    """Acquisition lost a frame. Its record has the key `cause`, and `/health` counts it."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
