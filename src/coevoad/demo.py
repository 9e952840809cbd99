"""Runs the whole workflow on synthetic products: zero-shot inspection, adaptation, acceptance test and inspection."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from coevoad.datasets.synthetic.products import PRODUCTS
from coevoad.detector import Detector, load
from coevoad.errors import CoevoadError
from coevoad.evaluation.evaluate import evaluate
from coevoad.io.discovery import RUN_MARKER
from coevoad.io.manifest import OutputManifest
from coevoad.io.reading import read_image
from coevoad.model.serialization import ModelSource
from coevoad.progress import track_progress
from coevoad.reports.html import render_template
from coevoad.reports.inspection import get_overlay_and_mask_names
from coevoad.reports.overlay import create_thumbnail, render_color_legend, to_data_url
from coevoad.seeding import create_rng
from coevoad.station.batch import Row, detect_files

SUPPORT_IMAGE_COUNT = 16
_TRIAL_NORMAL_COUNT = 4
_INSPECTION_NORMAL_COUNT = 5
_INKED_PRODUCT = "tablet"
_ACCEPTED_CLASS = "a blue ink dot"
_THUMBNAIL_SIZE = 300
logger = logging.getLogger(__name__)


@dataclass
class _DemoReport:
    """Collects the contents of report.html.

    Attributes:
        steps: By step, the result rows, each with its product's name, a thumbnail and its ground truth.
        acceptance: By product, the result of the acceptance test.
    """

    output_directory: Path
    steps: dict[str, list[Row]] = field(default_factory=dict)
    acceptance: dict[str, dict[str, Any]] = field(default_factory=dict)

    def inspect_images(self, step: str, detector: Detector, name: str, paths: Sequence[Path]) -> list[Row]:
        """Inspect `paths` into the directory `name`/`step`, record the rows under `step`, and return them."""
        directory = self.output_directory / name / step
        rows = list(detect_files(detector, paths, name, out=directory, overwrite=True))
        for row in rows:
            image_path = row["path"] if "error" in row else directory / get_overlay_and_mask_names(row["path"])[0]
            details = {
                "name": name,
                "image_url": to_data_url(create_thumbnail(read_image(image_path), _THUMBNAIL_SIZE)),
                "ground_truth": Path(row["path"]).stem.rstrip("-0123456789").replace("-", " "),
            }
            self.steps.setdefault(step, []).append(row | details)
        return rows


def run_demo(
    out: str | os.PathLike[str] = "coevoad-demo", model: ModelSource = "default", seed: int = 0
) -> Iterator[Row]:
    """Render four products, adapt to each and evaluate the model. Yield rows for new parts, as `detect_files` does.

    Args:
        out: Receives report.html, the images in parts/, and a directory for each product with its model and reports.
        model: As for `load`.
        seed: Determines the rendered parts and their defects.

    Example:
        >>> verdicts = [row["verdict"] for row in coevoad.run_demo("coevoad-demo")]
    """
    output_directory = Path(out)
    zero_shot, report, manifest = load(model), _DemoReport(output_directory), OutputManifest(output_directory)
    if (output_directory / RUN_MARKER).exists():
        raise CoevoadError(f"{out} holds a run of `detect`: choose another folder")
    manifest.check_writable(["report.html"])
    for name in PRODUCTS:
        logger.info("The %s: zero-shot, then with %d good images, a trial, and new parts.", name, SUPPORT_IMAGE_COUNT)
        paths, product_directory = _write_product_images(manifest, name, seed), output_directory / name
        report.inspect_images("zero-shot", zero_shot, name, [paths["new"][0], paths["new"][-1]])
        adapted = zero_shot.adapt(paths["good"], name)
        trial = evaluate(output_directory / "parts" / name / "trial", adapted, out=product_directory / "acceptance")
        (report.acceptance[name],) = trial.acceptance.values()
        review, thresholds = report.acceptance[name]["suggested"]["review"], adapted.model.config.thresholds
        # The review band keeps its width: without a band, an accepted phrase could not lower any verdict.
        adapted = adapted.with_thresholds(review, min(review + thresholds.fail - thresholds.review, 1.0))
        adapted.save(product_directory / "model", overwrite=True)
        yield from report.inspect_images("inspection", adapted, name, paths["new"])
        if name == _INKED_PRODUCT and adapted.predictor.embed_class_prompts(name):
            report.inspect_images("without-rule", adapted, name, paths["inked"][:1])
            accepting = adapted.with_rules(accept=[_ACCEPTED_CLASS])
            yield from report.inspect_images("with-rule", accepting, name, paths["inked"])
    html = render_template(
        "demo.html",
        steps=report.steps,
        acceptance=report.acceptance,
        normal_image_count=SUPPORT_IMAGE_COUNT,
        accepted_class=_ACCEPTED_CLASS,
        color_legend=render_color_legend(zero_shot.model.config.thresholds),
    )
    manifest.write_text("report.html", html)


def _write_product_images(manifest: OutputManifest, name: str, seed: int) -> dict[str, list[Path]]:
    """Return the paths by split, which is also their directory. Each file's name starts with its ground truth."""
    product = PRODUCTS[name]
    splits: dict[str, Sequence[str | None]] = {  # Each image's defect type, or None for a normal one.
        "good": [None] * SUPPORT_IMAGE_COUNT,
        "trial/good": [None] * _TRIAL_NORMAL_COUNT,
        "trial/bad": product.defect_types,
        "new": [*[None] * _INSPECTION_NORMAL_COUNT, *product.defect_types],
        "inked": [None, product.defect_types[0]] if name == _INKED_PRODUCT else [],
    }
    paths: dict[str, list[Path]] = {split: [] for split in splits}
    jobs = [(split, index, defect_type) for split in splits for index, defect_type in enumerate(splits[split], 1)]
    for split, index, defect_type in track_progress(jobs, "Drawing"):
        rng = create_rng("demo", seed, name, split, index)
        pixels = product.render_image(rng, defect_type, has_ink_dot=split == "inked")
        relative_path = f"parts/{name}/{split}/{defect_type or 'good'}-{index}.png"
        with manifest.write_file(relative_path) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, compress_level=1)
        paths[split].append(manifest.directory / relative_path)
    return paths
