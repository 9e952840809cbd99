"""Migrates a stored model from any released format to the current one.

A step spells out each value that its release had in code, so that no later default can change a stored model's scores.
"""

from collections.abc import Callable
from typing import Any

from coevoad.model.config import FORMAT_VERSION
from coevoad.model.migrations.format_1 import migrate_format_1
from coevoad.model.migrations.format_2 import migrate_format_2

_STEPS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: migrate_format_1, 2: migrate_format_2}


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a model.json in the current format."""
    version = stored.get("format_version", 1)
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{version!r} is no format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"its format version is {version}, and this coevoad reads up to {FORMAT_VERSION}: upgrade coevoad"
        )
    for source_version in range(version, FORMAT_VERSION):
        try:
            stored = _STEPS[source_version](stored) | {"format_version": source_version + 1}
        except KeyError as error:
            raise ValueError(f"{error} is missing") from error
        except (TypeError, AttributeError) as error:
            raise ValueError(f"it is not laid out as format {source_version}: {error}") from error
    return stored
