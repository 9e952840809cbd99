"""The pictures of inspected parts: references to stored images, with their anomaly maps, under a storage cap."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coevoad.errors import CoevoadError
from coevoad.station.image_store import ImageStore
from coevoad.station.project import ConflictError, Project

DEFAULT_KEEP_GB = 5.0
MAX_PASSED_PICTURES = 1000
_PASSED_FRACTION = 0.1  # The fraction of the cap that passed parts may take.
_EVICTION_FRACTION = 0.01  # The fraction of the cap that may be added between two checks of the total.
_UNDECIDED_STATUSES = ("review", "fail")
# An image that is also an example counts as 0 bytes, since deleting its picture would free nothing.
_SELECT_SIZES = """
SELECT number, status, iif(examples.sha256 IS NULL, bytes, 0) AS bytes
FROM pictures JOIN images USING (sha256) LEFT JOIN examples USING (sha256)
"""
_RETENTION_ORDER = "CASE status WHEN 'review' THEN 0 WHEN 'pass' THEN 1 WHEN 'decided' THEN 3 ELSE 2 END, number DESC"


class PictureStore:
    def __init__(self, project: Project) -> None:
        self._project, self._images = project, ImageStore(project)
        self._bytes_since_eviction = float("inf")

    @property
    def keep_gb(self) -> float:
        return self._project.get_setting("keep_gb", DEFAULT_KEEP_GB)

    def set_storage_limit(self, keep_gb: float) -> None:
        if keep_gb != self.keep_gb:
            with self._project.transaction():
                self._project.set_setting("keep_gb", keep_gb)
                self._project.append_log("cap", f"{keep_gb:g} GB of pictures")

    def add_picture(self, number: int, verdict: str, content: bytes, file_name: str, anomaly_map: bytes | None) -> None:
        """Call it in the transaction that records inspection `number`."""
        sha256 = self._images.add_image(content, file_name)
        self._project.query("INSERT INTO pictures VALUES (?, ?, ?, ?)", number, sha256, verdict, anomaly_map)
        if verdict == "pass":
            newest = "SELECT number FROM pictures WHERE status = 'pass' ORDER BY number DESC"
            self._delete_pictures(f"number IN ({newest} LIMIT -1 OFFSET ?)", MAX_PASSED_PICTURES)
        self._bytes_since_eviction += len(content)
        if self._bytes_since_eviction > _EVICTION_FRACTION * self.keep_gb * 1e9:
            self._evict_pictures((1 - _EVICTION_FRACTION) * self.keep_gb * 1e9)
            self._bytes_since_eviction = 0

    def get_anomaly_map(self, number: int) -> bytes:
        """Return the colorized anomaly map of inspection `number`, as PNG bytes."""
        rows = self._project.query("SELECT anomaly_map FROM pictures WHERE number = ? AND anomaly_map NOTNULL", number)
        if not rows:
            raise CoevoadError(f"the project holds no map of inspection {number}")
        return rows[0]["anomaly_map"]

    def list_passed_parts(self, limit: int) -> list[tuple[str, str, Path]]:
        """Return the id, hash and file of the latest passed parts, except those that are examples."""
        rows = self._project.query(
            "SELECT id, pictures.sha256, file FROM pictures JOIN images USING (sha256) JOIN inspections USING (number) "
            "WHERE status = 'pass' AND pictures.sha256 NOT IN (SELECT sha256 FROM examples) "
            "ORDER BY number DESC LIMIT ?",
            limit,
        )
        return [(row["id"], row["sha256"], self._images.directory / row["file"]) for row in rows]

    def get_usage(self) -> dict[str, Any]:
        """Return the number of pictures, in all and by status, their bytes, and the latest one's number."""
        rows = self._project.query(
            f"SELECT status, count(*), total(bytes), max(number) FROM ({_SELECT_SIZES}) GROUP BY 1"
        )
        return {
            "count": sum(row[1] for row in rows),
            "by_status": {row[0]: row[1] for row in rows},
            "bytes": sum(row[2] for row in rows),
            "last_number": max((row[3] for row in rows), default=0),
        }

    def delete_pictures(self, last_number: int, review_count: int | None) -> None:
        """Delete the pictures up to inspection `last_number`.

        Those of undecided reviews stay if `review_count` is None. Otherwise it is the count that the user confirmed.
        """
        condition = "number <= ?" + (" AND status != 'review'" if review_count is None else "")
        with self._project.transaction():
            rows = self._delete_pictures(condition, last_number)
            if (deleted_count := sum(row["status"] == "review" for row in rows)) > (review_count or 0):
                raise ConflictError(
                    f"{deleted_count} parts now wait for review, not {review_count}: nothing was deleted"
                )
            self._project.append_log("delete", f"{len(rows)} picture{'' if len(rows) == 1 else 's'} from the line")
            self._log_undecided_parts(rows, "deleted on request")

    def _evict_pictures(self, max_bytes: float) -> None:
        """Delete pictures until the rest fit: decided parts, then failed ones and errors, passed ones, and reviews."""
        for scope, limit in (("WHERE status = 'pass'", _PASSED_FRACTION * max_bytes), ("", max_bytes)):
            totals = f"SELECT *, sum(bytes) OVER (ORDER BY {_RETENTION_ORDER}) AS total FROM ({_SELECT_SIZES}) {scope}"
            rows = self._delete_pictures(f"number IN (SELECT number FROM ({totals}) WHERE bytes AND total > ?)", limit)
            self._log_undecided_parts(rows, f"over the cap of {self.keep_gb:g} GB")

    def _delete_pictures(self, condition: str, *values: object) -> list[sqlite3.Row]:
        rows = self._project.query(
            f"DELETE FROM pictures WHERE {condition} "
            "RETURNING number, sha256, status, (SELECT id FROM inspections WHERE number = pictures.number) AS id",
            *values,
        )
        self._images.release_images(row["sha256"] for row in rows)
        return rows

    def _log_undecided_parts(self, rows: Sequence[sqlite3.Row], reason: str) -> None:
        for status in _UNDECIDED_STATUSES:
            if parts := [f"{row['id']} (inspection {row['number']})" for row in rows if row["status"] == status]:
                detail = f"{len(parts)} with the verdict {status} left the queue, {reason}: {', '.join(parts)}"
                self._project.append_log("undecided", detail)
