"""The routes of the Line and Review views, and of the dialog for versions and storage."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, Field

from coevoad.io.paths import escape_surrogates
from coevoad.io.reading import read_image
from coevoad.reports.overlay import compress_image, create_thumbnail, render_color_legend
from coevoad.station import review
from coevoad.station.decisions import Decisions
from coevoad.station.example_store import Annotation, Category
from coevoad.station.promotion import Promotion
from coevoad.station.service import InspectionService
from coevoad.station.status import count_recent_verdicts, get_line_status

_LATEST_PART_COUNT, _QUEUE_PAGE_SIZE, _LOG_ENTRY_COUNT = 100, 20, 200
_IMAGE_SIZES = {"small": 480, "full": 16_384}  # Browsers show nothing larger.
_MAX_LOSSLESS_PIXELS = 6_000_000
_Activation = Annotated[int, Body(embed=True)]


class DecisionRequest(BaseModel):
    """`expected_event` is the part's `event` at the time that the page displayed it."""

    label: Category
    defect_class: str | None = Field(None, max_length=100)
    expected_event: int | None


def create_project_routes(service: InspectionService, promotion: Promotion, is_recording: bool) -> APIRouter:
    """`is_recording` is False if /detect does not record its inspections in this project."""
    router, project, decisions = APIRouter(), service.project, Decisions(service.project)

    @router.get("/project")
    def get_project() -> dict[str, Any]:
        activation = service.versions.get_activation()
        assert activation is not None
        rollback = service.versions.get_activation(activation.rollback_to) if activation.rollback_to else None
        return {
            "directory": escape_surrogates(str(project.directory)),
            "is_recording": is_recording,
            "activation": activation.number,
            "active_version": activation.version,
            "rollback_version": rollback and rollback.version,
            "versions": service.versions.list_versions(),
            "usage": {"examples": service.examples.get_usage(), "pictures": service.pictures.get_usage()},
            "keep_gb": service.pictures.keep_gb,
            "log": project.read_log(_LOG_ENTRY_COUNT),
            "color_legend": render_color_legend(service.get_active_detector()[1].model.config.thresholds),
        }

    @router.get("/line")
    def get_line(id: str = "") -> dict[str, Any]:
        model = service.get_active_detector()[1].model
        return get_line_status(service) | {
            "name": model.resolve_part_name(),
            "setting": model.config.setting,
            "thresholds": model.config.thresholds.model_dump(),
            "warnings": model.list_warnings(),
            "source": project.get_setting("watch", {}).get("folder"),
            "verdict_counts": count_recent_verdicts(project),
            "parts": review.list_latest_parts(project, id or None, _LATEST_PART_COUNT),
            "class_names": service.examples.list_class_names(),
        }

    @router.get("/review")
    def get_review_queue(
        queue: Literal["review", "stopped", "passed"] = "review", cursor: int = 0, include_cursor: bool = False
    ) -> dict[str, Any]:
        """Return the parts that follow inspection `cursor` in `queue`. "stopped" has the verdicts review and fail."""
        if queue == "passed":
            version = service.versions.active_version
            assert version is not None
            count, parts = review.list_passed_parts_by_score(project, version, cursor, _QUEUE_PAGE_SIZE, include_cursor)
        else:
            verdicts = ("review", "fail") if queue == "stopped" else ("review",)
            count, parts = review.list_undecided_parts(project, verdicts, cursor, _QUEUE_PAGE_SIZE, include_cursor)
        return {"pending_count": count, "parts": parts, "class_names": service.examples.list_class_names()}

    @router.post("/review/{number}")
    def decide_part(number: int, request: DecisionRequest) -> dict[str, Any]:
        """`is_example` is False if the project does not hold the part's picture."""
        annotation = Annotation.from_input(request.label, request.defect_class)
        with project.transaction():
            decisions.decide_part(number, annotation, request.expected_event)
            part = review.find_part(project, number)
            assert part is not None
            is_example = service.examples.find_example(part["sha256"]) is not None
        return {key: part[key] for key in ("event", "decision", "kind")} | {"is_example": is_example}

    @router.post("/decisions/{event}/undo", status_code=204)
    def undo_decision(event: int) -> None:
        decisions.undo_decision(event)

    @router.get("/maps/{number}")
    def get_anomaly_map(number: int) -> Response:
        return Response(service.pictures.get_anomaly_map(number), media_type="image/png")

    @router.get("/images/{sha256}/{size}")
    def get_image(sha256: str, size: Literal["small", "full"]) -> Response:
        """Return the image as the model received it: in 8 bits, with its EXIF orientation applied."""
        intensity_range = service.get_active_detector()[1].model.config.imaging.intensity_range
        image = create_thumbnail(read_image(service.images.get_path(sha256), intensity_range), _IMAGE_SIZES[size])
        file_format = "png" if size == "full" and image.width * image.height <= _MAX_LOSSLESS_PIXELS else "jpeg"
        return Response(
            compress_image(image, file_format, 95 if size == "full" else 82), media_type=f"image/{file_format}"
        )

    @router.delete("/examples/{sha256}", status_code=204)
    def delete_example(sha256: str) -> None:
        service.examples.delete_example(sha256)

    @router.delete("/examples", status_code=204)
    def delete_examples(expected_count: int) -> None:
        service.examples.delete_all_examples(expected_count)

    @router.delete("/pictures", status_code=204)
    def delete_pictures(last_number: int, review_count: int | None = None) -> None:
        service.pictures.delete_pictures(last_number, review_count)

    @router.post("/versions/compare")
    def compare_models(version: Annotated[int | None, Body(embed=True)] = None) -> dict[str, Any]:
        return promotion.compare_models(version)

    @router.post("/versions/promote")
    def promote_model(model_hash: Annotated[str, Body(embed=True)], expected_activation: _Activation) -> dict[str, int]:
        return {"active_version": promotion.promote_model(model_hash, expected_activation)}

    @router.post("/versions/roll-back", status_code=204)
    def roll_back_version(expected_activation: _Activation) -> None:
        service.versions.roll_back(expected_activation)

    return router
