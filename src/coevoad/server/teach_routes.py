"""The routes of the Teach view: examples, edits, and the draft model that is fitted from them."""

import io
import zipfile
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Form, Response, UploadFile
from PIL import Image
from pydantic import BaseModel, Field

from coevoad.adaptation.sample_files import parse_directory_label
from coevoad.adaptation.thresholds import describe_support
from coevoad.errors import CoevoadError, ImageError
from coevoad.io.opening import check_suffix
from coevoad.io.reading import read_image
from coevoad.model.serialization import serialize_model
from coevoad.reports.overlay import colorize_anomaly_map, compress_image, create_thumbnail, to_data_url
from coevoad.server.uploads import require_single_file
from coevoad.station.decisions import Decisions
from coevoad.station.draft import Draft, DraftResult
from coevoad.station.example_store import Annotation, Category, StoredExample
from coevoad.station.service import InspectionService

_MAP_SIZE = 1024


class LabelRequest(BaseModel):
    label: Category | None
    defect_class: str | None = Field(None, max_length=100)
    force_include: bool = False


def create_teach_routes(service: InspectionService, draft: Draft) -> APIRouter:
    router, decisions = APIRouter(), Decisions(service.project)

    @router.get("/teach")
    def get_state() -> dict[str, Any]:
        result, is_stale = draft.get_result()
        edits, fitted_model = draft.edits, result.detector.model
        edited_detector = edits.apply_to(draft.get_base_detector())
        model, pair = edited_detector.model, edited_detector.predictor.route_rules().pair
        result = draft.apply_thresholds(result)
        examples = [_describe_example(example, result) for example in service.examples.list_examples()]
        return {
            "fields": {"name": model.resolve_part_name(), "normal": str(pair.normal), "abnormal": str(pair.abnormal)}
            | model.rules.get_defect_classes(model.resolve_part_name()).model_dump(),
            "thresholds": result.detector.model.config.thresholds.model_dump(),
            "fitted_thresholds": None if edits.review is None else fitted_model.config.thresholds.model_dump(),
            "mask": model.ignore_mask
            and {"hash": model.ignore_mask.digest, "coverage": model.ignore_mask.describe_coverage()},
            "base_setting": model.config.adaptation and model.config.setting,
            "afresh": edits.afresh,
            "setting": fitted_model.config.setting,
            "support": describe_support(fitted_model),
            "error_message": "" if is_stale else result.error_message,
            "progress": (draft.progress or "Starting") if is_stale else "",
            "revision": result.revision,
            "examples": examples,
            "class_names": service.examples.list_class_names(),
            "omitted_count": service.examples.get_usage()["count"] - len(examples),
        }

    @router.post("/teach/edits")
    def apply_edits(changes: Annotated[dict[str, Any], Body()]) -> dict[str, Any]:
        draft.apply_edits(changes)
        return get_state()

    @router.post("/teach/examples", dependencies=[Depends(require_single_file)])
    def upload_example(file: UploadFile, path: Annotated[str, Form()]) -> dict[str, str | None]:
        """`path` starts at the dropped directory. The names of its directories may give a label and a class name."""
        relative_path, content = PurePosixPath(path), file.file.read()
        label, defect_class = parse_directory_label(relative_path.parent.parts)
        if label == "mask":
            return {"sha256": None, "warning": None}
        check_suffix(Path(relative_path.name))
        read_image(io.BytesIO(content), draft.get_base_detector().model.config.imaging.intensity_range)
        annotation = Annotation.from_directory(label, defect_class)
        sha256, warning = decisions.upload_example(content, relative_path.name, annotation)
        draft.retry_example(sha256)
        return {"sha256": sha256, "warning": warning}

    @router.post("/teach/examples/{sha256}")
    def label_example(sha256: str, request: LabelRequest) -> dict[str, Any]:
        annotation = Annotation.from_input(request.label, request.defect_class, request.force_include)
        decisions.label_example(sha256, annotation)
        return get_state()

    @router.get("/teach/examples/{sha256}")
    def get_regions(sha256: str) -> dict[str, Any]:
        draft_result = draft.apply_thresholds(draft.get_result()[0])
        predictor = draft_result.detector.predictor
        encoded_image = predictor.check_quality(
            draft_result.encoded_images.get(sha256) or ImageError("not inspected yet")
        )
        if isinstance(encoded_image, ImageError):
            return {"regions": [], "anomaly_map": None}
        (result,) = predictor.create_results([encoded_image], predictor.route_rules())
        layer = create_thumbnail(colorize_anomaly_map(result.coarse_map, predictor.model.config.thresholds), _MAP_SIZE)
        return {"regions": result.to_dict()["regions"], "size": result.size, "anomaly_map": to_data_url(layer, "png")}

    @router.get("/teach/mask")
    def get_mask() -> Response:
        """Return the ignore mask as a PNG that is opaque at ignored pixels and transparent elsewhere."""
        if not (ignore_mask := draft.edits.apply_to(draft.get_base_detector()).model.ignore_mask):
            raise CoevoadError("the draft has no ignore mask")
        layer = Image.fromarray(ignore_mask.mask.astype("uint8"))
        layer.putpalette([0, 0, 0, 0, 255, 0, 255, 255], "RGBA")
        return Response(compress_image(layer, "png"), media_type="image/png")

    @router.post("/teach/model")
    def download_model() -> Response:
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in serialize_model(draft.wait_for_result().detector.model).items():
                archive.writestr(name, content)
        return Response(file.getvalue(), media_type="application/zip")

    return router


def _describe_example(example: StoredExample, result: DraftResult) -> dict[str, Any]:
    """`score` is that of `detect`. The page computes it again from `scores` while a threshold is dragged."""
    row = {"sha256": example.sha256, "name": example.name, "is_outlier": example.sha256 in result.outliers}
    row |= asdict(example.annotation)
    if isinstance(scores := result.scores.get(example.sha256), ImageError):
        return row | {"error": str(scores)}
    if scores is None:
        return row | {"score": None}
    return row | {
        "score": scores.combine_scores(result.detector.model.config.thresholds),
        "scores": asdict(scores),
        "unseen_scores": asdict(scores.estimate_unseen_scores(example.annotation.label)),
    }
