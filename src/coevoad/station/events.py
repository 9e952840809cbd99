"""The ordered, append-only stream of results and review decisions that sinks deliver."""

from dataclasses import dataclass
from typing import Any, Literal

from coevoad.station.history import parse_record
from coevoad.station.project import Project

_SELECT_EVENTS = """
SELECT events.event, topic, inspections.*, decisions.time AS decision_time, decisions.decision AS event_decision, kind
FROM events JOIN inspections ON number = events.inspection LEFT JOIN decisions USING (event)
WHERE events.event > ? ORDER BY events.event LIMIT ?
"""


@dataclass(frozen=True)
class Event:
    number: int
    topic: Literal["results", "decisions"]
    payload: dict[str, Any]


def read_events(project: Project, after: int, limit: int) -> list[Event]:
    """Return up to `limit` events whose numbers follow `after`, in order. Event numbers have no gaps."""
    events = []
    for row in project.query(_SELECT_EVENTS, after, limit):
        if row["topic"] == "results":
            payload = parse_record(row) | {"decision": None}  # A later decision is an event of its own.
        else:
            payload = {key: row[key] for key in ("event", "number", "id", "sha256", "verdict", "kind")}
            payload |= {"time": row["decision_time"], "decision": row["event_decision"]}
        events.append(Event(row["event"], row["topic"], payload))
    return events


def get_latest_event_number(project: Project) -> int:
    return project.query("SELECT coalesce(max(event), 0) FROM events")[0][0]
