"""Inspects parts with a project's active model, and records each before its result is returned."""

import hashlib
import io
import json
import logging
import os
import threading
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath

import numpy as np

from coevoad.detector import Detector, load
from coevoad.encoders.hardware import Precision
from coevoad.errors import CoevoadError, ImageError
from coevoad.inference.encoded_image import EncodedImage
from coevoad.inference.results import Result, serialize_outcome
from coevoad.io.paths import escape_surrogates
from coevoad.io.reading import read_image
from coevoad.model.model import Model
from coevoad.model.serialization import ModelSource
from coevoad.preprocessing.image_stats import DRIFT_MEASURES, ImageQualityStats
from coevoad.reports.overlay import colorize_anomaly_map, compress_image, create_thumbnail
from coevoad.station.example_store import ExampleStore
from coevoad.station.frame_errors import FrameError
from coevoad.station.history import Row, parse_record
from coevoad.station.image_store import ImageStore, compute_sha256
from coevoad.station.picture_store import PictureStore
from coevoad.station.project import DATABASE_FILE_NAME, Project, format_timestamp
from coevoad.station.versions import Versions

MAX_ID_LENGTH = 500
_STORED_MAP_SIZE = 512
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inspection:
    """One part's outcome before it is recorded. `image_stats` and `pixel_hash` are None unless the image decoded."""

    path: str
    content: bytes | None
    version: int
    detector: Detector
    name: str | None
    outcome: Result | ImageError
    image_stats: ImageQualityStats | None = None
    pixel_hash: str | None = None


@dataclass(frozen=True)
class ModelOptions:
    """A command's options for the model. Without `model`, the others apply to a project's active version."""

    model: ModelSource | None = None
    name: str | None = None
    precision: Precision = "auto"
    bits: int | None = None
    value_range: tuple[float, float] | None = None

    def load_detector(self, active_model: Model | None = None) -> Detector:
        source = self.model or active_model or "default"
        detector = load(source, precision=self.precision, bits=self.bits, value_range=self.value_range)
        if self.name is not None:
            detector = detector.with_model(detector.model.with_config(name=detector.model.resolve_part_name(self.name)))
        detector.predictor.validate_rules()
        return detector


