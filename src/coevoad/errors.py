"""Errors that a user can correct. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class CoevoadError(Exception):
    """The operation failed because of its arguments, its files or the environment."""


class ImageError(CoevoadError):
    """One image can't be inspected. Other images are not affected."""


def format_error(error: Exception) -> str:
    """Return the message of `error` on one line. For a pydantic error, it names each invalid field."""
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split())
    field_errors = (
        (".".join(map(str, detail["loc"])), detail["msg"].removeprefix("Value error, ")) for detail in error.errors()
    )
    return "; ".join(f"{field}: {message}" if field else message for field, message in field_errors)


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Convert an `ImportError` in the block to a `CoevoadError` that says how to install the extra `name`."""
    try:
        yield
    except ImportError as error:
        instruction = f'in the project\'s folder, run pip install ".[{name}]"'
        raise CoevoadError(f"{error.name} is not installed: {instruction}") from error
