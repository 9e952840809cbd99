"""Lists inspected parts for the Review and Line views."""

import math
from collections.abc import Sequence

from coevoad.io.paths import escape_surrogates
from coevoad.station.history import Row, parse_record
from coevoad.station.project import Project

_SELECT_PARTS = """
SELECT inspections.*, pictures.number IS NOT NULL AS has_picture,
    (SELECT max(event) FROM decisions WHERE inspection = inspections.number) AS event,
    (SELECT kind FROM decisions WHERE inspection = inspections.number ORDER BY event DESC LIMIT 1) AS kind
FROM inspections LEFT JOIN pictures USING (number)
"""
# CROSS JOIN makes `pictures`, which holds few passed parts, the outer loop. A version may have millions of inspections.
_FROM_PASSED_PARTS = """
FROM pictures CROSS JOIN inspections USING (number)
WHERE status = 'pass' AND version = ? AND pictures.sha256 NOT IN (SELECT sha256 FROM examples)
"""


def list_undecided_parts(
    project: Project, verdicts: Sequence[str], cursor: int, limit: int, include_cursor: bool = False
) -> tuple[int, list[Row]]:
    """Return the number of undecided parts with one of `verdicts`, and the oldest that follow inspection `cursor`."""
    after = cursor - 1 if include_cursor else cursor
    source = f"FROM pictures WHERE status IN ({', '.join('?' * len(verdicts))})"
    ((count,),) = project.query(f"SELECT count(*) {source}", *verdicts)
    numbers = f"SELECT number {source} AND number > ? ORDER BY number LIMIT ?"
    return count, _select_parts(project, f"WHERE number IN ({numbers}) ORDER BY number", *verdicts, after, limit)


def list_passed_parts_by_score(
    project: Project, version: int, cursor: int, limit: int, include_cursor: bool = False
) -> tuple[int, list[Row]]:
    """Return the number of stored, undecided parts that `version` passed and that are not examples, and one page.

    The order is by descending score, and then oldest first. The page follows inspection `cursor` in that order, or
    starts at the highest score if `cursor` is not an inspection by `version`.
    """
    ((count,),) = project.query(f"SELECT count(*) {_FROM_PASSED_PARTS}", version)
    cursor_rows = project.query(
        "SELECT -score, number FROM inspections WHERE number = ? AND version = ? AND score IS NOT NULL", cursor, version
    )
    sort_key = cursor_rows[0] if cursor_rows else (-math.inf, 0)
    condition, order = f"(-score, number) {'>=' if include_cursor else '>'} (?, ?)", "ORDER BY score DESC, number"
    numbers = f"SELECT number {_FROM_PASSED_PARTS} AND {condition} {order} LIMIT ?"
    return count, _select_parts(project, f"WHERE number IN ({numbers}) {order}", version, *sort_key, limit)


def list_latest_parts(project: Project, part_id: str | None, limit: int) -> list[Row]:
    """Return the latest parts, newest first."""
    if part_id is None:
        return _select_parts(project, "ORDER BY number DESC LIMIT ?", limit)
    return _select_parts(project, "WHERE id = ? ORDER BY number DESC LIMIT ?", part_id, limit)


def find_part(project: Project, number: int) -> Row | None:
    return next(iter(_select_parts(project, "WHERE number = ?", number)), None)


def _select_parts(project: Project, clauses: str, *values: object) -> list[Row]:
    """Each record gains `has_picture`, and the `kind` and `event` of its latest decision, which the next must name."""
    parts = []
    for row in project.query(f"{_SELECT_PARTS} {clauses}", *values):
        record = parse_record(row)
        additions = {
            "path": escape_surrogates(record["path"]),
            "has_picture": bool(row["has_picture"]),
            "event": row["event"],
            "kind": row["kind"],
        }
        parts.append(record | additions)
    return parts
