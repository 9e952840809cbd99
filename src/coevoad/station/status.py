"""The state of a line, as `/health`, `/metrics` and the page show it."""

from dataclasses import asdict
from typing import Any

from coevoad.station.drift import measure_drift
from coevoad.station.frame_errors import CAUSES
from coevoad.station.history import VERDICTS
from coevoad.station.locks import WATCH_LOCK, is_locked
from coevoad.station.project import Project
from coevoad.station.service import InspectionService
from coevoad.station.sinks.delivery import get_sink_statuses

_RATE_WINDOW, _LOSS_WINDOW = 1000, 100  # In records.


def get_line_status(service: InspectionService) -> dict[str, Any]:
    """`problems` has a sentence for each fault that currently needs an operator's attention."""
    project, (version, detector) = service.project, service.get_active_detector()
    drift, sinks = measure_drift(project, version, detector.model), get_sink_statuses(project)
    is_watching = is_locked(project.directory / WATCH_LOCK)
    ((frame_count, review_count, latest_number),) = project.query(
        "SELECT (SELECT count(*) FROM spool), (SELECT count(*) FROM pictures WHERE status = 'review'), "
        "(SELECT coalesce(max(number), 0) FROM inspections)"
    )
    recent_losses = _count_lost_frames(project, latest_number - _LOSS_WINDOW)
    problems = [
        f"Frames lost among the last {_LOSS_WINDOW} records, with the cause {cause}: {count}."
        for cause, count in recent_losses.items()
        if count
    ]
    problems += [
        f"Messages wait for {sink.destination}: {sink.error}" for sink in sinks if sink.is_running and sink.error
    ]
    if frame_count and not is_watching:
        problems.append(f"No watch is running, and frames wait in the spool: {frame_count}.")
    # A destination that is no longer used would otherwise show a backlog indefinitely.
    counted_sinks = [sink for sink in sinks if sink.is_running] or sinks
    return {
        "problems": problems,
        "live_version": version,
        "watching": is_watching,
        "backlog": {
            "files": frame_count,
            "messages": max((sink.backlog for sink in counted_sinks), default=0),
            "reviews": review_count,
        },
        "lost_frames": _count_lost_frames(project, 0),
        "sinks": [asdict(sink) for sink in sinks],
        "drift": drift and asdict(drift),
    }


def count_recent_verdicts(project: Project) -> dict[str, int]:
    latest = "SELECT verdict FROM inspections ORDER BY number DESC LIMIT ?"
    counts = project.query(f"SELECT verdict, count(*) FROM ({latest}) GROUP BY 1", _RATE_WINDOW)
    return dict.fromkeys(VERDICTS, 0) | dict(map(tuple, counts))


def _count_lost_frames(project: Project, after: int) -> dict[str, int]:
    counts = project.query("SELECT cause, count(*) FROM frame_errors WHERE number > ? GROUP BY 1", after)
    return dict.fromkeys(CAUSES, 0) | dict(map(tuple, counts))
