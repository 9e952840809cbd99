"""The commands `watch`, `history` and `serve`."""

import json
import signal
import threading
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import coevoad
from coevoad.cli import options
from coevoad.cli.output import format_row
from coevoad.errors import CoevoadError, require_extra

Project = Annotated[
    Path, Option("--project", metavar="DIR", help="The directory that stores one part's images, models and history.")
]
ActiveModel = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A model directory or zip file, default, or fast. If omitted, the project keeps its live model.",
    ),
]
MqttUrls = Annotated[
    list[str] | None,
    Option(
        "--mqtt",
        metavar="URL",
        help="Publish results and decisions to mqtt://[USER:PASSWORD@]HOST[:PORT][/TOPIC]. Repeatable.",
    ),
]
MqttCa = Annotated[
    Path | None, Option("--mqtt-ca", metavar="FILE", help="The CA certificate of an mqtts:// broker, in PEM format.")
]
Poll = Annotated[
    bool, Option("--poll", help="Poll the directory. Use this for a network share, which sends no change events.")
]
ImageStorageLimit = Annotated[
    float | None,
    Option(
        "--keep-gb",
        metavar="GB",
        help="The storage limit for images of inspected parts. Default: the project's stored limit, or else 5.",
    ),
]
SpoolLimit = Annotated[
    float, Option("--spool-gb", metavar="GB", help="The storage limit for copies of frames that await inspection.")
]


def watch_directory(
    directory: Annotated[
        Path,
        Argument(metavar="FOLDER", help="The directory that the camera writes to. No file in it is moved or deleted."),
    ],
    project: Project,
    model: ActiveModel = None,
    name: options.Name = None,
    mqtt_urls: MqttUrls = None,
    mqtt_ca: MqttCa = None,
    poll: Poll = False,
    keep_gb: ImageStorageLimit = None,
    spool_gb: SpoolLimit = 2.0,
    as_json: options.Json = False,
    precision: options.Precision = "auto",
    bits: options.Bits = None,
    value_range: options.ValueRange = None,
) -> None:
    """Inspect each new file in a directory exactly once, and record the result in a project."""
    stop_event = threading.Event()
    rows = coevoad.watch(
        directory,
        project,
        model,
        name,
        mqtt=mqtt_urls,
        mqtt_ca=mqtt_ca,
        poll=poll,
        keep_gb=keep_gb,
        spool_gb=spool_gb,
        precision=precision,
        bits=bits,
        value_range=value_range,
        stop=stop_event,
    )
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    for row in rows:
        print(json.dumps(row) if as_json else format_row(row), flush=True)


def list_history(
    project: Project,
    part_id: Annotated[str | None, Option("--id", help="List only the part with this ID.")] = None,
    since: Annotated[
        str | None,
        Option("--since", metavar="TIME", help="The earliest local time, such as 2027-01-04 or 2027-01-04T14:30."),
    ] = None,
    until: Annotated[
        str | None,
        Option("--until", metavar="TIME", help="The end time, exclusive. A date includes that entire day."),
    ] = None,
    verdict: Annotated[
        Literal["pass", "review", "fail", "error"] | None, Option("--verdict", help="List only this verdict.")
    ] = None,
    as_json: options.Json = False,
    csv_path: Annotated[
        Path | None, Option("--csv", metavar="FILE", help="Write a new CSV file instead of printing.")
    ] = None,
) -> None:
    """List a project's inspections, oldest first."""
    from coevoad.station.history import write_history

    rows = coevoad.history(project, part_id, since=since, until=until, verdict=verdict)
    if csv_path:
        write_history(csv_path, rows)
        return
    for row in rows:
        print(json.dumps(row) if as_json else f"{row['time']}  {format_row(row | {'path': row['id']})}")


def serve_http(
    model: ActiveModel = None,
    project: Annotated[
        Path | None,
        Option("--project", metavar="DIR", help="Store the inspections, and the page's examples and models, here."),
    ] = None,
    watched_directory: Annotated[
        Path | None, Option("--watch", metavar="FOLDER", help="Also inspect each new file in this directory.")
    ] = None,
    name: options.Name = None,
    mqtt_urls: MqttUrls = None,
    mqtt_ca: MqttCa = None,
    poll: Poll = False,
    keep_gb: ImageStorageLimit = None,
    spool_gb: SpoolLimit = 2.0,
    port: Annotated[int, Option("--port", min=1, max=65535, help="The TCP port to listen on.")] = 8000,
    host: Annotated[
        str, Option("--host", help="The address to listen on. Any address other than loopback needs --token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, Option("--token", envvar="COEVOAD_TOKEN", help="The bearer token that clients must send.")
    ] = None,
    max_queue_size: Annotated[
        int, Option("--queue", min=1, help="The maximum number of running and waiting requests. Others get HTTP 503.")
    ] = 8,
    max_upload_mb: Annotated[int, Option("--max-upload", min=1, metavar="MB", help="The maximum upload size.")] = 64,
    precision: options.Precision = "auto",
    bits: options.Bits = None,
    value_range: options.ValueRange = None,
) -> None:
    """Serve the inspection page and the HTTP API."""
    with require_extra("serve"):
        from coevoad.server.request_validation import RequestLimits
        from coevoad.server.runner import StationOptions, run_server
    from coevoad.station.service import ModelOptions

    if project is None and (mqtt_urls or keep_gb is not None):
        raise CoevoadError("--mqtt and --keep-gb need --project")
    station_options = StationOptions(project, watched_directory, poll, mqtt_urls, mqtt_ca, keep_gb, spool_gb)
    limits = RequestLimits(host, token, max_queue_size, max_upload_mb * 10**6)
    run_server(ModelOptions(model, name, precision, bits, value_range), limits, port, station_options)
