"""Writes the output directory of `detect`: overlays, masks, results.csv and report.html."""

import heapq
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from coevoad.errors import ImageError
from coevoad.hashing import hash_values
from coevoad.inference.results import Result, RuleUsed
from coevoad.io.manifest import OutputManifest
from coevoad.io.reading import read_image
from coevoad.model.model import Model
from coevoad.reports.accepted_regions import ACCEPTED_ONLY_NOTE, is_stopped_by_accepted_regions
from coevoad.reports.html import render_template
from coevoad.reports.overlay import create_thumbnail, render_color_legend, render_overlay, to_data_url
from coevoad.reports.tables import save_csv, summarize_regions

Row = dict[str, Any]
REPORT_FILE_NAMES = ("results.csv", "report.html")
MAX_THUMBNAIL_COUNT = 120
MAX_LISTED_COUNT = 2000
_CSV_COLUMNS = (
    "path",
    "score",
    "verdict",
    "error",
    "regions",
    "defects",
    "overlay",
    "mask",
    "normal_rule",
    "abnormal_rule",
    "ignored",
    "accepted",
    "model",
)
_THUMBNAIL_SIZE = 320


def get_output_stem(image_path: str) -> str:
    """Return the stem of an image's output files. A hash of the full path distinguishes x/1.png, y/1.png and 1.jpg."""
    stem = re.sub(r"[^\w-]+", "_", Path(image_path).stem)[:50]
    return f"{stem}-{hash_values(image_path)[:12]}"


def get_overlay_and_mask_names(image_path: str) -> tuple[str, str]:
    """Return both paths, relative to the output directory."""
    stem = get_output_stem(image_path)
    return f"overlays/{stem}.jpg", f"masks/{stem}.png"


def write_overlay_and_mask(
    manifest: OutputManifest, image_path: str, image: Image.Image, result: Result, model: Model
) -> None:
    overlay_name, mask_name = get_overlay_and_mask_names(image_path)
    with manifest.write_file(overlay_name) as temporary_path:
        render_overlay(image, result, model).save(temporary_path, quality=90)
    with manifest.write_file(mask_name) as temporary_path:
        Image.fromarray(result.mask).convert("L").save(temporary_path, compress_level=1)


def write_inspection_report(
    manifest: OutputManifest, read_rows: Callable[[], Iterable[Row]], rule: RuleUsed, model: Model, notes: list[str]
) -> None:
    """Write results.csv and report.html. `read_rows` is called once per pass, so the rows are never all in memory."""
    csv_name, html_name = REPORT_FILE_NAMES
    save_csv(manifest, csv_name, _CSV_COLUMNS, map(_flatten_row, read_rows()))
    verdict_counts = Counter(row.get("verdict", "error") for row in read_rows())
    error_rows = heapq.nsmallest(MAX_LISTED_COUNT, (row for row in read_rows() if "error" in row), itemgetter("path"))
    scored_rows = (_flatten_row(row) for row in read_rows() if "error" not in row)
    top_rows = heapq.nlargest(MAX_LISTED_COUNT, scored_rows, itemgetter("score"))
    html = render_template(
        "inspection.html",
        verdict_counts=verdict_counts,
        error_rows=error_rows,
        thumbnail_rows=[_add_thumbnails(manifest, row, model) for row in top_rows[:MAX_THUMBNAIL_COUNT]],
        table_rows=top_rows[MAX_THUMBNAIL_COUNT:],
        rule=rule,
        config=model.config,
        notes=notes,
        model_hash=model.model_hash,
        color_legend=render_color_legend(model.config.thresholds),
    )
    manifest.write_text(html_name, html)


def _flatten_row(row: Row) -> Row:
    """Convert a row of `detect --json` to scalar cells."""
    if "error" in row:
        return row
    overlay_name, mask_name = get_overlay_and_mask_names(row["path"])
    return (
        {column: row[column] for column in ("path", "score", "verdict", "ignored", "model")}
        | summarize_regions(row["regions"])
        | {"regions": sum(not region["accepted"] for region in row["regions"])}
        | {"note": ACCEPTED_ONLY_NOTE if is_stopped_by_accepted_regions(row) else ""}
        | {"overlay": overlay_name, "mask": mask_name}
        | {"normal_rule": row["rule"]["normal"], "abnormal_rule": row["rule"]["abnormal"]}
    )


def _add_thumbnails(manifest: OutputManifest, row: Row, model: Model) -> Row:
    """Return `row` with data URLs. `image_url` is empty if the input file is no longer readable."""
    image_url = ""
    with suppress(ImageError):
        image = read_image(row["path"], model.config.imaging.intensity_range)
        image_url = to_data_url(create_thumbnail(image, _THUMBNAIL_SIZE))
    overlay_url = to_data_url(create_thumbnail(read_image(manifest.directory / row["overlay"]), _THUMBNAIL_SIZE))
    return row | {"image_url": image_url, "overlay_url": overlay_url, "overlay_link": quote(row["overlay"])}
