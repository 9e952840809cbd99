"""Queries a project's inspection records, and exports them as CSV."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

from coevoad.errors import CoevoadError
from coevoad.reports.tables import summarize_regions, write_csv
from coevoad.station.project import Project, format_timestamp

Row = dict[str, Any]
VERDICTS = ("pass", "review", "fail", "error")
_PAGE_SIZE = 1000
_CSV_COLUMNS = (
    *("number", "time", "id", "verdict", "score", "error", "decision", "defects", "accepted", "path", "sha256"),
    *("model", "version", "review_threshold", "fail_threshold", "normal_rule", "abnormal_rule", "ignored"),
    "cause",
)


def history(
    project: str | os.PathLike[str],
    id: str | None = None,
    *,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    verdict: str | None = None,
) -> Iterator[Row]:
    """Yield a project's inspections, oldest first: the keys of `detect --json`, and those of the record.

    Args:
        project: The project directory.
        id: Yield only the inspections of the part with this id.
        since: The inclusive start: an ISO 8601 date or time, in local time unless it has a UTC offset.
        until: The exclusive end. A date without a time includes that whole day.
        verdict: "pass", "review", "fail" or "error".

    Example:
        >>> failed = list(coevoad.history("disc-line", since="2027-01-04", verdict="fail"))
    """
    if verdict not in (None, *VERDICTS):
        raise CoevoadError(f"the verdict must be one of {', '.join(VERDICTS)}, not {verdict!r}")
    conditions = {
        "id = ?": id,
        "time >= ?": _parse_time(since, is_end=False),
        "time < ?": _parse_time(until, is_end=True),
        "verdict = ?": verdict,
    }
    conditions = {condition: value for condition, value in conditions.items() if value is not None}
    return _read_records(Project(project, read_only=True), conditions)


def parse_record(database_row: sqlite3.Row) -> Row:
    """Merge the public columns of an `inspections` row with the JSON result in its column `row`."""
    record = {key: database_row[key] for key in ("number", "time", "id", "sha256", "version", "decision")}
    return record | json.loads(database_row["row"])


def _read_records(project: Project, conditions: dict[str, str | None]) -> Iterator[Row]:
    """Yield the records that match when the call starts, by `number`, which no clock change can reorder."""
    # A unary plus keeps SQLite from using a column's index. Pages follow the index of ids, or else the row order.
    page_filter = " AND ".join(term if term == "id = ?" else f"+{term}" for term in conditions) or "true"
    range_filter = page_filter if "id = ?" in conditions else " AND ".join(conditions) or "true"
    values = list(conditions.values())
    ((first_number, last_number),) = project.query(
        f"SELECT min(number), max(number) FROM inspections WHERE {range_filter}", *values
    )
    page_query = f"SELECT * FROM inspections WHERE number BETWEEN ? AND ? AND {page_filter} ORDER BY number LIMIT ?"
    while rows := project.query(page_query, first_number, last_number, *values, _PAGE_SIZE):
        yield from map(parse_record, rows)
        first_number = rows[-1]["number"] + 1


def write_history(path: Path, rows: Iterable[Row]) -> None:
    """Write `rows` as CSV to `path`, which must not exist."""
    try:
        with path.open("x", newline="", encoding="utf-8", errors="backslashreplace") as file:
            write_csv(file, _CSV_COLUMNS, map(_flatten_record, rows))
    except FileExistsError as error:
        raise CoevoadError(f"{path} exists: choose a new file name") from error


def _flatten_record(row: Row) -> Row:
    thresholds = {f"{name}_threshold": value for name, value in row["thresholds"].items()}
    rules = {f"{role}_rule": sentence for role, sentence in row["rule"].items()}
    region_columns = summarize_regions(row.get("regions", []))
    return row | thresholds | rules | region_columns | {"verdict": row.get("verdict", "error")}


def _parse_time(value: str | datetime | None, is_end: bool) -> str | None:
    if not isinstance(value, str):
        return None if value is None else format_timestamp(value)
    try:
        if len(value) <= len("2027-01-04"):
            return format_timestamp(datetime.combine(date.fromisoformat(value), time()) + timedelta(days=is_end))
        return format_timestamp(datetime.fromisoformat(value))
    except (ValueError, OverflowError) as error:
        raise CoevoadError(f"{value!r} is not a valid time: write it as 2027-01-04 or 2027-01-04T14:30") from error
