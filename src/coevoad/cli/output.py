"""Terminal output. Results go to standard output, and messages to standard error."""

import sys
from typing import Any

from coevoad.reports.accepted_regions import ACCEPTED_ONLY_NOTE, is_stopped_by_accepted_regions

_MAX_PRINTED_REGION_COUNT = 2


def print_message(message: object) -> None:
    print(message, file=sys.stderr)


def format_row(row: dict[str, Any]) -> str:
    """Format a row of `detect --json` as one line of text."""
    path = row["path"] if row["path"].isprintable() else repr(row["path"])
    if "error" in row:
        return f"error          {path}  {row['error']}"
    summary = ", ".join(map(_format_region, row["regions"][:_MAX_PRINTED_REGION_COUNT]))
    if omitted_regions := row["regions"][_MAX_PRINTED_REGION_COUNT:]:
        summary += f" and {len(omitted_regions)} more"
    if is_stopped_by_accepted_regions(row):
        summary += f" ({ACCEPTED_ONLY_NOTE})"
    if row["ignored"]:
        path += f"  ({row['ignored']:.1%} ignored)"
    return f"{row['verdict']:<6}  {row['score']:.3f}  {path}  {summary}".rstrip()


def _format_region(region: dict[str, Any]) -> str:
    label = f"accepted {region['defect']}" if region["accepted"] else region["defect"] or "defect"
    return f"{label} at {region['box']}"
