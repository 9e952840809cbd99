"""Every version of a project's model, and the append-only record of which one is active."""

import logging
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coevoad.errors import CoevoadError
from coevoad.model.config import FORMAT_VERSION
from coevoad.model.model import Model
from coevoad.model.serialization import read_model, write_model
from coevoad.station.project import ConflictError, Project, format_timestamp

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Activation:
    """Event `number` activated `version`. A rollback restores the event `rollback_to`."""

    number: int
    version: int
    rollback_to: int | None


class Versions:
    def __init__(self, project: Project) -> None:
        self._project = project

    @property
    def active_version(self) -> int | None:
        activation = self.get_activation()
        return activation.version if activation else None

    @property
    def base_version(self) -> int | None:
        """The most recently imported version. Drafts start from it."""
        return self._project.get_setting("given")

    def get_activation(self, number: int | None = None) -> Activation | None:
        """Return event `number`, or else the latest."""
        rows = self._project.query(
            "SELECT * FROM activations WHERE activation = coalesce(?, (SELECT max(activation) FROM activations))",
            number,
        )
        return Activation(*rows[0]) if rows else None

    def list_versions(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self._project.query("SELECT * FROM versions ORDER BY version DESC")]

    def load_model(self, version: int | None) -> Model:
        if not self._project.query("SELECT 1 FROM versions WHERE version = ?", version):
            raise CoevoadError(f"the project has no version {version}")
        try:
            return read_model(self._get_directory(version))
        except CoevoadError as error:
            raise CoevoadError(f"version {version} is damaged: {error}") from error

    def import_model(self, model: Model) -> None:
        """Add and activate an external model, unless it is the base version: a restart must not undo a promotion."""
        with self._project.transaction():
            version, reason = self.add_version(model), "given at start-up"
            is_new = version != self.base_version
            active_version = self.active_version
            if active_version not in (None, version) and (corruption := self._find_corruption(active_version)):
                self._log_corruption(f"{corruption}. Version {version} is live instead.")
                is_new, reason = True, "given at start-up, in place of a damaged version"
            if is_new:
                self._project.set_setting("given", version)
                self._activate_version(version, reason)
        if version != self.active_version:
            message = "Version %d stays live. The model that you gave is version %d: the page can go back to it."
            logger.warning(message, self.active_version, version)

    def add_version(self, model: Model) -> int:
        """Return the version that holds `model`. A corrupt copy is renamed and written again."""
        with self._project.transaction():
            self._update_model_hashes()
            if rows := self._project.query("SELECT version FROM versions WHERE model = ?", model.model_hash):
                ((version,),) = rows
                if not (corruption := self._find_corruption(version)):
                    return version
                self._log_corruption(f"{corruption}. It is restored from the same model.")
            else:
                ((version,),) = self._project.query(
                    "INSERT INTO versions (model, time, name, setting, model_format) VALUES (?, ?, ?, ?, ?) "
                    "RETURNING version",
                    *(model.model_hash, format_timestamp()),
                    *(model.resolve_part_name(), model.config.setting, FORMAT_VERSION),
                )
            if (directory := self._get_directory(version)).exists():  # A killed process may also leave one.
                directory.rename(directory.with_name(f"{version}.{uuid.uuid4().hex[:8]}.replaced"))
            write_model(model, directory)
        return version

    def promote_model(self, model: Model, expected_activation: int, reason: str) -> int:
        """Activate `model` and return its version. Raise `ConflictError` if `expected_activation` is stale."""
        with self._project.transaction():
            self._check_activation(expected_activation)
            version = self.add_version(model)
            self._activate_version(version, reason)
        return version

    def roll_back(self, expected_activation: int) -> None:
        """Restore the previously active version. Raise `ConflictError` if `expected_activation` is stale."""
        with self._project.transaction():
            current = self._check_activation(expected_activation)
            if current.rollback_to is None or (target := self.get_activation(current.rollback_to)) is None:
                raise CoevoadError("no earlier version has been live")
            self.load_model(target.version)  # A corrupt version would stop the line.
            self._project.query("INSERT INTO activations VALUES (NULL, ?, ?)", target.version, target.rollback_to)
            self._project.append_log("roll back", f"from version {current.version} to version {target.version}")

    def _check_activation(self, expected_activation: int) -> Activation:
        current = self.get_activation()
        if current is None or current.number != expected_activation:
            raise ConflictError(f"version {self.active_version} has gone live meanwhile, so nothing was changed")
        return current

    def _activate_version(self, version: int, reason: str) -> None:
        current = self.get_activation()
        if current is None or current.version != version:
            self._project.query("INSERT INTO activations VALUES (NULL, ?, ?)", version, current and current.number)
            self._project.append_log("promote", f"version {version}: {reason}")

    def _update_model_hashes(self) -> None:
        """A model migration changes model hashes. Without this, the same `--model` would undo a promotion."""
        for (version,) in self._project.query("SELECT version FROM versions WHERE model_format < ?", FORMAT_VERSION):
            try:
                model_hash = self.load_model(version).model_hash
            except CoevoadError:
                continue
            statement = "UPDATE OR IGNORE versions SET model = ?, model_format = ? WHERE version = ?"
            self._project.query(statement, model_hash, FORMAT_VERSION, version)

    def _find_corruption(self, version: int | None) -> str | None:
        try:
            self.load_model(version)
        except CoevoadError as error:
            return str(error)
        return None

    def _log_corruption(self, message: str) -> None:
        self._project.append_log("damage", message)
        logger.warning("%s", message)

    def _get_directory(self, version: int | None) -> Path:
        return self._project.directory / "models" / str(version)
