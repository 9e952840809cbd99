"""The user's overrides of a project's base model: its part name, rules, ignore mask and thresholds."""

import base64
import io

from coevoad.detector import Detector
from coevoad.errors import CoevoadError
from coevoad.frozen_config import FrozenConfig


class Edits(FrozenConfig):
    """The project setting `edits`, whose keys are these field names. None keeps the base model's value.

    Attributes:
        name: The part name.
        normal: The rule that describes a normal part.
        abnormal: The rule that describes an anomalous part.
        defects: The phrases of the defect classes.
        accept: The phrases of the allowed classes.
        mask: The ignore mask as a base64-encoded PNG file, or "" for no mask.
        review: The review threshold.
        fail: The fail threshold.
        afresh: Whether to discard the base model's support samples.
    """

    name: str | None = None
    normal: str | None = None
    abnormal: str | None = None
    defects: tuple[str, ...] | None = None
    accept: tuple[str, ...] | None = None
    mask: str | None = None
    review: float | None = None
    fail: float | None = None
    afresh: bool = False

    def apply_to(self, detector: Detector) -> Detector:
        """Return `detector` with the mask, name and rules applied. Thresholds are applied after adaptation."""
        if self.mask is not None:
            try:
                detector = detector.with_ignore_mask(io.BytesIO(base64.b64decode(self.mask)) if self.mask else None)
            except ValueError as error:
                raise CoevoadError(f"mask is not valid base64: {error}") from error
        if self.name is not None:
            detector = detector.with_model(detector.model.with_config(name=detector.model.resolve_part_name(self.name)))
        # The rules are set for this part name, because the model's rules for that name would override wildcard rules.
        name = detector.model.resolve_part_name()
        return detector.with_rules(self.normal, self.abnormal, name, defects=self.defects, accept=self.accept)

    def describe_changes(self, previous: Edits) -> str:
        """Return the fields that differ from `previous`, as text for the project's log."""
        changes = {key: value for key, value in dict(self).items() if value != getattr(previous, key)}
        if changes.get("mask") is not None:
            changes["mask"] = "painted" if self.mask else "cleared"
        return "; ".join(f"{key}: {'reset' if value is None else value}" for key, value in changes.items())