class InspectionService:
    @classmethod
    def open(
        cls, directory: str | os.PathLike[str], options: ModelOptions, keep_gb: float | None = None
    ) -> InspectionService:
        active_model = None
        if options.model is None and (Path(directory) / DATABASE_FILE_NAME).exists():
            versions = Versions(Project(directory))
            try:
                active_model = versions.load_model(versions.active_version) if versions.active_version else None
            except CoevoadError as error:
                raise CoevoadError(f"the live {error}. Give --model to run another model.") from error
        detector = options.load_detector(active_model)
        should_import = not active_model or detector.model.model_hash != active_model.model_hash
        return cls(directory, detector, should_import, keep_gb)

    def __init__(
        self,
        directory: str | os.PathLike[str],
        detector: Detector,
        should_import: bool = True,
        keep_gb: float | None = None,
    ) -> None:
        """Every version shares the encoders of `detector`. With `should_import`, its model is added to the project."""
        if keep_gb is not None and not 0 <= keep_gb < 1e9:
            raise CoevoadError(f"the cap on pictures must be a number of gigabytes, not {keep_gb:g}")
        project = self.project = Project(directory, create=True)
        self.images, self.examples, self.pictures = ImageStore(project), ExampleStore(project), PictureStore(project)
        self.versions = Versions(project)
        self.images.remove_orphans()
        if should_import:
            self.versions.import_model(detector.model)
        if keep_gb is not None:
            self.pictures.set_storage_limit(keep_gb)
        self._loaded: tuple[int | None, Detector] = None, detector
        self._lock = threading.Lock()

    def get_active_detector(self) -> tuple[int, Detector]:
        """Return the active version and its detector. Another process may have promoted one since the last call."""
        with self._lock:
            version, (loaded_version, detector) = self.versions.active_version, self._loaded
            assert version is not None  # The first model of a project is activated.
            if version != loaded_version:
                model = self.versions.load_model(version)
                detector = detector.with_model(model)
                detector.predictor.validate_rules()
                self._loaded = version, detector
                logger.info("Version %d is live: %s, %s.", version, model.resolve_part_name(), model.config.setting)
                for warning in model.list_warnings():
                    logger.warning("%s", warning)
            return version, detector

    def inspect_image(self, path: str, content: bytes | ImageError, name: str | None = None) -> Inspection:
        version, detector = self.get_active_detector()
        predictor, route = detector.predictor, detector.predictor.route_rules(name)
        if isinstance(content, ImageError):
            return Inspection(path, None, version, detector, name, content)
        if isinstance(pixels := _decode_pixels(content, detector.model), ImageError):
            return Inspection(path, content, version, detector, name, pixels)
        (encoded_image,) = predictor.encode_images([pixels])
        checked = predictor.check_quality(encoded_image)
        outcome = checked if isinstance(checked, ImageError) else predictor.create_results([checked], route, name)[0]
        image_stats = encoded_image.stats if isinstance(encoded_image, EncodedImage) else None
        pixel_hash = hashlib.blake2b(pixels.data, digest_size=16).hexdigest()
        return Inspection(path, content, version, detector, name, outcome, image_stats, pixel_hash)

    def record_inspection(self, inspection: Inspection, part_id: str | None = None) -> Row:
        """Raise `ProjectError` unless the record is on the disk, or has joined the caller's transaction."""
        if part_id is not None and len(part_id) > MAX_ID_LENGTH:
            raise CoevoadError(f"the id has {len(part_id)} characters, and may have {MAX_ID_LENGTH}")
        row, content, image_stats = _build_row(inspection), inspection.content, inspection.image_stats
        verdict, path = row.get("verdict", "error"), PurePath(row["path"])
        anomaly_map = _encode_anomaly_map(inspection)
        with self.project.transaction():
            (database_row,) = self.project.query(
                "INSERT INTO inspections VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL) RETURNING *",
                *(format_timestamp(), escape_surrogates(part_id or path.stem)),
                *(None if content is None else compute_sha256(content), inspection.version, verdict, row.get("score")),
                *(image_stats.get_drift_measures().values() if image_stats else [None] * len(DRIFT_MEASURES)),
                json.dumps(row),
            )
            if "cause" in row:
                self.project.query("INSERT INTO frame_errors VALUES (?, ?)", database_row["number"], row["cause"])
            if content and image_stats:
                self.pictures.add_picture(database_row["number"], verdict, content, path.name, anomaly_map)
        return parse_record(database_row)


def _decode_pixels(content: bytes, model: Model) -> np.ndarray | ImageError:
    try:
        return np.asarray(read_image(io.BytesIO(content), model.config.imaging.intensity_range))
    except ImageError as error:
        return ImageError(str(error))  # The raised error's traceback would keep the pixels alive.
    except MemoryError:
        return ImageError("there is not enough memory to read this image")


def _encode_anomaly_map(inspection: Inspection) -> bytes | None:
    if not isinstance(inspection.outcome, Result):
        return None
    layer = colorize_anomaly_map(inspection.outcome.coarse_map, inspection.detector.model.config.thresholds)
    return compress_image(create_thumbnail(layer, _STORED_MAP_SIZE), "png")


def _build_row(inspection: Inspection) -> Row:
    predictor, model, outcome = inspection.detector.predictor, inspection.detector.model, inspection.outcome
    defect_classes = model.rules.get_defect_classes(model.resolve_part_name(inspection.name))
    return (
        {"path": escape_surrogates(inspection.path)}
        | serialize_outcome(outcome, model)
        | ({"cause": outcome.cause} if isinstance(outcome, FrameError) else {})
        | {"rule": asdict(predictor.describe_rules(predictor.route_rules(inspection.name), inspection.name))}
        | {"lists": defect_classes.model_dump(mode="json"), "thresholds": model.config.thresholds.model_dump()}
    )
