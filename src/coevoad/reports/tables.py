"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from coevoad.io.manifest import OutputManifest


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write a header and `rows`. Keys that are not in `columns` are dropped."""
    writer = csv.DictWriter(file, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({column: _escape_formula(value) for column, value in row.items()} for row in rows)


def save_csv(
    manifest: OutputManifest, file_name: str, columns: Sequence[str], rows: Iterable[Mapping[str, object]]
) -> None:
    with (
        manifest.write_file(file_name) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        write_csv(file, columns, rows)


def summarize_regions(regions: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the cells `defects` and `accepted`: the distinct class names of those regions, joined by commas."""

    def join_class_names(is_accepted: bool) -> str:
        class_names = (region["defect"] for region in regions if region["accepted"] == is_accepted)
        return ", ".join(dict.fromkeys(filter(None, class_names)))

    return {"defects": join_class_names(False), "accepted": join_class_names(True)}


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@") else value
