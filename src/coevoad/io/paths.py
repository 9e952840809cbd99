"""The cache's location, and file names as printable text."""

import os
from pathlib import Path

import platformdirs


def get_cache_root() -> Path:
    return Path(os.environ.get("COEVOAD_CACHE") or platformdirs.user_cache_dir("coevoad")).expanduser()


def escape_surrogates(text: str) -> str:
    """Backslash-escape the lone surrogates that represent the undecodable bytes of a file name."""
    return text.encode(errors="backslashreplace").decode()
