"""Assembles the FastAPI application from its middleware, routes and error handlers."""

import asyncio
import json
import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import platformdirs
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from coevoad import __version__
from coevoad.detector import Detector
from coevoad.errors import CoevoadError
from coevoad.io.paths import escape_surrogates
from coevoad.reports.html import render_template
from coevoad.server.detect_route import add_detect_route
from coevoad.server.monitoring import Monitor
from coevoad.server.project_routes import create_project_routes
from coevoad.server.request_validation import RequestLimits, RequestValidationMiddleware
from coevoad.server.schemas import EXAMPLE_REQUEST, EXAMPLE_RESPONSE
from coevoad.server.teach_routes import create_teach_routes
from coevoad.station.draft import Draft
from coevoad.station.project import ConflictError, ProjectError
from coevoad.station.promotion import Promotion
from coevoad.station.service import InspectionService

_STATIC_DIRECTORY = Path(__file__).parent / "page"
# `mimetypes` is not used: the Windows registry may map .js to text/plain, which browsers do not execute.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
logger = logging.getLogger(__name__)


def create_app(
    detector: Detector, limits: RequestLimits | None = None, service: InspectionService | None = None
) -> FastAPI:
    """Without `service`, /detect uses `detector` and records nothing, and the page uses the default project."""
    # FastAPI's documentation pages are disabled, because they load their scripts from another host.
    app = FastAPI(title="coevoad", version=__version__, docs=None)
    app.add_middleware(RequestValidationMiddleware, limits=limits or RequestLimits())
    _add_error_handlers(app)
    app.state.monitor = Monitor(app, service)
    add_detect_route(app, detector, service, app.state.monitor)
    _add_static_routes(app)
    try:
        page_service = service or InspectionService(get_default_project_directory(detector), detector)
        _add_page_routes(app, page_service, is_recording=service is not None)
    except (ProjectError, OSError) as error:  # For example, in a container with a read-only home directory.
        logger.warning("The page has no project to work in: %s. Give --project.", error)
    return app


def get_default_project_directory(detector: Detector) -> Path:
    """Return a path in the user's data directory that depends on the model's part name."""
    slug = re.sub(r"\W+", "-", detector.model.resolve_part_name().casefold())[:50]
    return platformdirs.user_data_path("coevoad") / f"project-{slug}"


def _add_page_routes(app: FastAPI, service: InspectionService, is_recording: bool) -> None:
    draft = Draft(service)

    @asynccontextmanager
    async def close_draft_on_shutdown(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(draft.close)

    router = APIRouter(prefix="/page", include_in_schema=False, lifespan=close_draft_on_shutdown)
    router.include_router(create_teach_routes(service, draft))
    router.include_router(create_project_routes(service, Promotion(service, draft), is_recording))
    app.include_router(router)


def _add_static_routes(app: FastAPI) -> None:
    paths_by_name = {path.name: path for path in _STATIC_DIRECTORY.iterdir() if path.suffix in _MEDIA_TYPES}

    @app.get("/", include_in_schema=False)
    async def get_index() -> FileResponse:
        return await get_static_file("index.html")

    @app.get("/static/{name}", include_in_schema=False)
    async def get_static_file(name: str) -> FileResponse:
        if (path := paths_by_name.get(name)) is None:
            raise HTTPException(404)
        return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})

    @app.get("/docs", include_in_schema=False)
    async def get_api_docs() -> HTMLResponse:
        examples = {"example_request": EXAMPLE_REQUEST, "example_response": json.dumps(EXAMPLE_RESPONSE, indent=2)}
        return HTMLResponse(render_template("api.html", api=app.openapi(), **examples))


def _add_error_handlers(app: FastAPI) -> None:
    """Make every error response a JSON object with the key `error`."""

    @app.exception_handler(CoevoadError)
    async def handle_coevoad_error(_: Request, error: CoevoadError) -> JSONResponse:
        status_code = 507 if isinstance(error, ProjectError) else 409 if isinstance(error, ConflictError) else 422
        return JSONResponse({"error": escape_surrogates(str(error))}, status_code)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
        return JSONResponse({"error": message}, 422)

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
