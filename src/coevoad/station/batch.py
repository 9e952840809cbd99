"""Inspects a list of files, locally or on a Ray cluster, and writes the output directory incrementally."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from coevoad.cluster import distribute_work
from coevoad.detector import Detector, load
from coevoad.encoders.hardware import Precision
from coevoad.errors import ImageError
from coevoad.hashing import hash_file, hash_values
from coevoad.inference.results import Result, serialize_outcome
from coevoad.io.discovery import find_images
from coevoad.io.manifest import OutputManifest
from coevoad.io.reading import read_image
from coevoad.model.model import Model
from coevoad.progress import track_progress
from coevoad.reports.inspection import get_overlay_and_mask_names, write_inspection_report, write_overlay_and_mask
from coevoad.station.journal import open_journal

Row = dict[str, Any]
logger = logging.getLogger(__name__)


def detect_files(
    detector: Detector,
    paths: Iterable[str | os.PathLike[str]],
    name: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    ray: str | None = None,
) -> Iterator[Row]:
    """Yield a row for each image: its `path`, and either the keys of the result or `error`.

    Args:
        detector: A detector from `load`.
        paths: Image files, and directories that are searched recursively.
        name: The part name that the rules refer to.
        out: The output directory. Overlays and masks are written with each row, and the CSV file and the report after
            the last row. An interrupted run resumes from this directory.
        overwrite: Whether to replace a different run in `out`. Files that no run wrote, or that were modified
            afterwards, are never replaced or deleted.
        ray: The address of a Ray cluster to distribute the images over.

    Example:
        >>> rows = list(coevoad.detect_files(coevoad.load(), ["photos"], "gasket", out="inspection"))
    """
    listing = find_images([paths] if isinstance(paths, str | os.PathLike) else paths)
    model, predictor = detector.model, detector.predictor
    route = predictor.route_rules(name)
    predictor.validate_rules(name)
    warnings = [warning for warning in (*model.list_warnings(name), listing.describe_skipped()) if warning]
    if out is None:
        for path, outcome in _inspect_files(detector, listing.images, name, ray):
            yield _create_row(path, outcome, model)
    else:
        output_directory = Path(out)
        run_hashes = {
            "model or settings": hash_values(model.model_hash, model.resolve_part_name(name), predictor.precision),
            "inputs": hash_values([(str(path), _hash_readable_file(path)) for path in listing.images]),
        }
        image_names = [image_name for path in listing.images for image_name in get_overlay_and_mask_names(str(path))]
        with open_journal(output_directory, run_hashes, image_names, overwrite) as journal:
            resumed_count = 0
            for row in journal.read_rows(lambda row: _has_output_images(output_directory, row)):
                resumed_count += 1
                yield row
            for path, outcome in _inspect_files(detector, listing.images[resumed_count:], name, ray):
                row = _create_row(path, _write_output_images(journal.manifest, path, outcome, model), model)
                journal.append_row(row)
                yield row
            rule = predictor.describe_rules(route, name)
            write_inspection_report(journal.manifest, journal.read_rows, rule, model, warnings)
    for warning in warnings:
        logger.warning("%s", warning)


def _inspect_files(
    detector: Detector, paths: Sequence[Path], name: str | None, ray_address: str | None
) -> Iterator[tuple[Path, Result | ImageError]]:
    if ray_address and paths:
        worker = _RayWorker(detector.model, detector.predictor.precision, name)
        outcomes = distribute_work(worker, (path.absolute() for path in paths), ray_address)
    else:
        outcomes = detector.detect_many(paths, name)
    return zip(paths, track_progress(outcomes, "Inspecting", len(paths)), strict=True)


def _create_row(path: Path, outcome: Result | ImageError, model: Model) -> Row:
    return {"path": str(path)} | serialize_outcome(outcome, model)


def _write_output_images(
    manifest: OutputManifest, path: Path, outcome: Result | ImageError, model: Model
) -> Result | ImageError:
    """Write the overlay and the mask of a result. Return `outcome`, or the error that prevented the writing."""
    if isinstance(outcome, Result):
        try:
            image = read_image(path, model.config.imaging.intensity_range)
            write_overlay_and_mask(manifest, str(path), image, outcome, model)
        except ImageError as error:  # The file was modified or deleted after it was scored.
            return error
        except MemoryError:
            return ImageError("there is not enough memory to draw this image's overlay and mask")
    return outcome


def _has_output_images(output_directory: Path, row: Row) -> bool:
    """Return whether the overlay and the mask of `row` exist. A row with an error needs neither."""
    return "error" in row or all(
        (output_directory / name).is_file() for name in get_overlay_and_mask_names(row["path"])
    )


def _hash_readable_file(path: Path) -> str | None:
    with suppress(OSError):
        return hash_file(path)
    return None


@dataclass
class _RayWorker:
    """A serializable callable that loads its detector on first use, in the worker process."""

    model: Model
    precision: Precision
    name: str | None

    @cached_property
    def detector(self) -> Detector:
        return load(self.model, precision=self.precision)

    def __call__(self, path: Path) -> Result | ImageError:
        (outcome,) = self.detector.detect_many([path], self.name)
        return outcome
