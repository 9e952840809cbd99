"""The route /detect."""

import asyncio
import io
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form, Request, UploadFile

from coevoad.detector import Detector
from coevoad.errors import ImageError
from coevoad.io.reading import read_image
from coevoad.reports.overlay import render_overlay, to_data_url
from coevoad.server.monitoring import Monitor
from coevoad.server.schemas import ERROR_RESPONSES, Detection
from coevoad.server.uploads import require_single_file
from coevoad.station.service import InspectionService


def add_detect_route(
    app: FastAPI, default_detector: Detector, service: InspectionService | None, monitor: Monitor
) -> None:
    """With `service`, use its active version and record each inspection. Otherwise use `default_detector`."""
    executor = ThreadPoolExecutor(1)  # Inference on one image already uses all cores, and one thread bounds the memory.

    def inspect_upload(file: UploadFile, name: str | None, part_id: str | None, with_overlay: bool) -> dict[str, Any]:
        path, content = file.filename or "", file.file.read()
        if service:
            inspection = service.inspect_image(path, content, name)
            row = service.record_inspection(inspection, part_id)
            detector, result = inspection.detector, inspection.outcome
            if isinstance(result, ImageError):
                raise result
        else:
            detector, result = default_detector, default_detector.detect(io.BytesIO(content), name)
            row = {"path": path} | result.to_dict()
        if with_overlay:
            image = read_image(io.BytesIO(content), detector.model.config.imaging.intensity_range)
            row["overlay"] = to_data_url(render_overlay(image, result, detector.model))
        return row

    @app.post(
        "/detect",
        name="detect",  # OpenAPI derives the operation id and the name of the form's schema from it.
        response_model=Detection,
        response_model_exclude_unset=True,
        responses=ERROR_RESPONSES,
        dependencies=[Depends(require_single_file)],
    )
    async def detect_image(
        request: Request,
        file: UploadFile,
        name: Annotated[str | None, Form()] = None,
        id: Annotated[str | None, Form()] = None,
        overlay: Annotated[bool, Form()] = False,
    ) -> dict[str, Any]:
        """Inspect one image. `name` is the part's name. `id` identifies this part in a project's history, and defaults
        to the file's stem. With `overlay`, the response includes the image with its anomaly map as a data URL."""
        start_time, query = time.perf_counter(), request.query_params
        overlay = overlay or query.get("overlay", "").lower() in ("1", "true")
        arguments = file, name or query.get("name") or None, id or query.get("id"), overlay
        try:
            row = await asyncio.get_running_loop().run_in_executor(executor, inspect_upload, *arguments)
        except ImageError:
            monitor.count_inspection("error", time.perf_counter() - start_time)
            raise
        monitor.count_inspection(row["verdict"], time.perf_counter() - start_time)
        return row
