"""Runs a line: a source fills the spool, each frame is inspected and recorded, and sinks deliver the records."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath

from coevoad.encoders.hardware import Precision
from coevoad.errors import CoevoadError, ImageError
from coevoad.inference.results import Result
from coevoad.io.paths import escape_surrogates
from coevoad.model.serialization import ModelSource
from coevoad.station.frame_errors import FrameError
from coevoad.station.history import Row
from coevoad.station.image_store import compute_sha256
from coevoad.station.locks import WATCH_LOCK, hold_lock
from coevoad.station.service import Inspection, InspectionService, ModelOptions
from coevoad.station.sinks.delivery import deliver_events
from coevoad.station.sinks.mqtt import MqttSink
from coevoad.station.sources.directory import DirectorySource
from coevoad.station.sources.protocol import Source
from coevoad.station.spool import DEFAULT_SPOOL_GB, Spool, SpooledFrame

_IDLE_SECONDS = 0.02
_RECENT_DIRECTORY_COUNT = 16
logger = logging.getLogger(__name__)


def watch(
    folder: str | os.PathLike[str],
    project: str | os.PathLike[str],
    model: ModelSource | None = None,
    name: str | None = None,
    *,
    mqtt: str | Sequence[str] | None = None,
    mqtt_ca: str | os.PathLike[str] | None = None,
    poll: bool = False,
    keep_gb: float | None = None,
    spool_gb: float = DEFAULT_SPOOL_GB,
    precision: Precision = "auto",
    bits: int | None = None,
    value_range: tuple[float, float] | None = None,
    stop: threading.Event | None = None,
) -> Iterator[Row]:
    """Inspect each new file under a directory, and yield its history record after that is committed.

    Args:
        folder: The directory that the camera writes to. Nothing in it is moved or deleted.
        project: The project directory. It is created if it does not exist.
        model: As for `load`, like `precision`, `bits` and `value_range`. It goes live, unless it was given last
            time too. Without one, the live version stays, and a new project gets the default model.
        name: The part name that the rules refer to.
        mqtt: Publish results and decisions to this broker, or these: mqtt://[USER:PASSWORD@]HOST[:PORT][/TOPIC].
        mqtt_ca: A PEM file with the certificate authority of an mqtts:// broker, in place of the system's.
        poll: Poll the directory, for a network share, which sends no change events.
        keep_gb: The cap on pictures of inspected parts: 5 at first, and then the most recently passed value.
        spool_gb: The cap on copies of frames that wait for inspection.
        stop: Ends the watch when it is set.

    Example:
        >>> for row in coevoad.watch("camera", "disc-line", "disc-model"):
        ...     print(row["id"], row.get("verdict", "error"))
    """
    validate_directories(Path(folder), Path(project))
    sinks = create_sinks(mqtt, mqtt_ca)
    service = InspectionService.open(project, ModelOptions(model, name, precision, bits, value_range), keep_gb)
    source = DirectorySource(Path(folder), service.project, poll)
    stop = stop or threading.Event()
    with watch_source(service, source, spool_gb, stop) as rows, deliver_events(service.project, sinks):
        yield from rows


def create_sinks(mqtt: str | Sequence[str] | None, mqtt_ca: str | os.PathLike[str] | None) -> list[MqttSink]:
    urls = [url for url in ([mqtt] if isinstance(mqtt, str) else mqtt or []) if url]
    if mqtt_ca and not urls:
        raise CoevoadError("--mqtt-ca needs --mqtt")
    return [MqttSink.from_url(url, Path(mqtt_ca) if mqtt_ca else None) for url in urls]


def validate_directories(camera_directory: Path, project_directory: Path) -> None:
    if not camera_directory.is_dir():
        raise CoevoadError(f"{camera_directory} is not a folder")
    if project_directory.resolve().is_relative_to(camera_directory.resolve()):
        raise CoevoadError(
            f"the project's own pictures would be inspected: keep {project_directory} outside {camera_directory}"
        )


@contextmanager
def watch_source(
    service: InspectionService, source: Source, spool_gb: float, stop: threading.Event
) -> Iterator[Iterator[Row]]:
    """Start acquiring at once, and yield an iterator that inspects and records the frames until `stop` is set."""
    if not 0 <= spool_gb < 1e9:
        raise CoevoadError(f"the cap on the spool must be a number of gigabytes, not {spool_gb:g}")
    project, stop_acquiring = service.project, threading.Event()

    def inspect_frames() -> Iterator[Row]:
        service.get_active_detector()[1].warm_up(with_text=False)
        logger.info("Watching %s", source.name)
        while not stop.is_set():
            if acquisition.done():
                return acquisition.result()
            if frame := spool.claim_frame():
                yield _record_frame(service, source, spool, frame)
            else:
                stop.wait(_IDLE_SECONDS)

    with hold_lock(project.directory / WATCH_LOCK, f"another watch is recording in {project.directory}"):
        spool = Spool(project, spool_gb * 1e9)
        project.set_setting("watch", {"folder": source.name})
        with ThreadPoolExecutor(1) as executor:
            acquisition = executor.submit(source.acquire_frames, spool, stop_acquiring)
            try:
                yield inspect_frames()
            finally:
                stop_acquiring.set()


def _record_frame(service: InspectionService, source: Source, spool: Spool, frame: SpooledFrame) -> Row:
    inspection = service.inspect_image(
        frame.path, _reread_frame(source, frame) if frame.content is None else frame.content
    )
    with service.project.transaction():
        if not frame.is_renamed:
            inspection = _reject_repeat(service, inspection)
        row = service.record_inspection(inspection)
        spool.remove_frame(frame.number)
    return row


def _reread_frame(source: Source, frame: SpooledFrame) -> bytes | ImageError:
    content = source.reread_frame(frame.path)
    if content is not None and compute_sha256(content) == frame.sha256:
        return content
    change = "deleted" if content is None else "overwritten"
    return FrameError("overload", f"dropped by overload: the spool held no copy, and the frame was {change} meanwhile")


def _reject_repeat(service: InspectionService, inspection: Inspection) -> Inspection:
    """Compare with the previous frame, and with the previous one of the same directory, which may be one camera's."""
    if inspection.pixel_hash is None:
        return inspection
    directory = escape_surrogates(str(PurePath(inspection.path).parent))
    recent: dict[str, str] = service.project.get_setting("recent_pixel_hashes", {})
    previous_hashes = [*list(recent.values())[-1:], recent.pop(directory, None)]
    recent[directory] = inspection.pixel_hash
    service.project.set_setting("recent_pixel_hashes", dict(list(recent.items())[-_RECENT_DIRECTORY_COUNT:]))
    if inspection.pixel_hash not in previous_hashes or not isinstance(inspection.outcome, Result):
        return inspection
    message = "camera fault: the frame repeats the previous frame's pixels; check whether the camera is frozen"
    return replace(inspection, outcome=FrameError("repeated", message))
