"""Writes the output directory of `evaluate`: evaluation.json, evaluation.html, scores.csv and maps/."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from coevoad.datasets.category import Sample
from coevoad.errors import ImageError
from coevoad.io.manifest import OutputManifest
from coevoad.io.masks import compute_mask_coverage, read_gt_mask
from coevoad.io.reading import read_image
from coevoad.model.model import Model
from coevoad.preprocessing.resize import resize_map_array
from coevoad.reports.acceptance import (
    ESCAPE_COST,
    MAX_STOPPED_FRACTION,
    CategoryAcceptance,
    LabeledPrediction,
    compute_rates,
)
from coevoad.reports.html import render_template
from coevoad.reports.inspection import get_output_stem
from coevoad.reports.overlay import blend_anomaly_map, create_thumbnail, render_color_legend, to_data_url
from coevoad.reports.plots import plot_scores_and_trade_off
from coevoad.reports.tables import save_csv

REPORT_FILE_NAMES = ("evaluation.json", "evaluation.html", "scores.csv")
_CSV_COLUMNS = ("part", "path", "label", "score", "verdict", "misjudged", "was_example", "error", "map")
_THUMBNAIL_SIZE = 320
_MASK_OUTLINE_COLOR = (255, 0, 255)


def get_map_name(image_path: str | Path) -> str:
    """Return the path of an image's anomaly map, relative to the output directory."""
    return f"maps/{get_output_stem(str(image_path))}.tiff"


def write_anomaly_map(manifest: OutputManifest, sample: Sample, anomaly_map: np.ndarray, size: tuple[int, int]) -> None:
    """Write `anomaly_map` as a float32 TIFF file of `size`, (width, height)."""
    with manifest.write_file(get_map_name(sample.path)) as temporary_path:
        Image.fromarray(resize_map_array(anomaly_map, *size)).save(temporary_path)


def render_sample_thumbnail(sample: Sample, anomaly_map: np.ndarray | None, model: Model) -> str:
    """Return a data URL of the image, with its ground-truth mask outlined, beside its `anomaly_map` overlay.

    Return an empty string if the image or the mask can't be read.
    """
    with suppress(ImageError):
        thumbnail = create_thumbnail(read_image(sample.path, model.config.imaging.intensity_range), _THUMBNAIL_SIZE)
        pixels = np.array(thumbnail)
        if sample.mask_path:
            gt_mask = compute_mask_coverage(read_gt_mask(sample.mask_path), *thumbnail.size) > 0
            dilated_mask = ndimage.maximum_filter(gt_mask, 7)
            pixels[ndimage.maximum_filter(dilated_mask, 3) & ~dilated_mask] = _MASK_OUTLINE_COLOR
        if anomaly_map is not None:
            overlay = blend_anomaly_map(thumbnail, anomaly_map, model.config.thresholds)
            pixels = np.hstack([pixels, np.asarray(overlay)])
        return to_data_url(Image.fromarray(pixels))
    return ""


def write_acceptance_report(
    manifest: OutputManifest, evaluation: dict[str, Any], acceptances: Mapping[str, CategoryAcceptance], has_maps: bool
) -> None:
    """Write `REPORT_FILE_NAMES`. `evaluation` is `Evaluation.to_dict()`, and `acceptances` is by category name."""
    json_name, html_name, csv_name = REPORT_FILE_NAMES
    rows = (
        _create_csv_row(name, prediction, has_maps)
        for name, acceptance in acceptances.items()
        for prediction in acceptance.predictions
    )
    save_csv(manifest, csv_name, _CSV_COLUMNS, rows)
    manifest.write_text(json_name, json.dumps(evaluation, indent=2) + "\n")
    sections = [
        {
            "name": name,
            "acceptance": acceptance,
            "rates": compute_rates(acceptance.predictions),
            "plot_url": plot_scores_and_trade_off(acceptance.predictions, acceptance.thresholds),
            "color_legend": render_color_legend(acceptance.thresholds),
        }
        for name, acceptance in acceptances.items()
    ]
    predictions = [prediction for acceptance in acceptances.values() for prediction in acceptance.predictions]
    html = render_template(
        "acceptance.html",
        evaluation=evaluation,
        overall_rates=compute_rates(predictions),
        sections=sections,
        escape_cost=ESCAPE_COST,
        max_stopped_fraction=MAX_STOPPED_FRACTION,
    )
    manifest.write_text(html_name, html)


def _create_csv_row(category_name: str, prediction: LabeledPrediction, has_maps: bool) -> dict[str, object]:
    return {
        "part": category_name,
        "path": prediction.path,
        "label": "defective" if prediction.is_anomalous else "good",
        "score": prediction.score,
        "verdict": prediction.verdict,
        "misjudged": prediction.misclassification,
        "was_example": prediction.is_support_sample,
        "error": prediction.error,
        "map": get_map_name(prediction.path) if has_maps and not prediction.error else "",
    }
