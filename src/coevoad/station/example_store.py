"""The examples of the Teach view: references to stored images, with their labels. The storage cap never deletes one."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from coevoad.errors import CoevoadError
from coevoad.station.image_store import ImageStore, compute_sha256
from coevoad.station.project import ConflictError, Project, format_timestamp

Label = Literal["good", "bad"]
# The options that the page offers. "acceptable" is stored as the label "good" with a class name.
Category = Literal["good", "acceptable", "bad"]
MAX_EXAMPLES = 500


@dataclass(frozen=True)
class Annotation:
    """An example's label and class name.

    A normal example with a `defect_class` shows an acceptable mark of that name. `force_include` exempts a normal
    example from outlier removal.
    """

    label: Label | None = None
    defect_class: str | None = None
    force_include: bool = False

    @classmethod
    def from_input(
        cls, category: Category | None, defect_class: str | None = None, force_include: bool = False
    ) -> Annotation:
        """Return an annotation without the values that don't apply to `category`.

        Raises:
            CoevoadError: `category` is "acceptable", and `defect_class` is empty.
        """
        defect_class = (defect_class or "").strip() or None
        if category != "acceptable":
            return cls(category, defect_class if category == "bad" else None, force_include and category == "good")
        if defect_class is None:
            raise CoevoadError("an acceptable mark needs a name, but defect_class is empty")
        return cls("good", defect_class)

    @classmethod
    def from_directory(cls, label: Label | None, defect_class: str | None) -> Annotation:
        """Return the annotation for the values of `parse_directory_label`."""
        return cls(label, (defect_class or "").strip() or None)

    @classmethod
    def from_json(cls, text: str) -> Annotation:
        fields = json.loads(text)
        return cls(fields["label"], fields["kind"], fields["insisted"])

    @property
    def category(self) -> Category | None:
        return "acceptable" if self.label == "good" and self.defect_class else self.label

    def to_json(self) -> str:
        """Return the value of `decisions.previous_example`, whose keys are column names of the table `examples`."""
        return json.dumps({"label": self.label, "kind": self.defect_class, "insisted": self.force_include})

    def __str__(self) -> str:
        terms = self.category or "no label", self.defect_class, "insisted on" if self.force_include else None
        return ", ".join(filter(None, terms))


@dataclass(frozen=True)
class StoredExample:
    sha256: str
    path: Path
    name: str
    annotation: Annotation


class ExampleStore:
    def __init__(self, project: Project) -> None:
        self._project, self._images = project, ImageStore(project)

    def upload_example(self, content: bytes, file_name: str, annotation: Annotation) -> tuple[str, str | None]:
        """Return the image's hash, and a warning if it keeps a label or defect class that differs from `annotation`."""
        with self._project.transaction():
            example = self.find_example(compute_sha256(content))
            if example is None and self.get_usage()["count"] >= MAX_EXAMPLES:
                raise CoevoadError(f"the page takes {MAX_EXAMPLES} examples: delete some, or use `coevoad adapt`")
            sha256 = self._images.add_image(content, file_name)
            stored = example.annotation if example else Annotation()
            merged = stored if stored.label else annotation
            # A class name applies only with its own label: that of a defect must never name an acceptable mark.
            if merged.label == annotation.label and merged.defect_class is None:
                merged = replace(merged, defect_class=annotation.defect_class)
            if example is None or merged != stored:
                self.save_example(sha256, file_name, merged)
        if annotation.category in (None, merged.category) and annotation.defect_class in (None, merged.defect_class):
            return sha256, None
        return sha256, f"it stays labelled “{merged}”, not “{annotation}”: change that on its card"

    def save_example(self, sha256: str, file_name: str, annotation: Annotation) -> None:
        """Add an example for a stored image, or replace the annotation of its example."""
        with self._project.transaction():
            is_new = self.find_example(sha256) is None
            ((name,),) = self._project.query(
                "INSERT INTO examples VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
                "SET label = excluded.label, kind = excluded.kind, insisted = excluded.insisted RETURNING name",
                *(sha256, file_name, format_timestamp()),
                *(annotation.label, annotation.defect_class, annotation.force_include),
            )
            if annotation.label or not is_new:
                self._project.append_log("label", f"{name}: {annotation}")

    def find_example(self, sha256: str) -> StoredExample | None:
        return next(iter(self._select_examples("WHERE sha256 = ?", sha256)), None)

    def get_example(self, sha256: str) -> StoredExample:
        if (example := self.find_example(sha256)) is None:
            raise CoevoadError(f"the project no longer holds the example {sha256[:12]}")
        return example

    def list_examples(self) -> list[StoredExample]:
        """Return the latest `MAX_EXAMPLES`, oldest first."""
        return self._select_examples("ORDER BY time DESC, examples.rowid DESC LIMIT ?", MAX_EXAMPLES)[::-1]

    def list_class_names(self) -> dict[Category, list[str]]:
        """Return the names in use of the acceptable marks and of the defect classes, sorted."""
        rows = self._project.query("SELECT DISTINCT kind, label FROM examples WHERE kind IS NOT NULL ORDER BY kind")
        return {
            "acceptable": [name for name, label in rows if label == "good"],
            "bad": [name for name, label in rows if label == "bad"],
        }

    def get_usage(self) -> dict[str, int]:
        statement = "SELECT count(*) AS count, total(bytes) AS bytes FROM examples JOIN images USING (sha256)"
        return dict(self._project.query(statement)[0])

    def delete_example(self, sha256: str) -> None:
        with self._project.transaction():
            self._project.append_log("delete", f"the example {self.get_example(sha256).name}")
            self._project.query("DELETE FROM examples WHERE sha256 = ?", sha256)
            self._images.release_images([sha256])

    def delete_all_examples(self, expected_count: int) -> None:
        """Raise `ConflictError` unless there are `expected_count` examples, the count that the user confirmed."""
        with self._project.transaction():
            rows = self._project.query("DELETE FROM examples RETURNING sha256")
            if len(rows) != expected_count:
                raise ConflictError(f"there are now {len(rows)} examples, not {expected_count}: nothing was deleted")
            self._project.append_log("delete", f"all {len(rows)} examples")
            self._images.release_images(row["sha256"] for row in rows)

    def _select_examples(self, clauses: str, *values: object) -> list[StoredExample]:
        return [
            StoredExample(
                row["sha256"],
                self._images.directory / row["file"],
                row["name"],
                Annotation(row["label"], row["kind"], bool(row["insisted"])),
            )
            for row in self._project.query(f"SELECT * FROM examples JOIN images USING (sha256) {clauses}", *values)
        ]
