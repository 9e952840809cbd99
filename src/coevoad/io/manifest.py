"""Records the files that runs wrote to an output directory. Only those, if unmodified, are replaced or deleted."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from coevoad.errors import CoevoadError
from coevoad.hashing import hash_file
from coevoad.io.atomic import append_line, write_atomically, write_text_atomically

MANIFEST_FILE_NAME = ".coevoad-files.jsonl"


class OutputManifest:
    """Each entry is a file's name and content hash. Names are relative to `directory`, with forward slashes."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._path = directory, directory / MANIFEST_FILE_NAME
        self._entries: set[tuple[str, str]] = set()
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # A killed process truncated this line, before it renamed the file.
                name, content_hash = json.loads(line)
                self._entries.add((name, content_hash))

    def owns_file(self, name: str) -> bool:
        """Return whether a run wrote this file and it is unmodified."""
        path = self.directory / name
        return path.is_file() and not path.is_symlink() and (name, hash_file(path)) in self._entries

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise `CoevoadError` if one of `names` exists and the manifest does not own it."""
        for name in names:
            if os.path.lexists(self.directory / name) and not self.owns_file(name):
                raise CoevoadError(
                    f"{self.directory / name} is not from an earlier run, or has been changed since: "
                    "move it, or choose another output folder"
                )

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path that is renamed to `name` if the block succeeds."""
        with write_atomically(self.directory / name) as temporary_path:
            yield temporary_path
            self.check_writable([name])
            # The entry is written before the rename, so that a killed process leaves no unlisted file.
            if (entry := (name, hash_file(temporary_path))) not in self._entries:
                append_line(self._path, f"\n{json.dumps(entry)}".encode())
                self._entries.add(entry)

    def write_text(self, name: str, text: str) -> None:
        with self.write_file(name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")

    def delete_files(self, prefixes: tuple[str, ...]) -> None:
        """Delete the owned files whose names start with one of `prefixes`."""
        matching_entries = {entry for entry in self._entries if entry[0].startswith(prefixes)}
        for name, _ in matching_entries:
            if self.owns_file(name):
                (self.directory / name).unlink()
        self._entries -= matching_entries
        write_text_atomically(self._path, "".join(f"\n{json.dumps(entry)}" for entry in sorted(self._entries)))
