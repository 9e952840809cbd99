"""Overrides for a preset's settings, from a TOML file or a mapping."""

import logging
import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from coevoad.errors import CoevoadError, format_error

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
_SECTIONS = ("train", "search")
logger = logging.getLogger(__name__)


def apply_overrides[Settings: BaseModel](settings: Settings, config: ConfigSource, section: str) -> Settings:
    """Apply the table `section` of `config` and its top-level keys. A key inside the table takes precedence."""
    with _prefix_errors(config):
        tables = _read_config(config)
        if section == "search" and tables.get("train"):
            logger.info("The [train] table is not used here: it applies only to `coevoad train`.")
        top_level = {key: value for key, value in tables.items() if key not in _SECTIONS}
        return _override_fields(settings, top_level | dict(tables.get(section, {})), section)


def apply_search_table[Settings: BaseModel](settings: Settings, config: ConfigSource) -> Settings:
    """Apply only the [search] table of `config`. For `train`, the top-level keys are training settings."""
    with _prefix_errors(config):
        return _override_fields(settings, dict(_read_config(config).get("search", {})), "search")


def _read_config(config: ConfigSource) -> Mapping[str, Any]:
    if config is None:
        return {}
    return config if isinstance(config, Mapping) else tomllib.loads(Path(config).read_text(encoding="utf-8-sig"))


def _override_fields[Settings: BaseModel](settings: Settings, overrides: dict[str, Any], section: str) -> Settings:
    fields = type(settings).model_fields
    if unknown_keys := [key for key in overrides if key not in fields]:
        raise ValueError(f"{unknown_keys[0]!r} is no {section} setting; the settings are: {', '.join(fields)}")
    return type(settings).model_validate(settings.model_dump() | overrides)


@contextmanager
def _prefix_errors(config: ConfigSource) -> Iterator[None]:
    """Raise read and validation errors as a CoevoadError that names the file."""
    try:
        yield
    except (OSError, ValueError, TypeError) as error:
        raise CoevoadError(f"{'settings' if isinstance(config, Mapping) else config}: {format_error(error)}") from error
