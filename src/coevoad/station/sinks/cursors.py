"""Each destination's persistent state: the number of its last acknowledged event, its error and its lock file."""

from pathlib import Path

from coevoad.hashing import hash_values
from coevoad.station.events import get_latest_event_number
from coevoad.station.project import Project

# The key under which the project migration stores the single cursor of format 1.
_UNASSIGNED_DESTINATION = ""


def create_cursor(project: Project, destination: str) -> bool:
    """Store a cursor for `destination` unless it has one: the unassigned cursor if any, else the latest event.

    Return True in the last case.
    """
    with project.transaction():
        project.query(
            "UPDATE OR IGNORE sinks SET destination = ? WHERE destination = ?", destination, _UNASSIGNED_DESTINATION
        )
        inserted_rows = project.query(
            "INSERT OR IGNORE INTO sinks (destination, cursor) VALUES (?, ?) RETURNING cursor",
            destination,
            get_latest_event_number(project),
        )
    return bool(inserted_rows)


def read_cursor(project: Project, destination: str) -> int:
    return project.query("SELECT cursor FROM sinks WHERE destination = ?", destination)[0]["cursor"]


def write_cursor(project: Project, destination: str, cursor: int, error: str | None) -> None:
    project.query("UPDATE sinks SET cursor = ?, error = ? WHERE destination = ?", cursor, error, destination)


def get_lock_path(project: Project, destination: str) -> Path:
    """Return the file that the process which delivers to `destination` keeps locked."""
    return project.directory / f".sink-{hash_values(destination)}.lock"
