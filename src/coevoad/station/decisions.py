"""Review decisions, as append-only events. A decided part is an example, and its label always equals its decision."""

from dataclasses import replace
from pathlib import PurePath

from coevoad.errors import CoevoadError
from coevoad.station.example_store import Annotation, ExampleStore
from coevoad.station.history import Row
from coevoad.station.project import ConflictError, Project, format_timestamp
from coevoad.station.review import find_part


class Decisions:
    def __init__(self, project: Project) -> None:
        self._project, self._examples = project, ExampleStore(project)

    def decide_part(self, number: int, annotation: Annotation, expected_event: int | None) -> int:
        """Decide inspection `number`, or correct its decision, and return the new event's number.

        Raises:
            ConflictError: The part's latest decision is not `expected_event`, which is None for a part without one.
        """
        if annotation.label is None:
            raise CoevoadError("a decision needs the label good or bad, not None")
        with self._project.transaction():
            part = self._get_part(number, expected_event)
            example = self._examples.find_example(part["sha256"])
            previous = example.annotation if example else None
            if previous and previous.category == annotation.category:
                annotation = replace(previous, defect_class=annotation.defect_class or previous.defect_class)
            event = self._append_decision(part, annotation, previous)
            if example or (part["has_picture"] and "error" not in part):
                self._examples.save_example(part["sha256"], PurePath(part["path"]).name, annotation)
                self._sync_decisions(part["sha256"])
        return event

    def undo_decision(self, event: int) -> None:
        """Restore the part's decision and its example as they were before `event`. A repeated call changes nothing.

        Raises:
            ConflictError: The part has been decided again since.
        """
        with self._project.transaction():
            if not (rows := self._project.query("SELECT * FROM decisions WHERE event = ?", event)):
                raise CoevoadError(f"the project has no decision {event}")
            (decision,) = rows
            from_clause = "FROM decisions WHERE inspection = ?"
            if self._project.query(f"SELECT 1 {from_clause} AND undoes = ?", decision["inspection"], event):
                return
            part = self._get_part(decision["inspection"], event)
            previous_rows = self._project.query(
                f"SELECT decision, kind {from_clause} AND event < ? ORDER BY event DESC LIMIT 1", part["number"], event
            )
            example = self._examples.find_example(part["sha256"])
            restored = Annotation(*previous_rows[0]) if previous_rows else Annotation()
            self._append_decision(part, restored, example.annotation if example else None, undoes=event)
            if example and decision["previous_example"]:
                previous = Annotation.from_json(decision["previous_example"])
                self._examples.save_example(example.sha256, example.name, previous)
                self._sync_decisions(example.sha256)
            elif example and not self._list_decisions(example.sha256):
                self._examples.delete_example(example.sha256)
            elif example and restored.label:  # The undone correction had recreated a deleted example.
                self.label_example(example.sha256, restored)

    def label_example(self, sha256: str, annotation: Annotation) -> None:
        """Set an example's annotation, and correct the decisions on the parts that it shows."""
        with self._project.transaction():
            self._examples.save_example(sha256, self._examples.get_example(sha256).name, annotation)
            self._sync_decisions(sha256)

    def upload_example(self, content: bytes, file_name: str, annotation: Annotation) -> tuple[str, str | None]:
        """Call `ExampleStore.upload_example`. An image of a decided part keeps that decision as its label."""
        with self._project.transaction():
            sha256, _ = self._examples.upload_example(content, file_name, Annotation())
            if (decided := self._list_decisions(sha256)) and not self._examples.get_example(sha256).annotation.label:
                self._examples.save_example(sha256, file_name, decided[-1][1])
            previous = self._examples.get_example(sha256).annotation
            _, warning = self._examples.upload_example(content, file_name, annotation)
            if self._examples.get_example(sha256).annotation != previous:  # The upload added a class name.
                self._sync_decisions(sha256)
        return sha256, warning

    def _sync_decisions(self, sha256: str) -> None:
        """Append a correction for each decision on this image that differs from the annotation of its example."""
        annotation = self._examples.get_example(sha256).annotation
        for number, decided in self._list_decisions(sha256):
            if (decided.label, decided.defect_class) != (annotation.label, annotation.defect_class):
                part = find_part(self._project, number)
                assert part is not None
                self._append_decision(part, annotation, decided)

    def _list_decisions(self, sha256: str) -> list[tuple[int, Annotation]]:
        """Return the number and the current decision of each decided inspection of this image."""
        rows = self._project.query(
            "SELECT number, decision, "
            "(SELECT kind FROM decisions WHERE inspection = number ORDER BY event DESC LIMIT 1) AS kind "
            "FROM inspections WHERE sha256 = ? AND decision IS NOT NULL ORDER BY number",
            sha256,
        )
        return [(row["number"], Annotation(row["decision"], row["kind"])) for row in rows]

    def _get_part(self, number: int, expected_event: int | None) -> Row:
        if (part := find_part(self._project, number)) is None:
            raise CoevoadError(f"the project has no inspection {number}")
        if part["event"] != expected_event:
            category = Annotation(part["decision"], part["kind"]).category
            state = f"decided as {category}" if category else "returned to the queue"
            raise ConflictError(f"{part['id']} was {state} meanwhile, so nothing was changed. Line can correct it.")
        return part

    def _append_decision(
        self, part: Row, annotation: Annotation, previous_example: Annotation | None, undoes: int | None = None
    ) -> int:
        """Return the new event's number. `inspections.decision` and `pictures.status` are denormalized copies."""
        query, number, label = self._project.query, part["number"], annotation.label
        ((event,),) = query("INSERT INTO events (inspection, topic) VALUES (?, 'decisions') RETURNING event", number)
        query(
            "INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(event, number, format_timestamp(), label, annotation.defect_class),
            *(previous_example and previous_example.to_json(), undoes),
        )
        query("UPDATE inspections SET decision = ? WHERE number = ?", label, number)
        status = "decided" if label else part.get("verdict", "error")
        query("UPDATE pictures SET status = ? WHERE number = ?", status, number)
        action = "undo" if undoes else "correction" if part["decision"] else "review"
        previous = Annotation(part["decision"], part["kind"]) if part["decision"] else "undecided"
        change = f"{previous} to {annotation if label else 'undecided'}"
        self._project.append_log(action, f"{part['id']} (inspection {number}): from {change}")
        return event
