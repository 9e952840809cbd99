"""Runs the HTTP server, together with the optional directory watch and the sinks."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from coevoad.server.app import create_app, get_default_project_directory
from coevoad.server.request_validation import RequestLimits
from coevoad.station.history import Row
from coevoad.station.service import InspectionService, ModelOptions
from coevoad.station.sinks.delivery import deliver_events
from coevoad.station.sources.directory import DirectorySource
from coevoad.station.spool import DEFAULT_SPOOL_GB
from coevoad.station.watch import create_sinks, validate_directories, watch_source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StationOptions:
    """The arguments of `watch`. With neither a project nor a camera, nothing is recorded."""

    project_directory: Path | None = None
    camera_directory: Path | None = None
    poll: bool = False
    mqtt: Sequence[str] | None = None
    mqtt_ca: Path | None = None
    keep_gb: float | None = None
    spool_gb: float = DEFAULT_SPOOL_GB

    def open_service(self, model_options: ModelOptions) -> InspectionService | None:
        if not (self.project_directory or self.camera_directory):
            return None
        project_directory = self.project_directory or get_default_project_directory(model_options.load_detector())
        if self.camera_directory:
            validate_directories(self.camera_directory, project_directory)
        return InspectionService.open(project_directory, model_options, self.keep_gb)


def run_server(model_options: ModelOptions, limits: RequestLimits, port: int, station: StationOptions) -> None:
    """If the watch fails, the server stops with its error: a healthy page would hide a stopped line."""
    sinks, stop = create_sinks(station.mqtt, station.mqtt_ca), threading.Event()
    family = socket.AF_INET6 if ":" in limits.host else socket.AF_INET
    # asyncio sets TCP_NODELAY only if the socket's protocol is IPPROTO_TCP.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener, ExitStack() as stack:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((limits.host, port))  # A busy port is reported before anything is loaded or changed.
        service, rows = station.open_service(model_options), None
        if service and station.camera_directory:  # Acquisition starts before the encoders load.
            source = DirectorySource(station.camera_directory, service.project, station.poll)
            rows = stack.enter_context(watch_source(service, source, station.spool_gb, stop))
        if service:
            stack.enter_context(deliver_events(service.project, sinks))
        detector = service.get_active_detector()[1] if service else model_options.load_detector()
        detector.warm_up()
        for warning in [] if service else detector.model.list_warnings():
            logger.warning("%s", warning)
        app = create_app(detector, limits, service)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))

        # Once it has stopped, uvicorn raises the signal again, which would interrupt the watch and the sinks.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, server.handle_exit)

        def count_rows(rows: Iterator[Row]) -> None:
            try:
                for row in rows:
                    app.state.monitor.count_inspection(row.get("verdict", "error"))
            finally:
                server.should_exit = True

        logger.info("Serving on http://%s:%d", f"[{limits.host}]" if family == socket.AF_INET6 else limits.host, port)
        with ThreadPoolExecutor(1) as executor:
            watch_future = executor.submit(count_rows, rows) if rows else None
            try:
                server.run([listener])
            finally:
                stop.set()
            if watch_future:
                watch_future.result()
