"""A project's image files. Each is stored once, and is deleted when no example or picture refers to it."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from coevoad.errors import CoevoadError
from coevoad.hashing import DIGEST_PATTERN
from coevoad.io.atomic import write_atomically
from coevoad.station.project import Project

_IS_UNREFERENCED = (
    "NOT EXISTS (SELECT 1 FROM examples WHERE sha256 = images.sha256) "
    "AND NOT EXISTS (SELECT 1 FROM pictures WHERE sha256 = images.sha256)"
)


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class ImageStore:
    def __init__(self, project: Project) -> None:
        self._project, self.directory = project, project.directory / "images"

    def add_image(self, content: bytes, file_name: str) -> str:
        """Store `content`, or repair its stored copy. Call it in the transaction that adds the reference."""
        sha256, suffix = compute_sha256(content), PurePath(file_name).suffix.lower()
        stored_name = sha256 + suffix if re.fullmatch(r"\.[a-z]{1,5}", suffix) else sha256
        self._project.query("INSERT OR IGNORE INTO images VALUES (?, ?, ?)", sha256, stored_name, len(content))
        path = self.get_path(sha256)
        if not path.exists() or path.read_bytes() != content:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        return sha256

    def get_path(self, sha256: str) -> Path:
        if not (rows := self._project.query("SELECT file FROM images WHERE sha256 = ?", sha256)):
            raise CoevoadError(f"the project no longer holds the image {sha256[:12]}")
        return self.directory / rows[0]["file"]

    def release_images(self, hashes: Iterable[str]) -> None:
        """After the current transaction commits, delete those of `hashes` that have no reference left."""
        if unique_hashes := set(hashes):
            self._project.call_after_commit(lambda: self._delete_unreferenced_images(unique_hashes))

    def remove_orphans(self) -> None:
        """Delete the temporary files and unreferenced images of a killed process. The write lock excludes writers."""
        with self._project.transaction():
            for path in self.directory.glob(f".{DIGEST_PATTERN}.partial*"):
                path.unlink()
            rows = self._project.query(f"SELECT sha256 FROM images WHERE {_IS_UNREFERENCED}")
            self.release_images(row["sha256"] for row in rows)

    def _delete_unreferenced_images(self, hashes: set[str]) -> None:
        """Files are unlinked under the write lock, so that none is deleted after another process adds it again."""
        statement = f"DELETE FROM images WHERE sha256 = ? AND {_IS_UNREFERENCED} RETURNING file"
        with self._project.transaction():
            for sha256 in hashes:
                for row in self._project.query(statement, sha256):
                    (self.directory / row["file"]).unlink(missing_ok=True)
