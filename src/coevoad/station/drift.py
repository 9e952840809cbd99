"""Compares a version's latest parts with its baseline: the model's normal images, or else its first parts."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coevoad.model.model import Model
from coevoad.preprocessing.image_stats import DRIFT_MEASURES
from coevoad.scorers.score_stats import compute_logits, estimate_robust_std
from coevoad.station.project import Project

_MIN_PART_COUNT, _MAX_PART_COUNT = 10, 50
# The lower bound of the standard deviation of score logits, which a few normal images may underestimate.
_MIN_LOGIT_STD = 0.2
_MAX_CHANGES = {"score": 2.0, "brightness": 0.2, "detail": 0.2, "sharpness": 0.2}
# A measure near 0, as in a dark field, would have a large relative change from noise alone.
_MIN_DENOMINATORS = {"brightness": 16.0, "detail": 1.0, "sharpness": 0.1}
_SELECT_PARTS = "SELECT * FROM inspections WHERE version = ? AND brightness IS NOT NULL ORDER BY number {} LIMIT ?"


@dataclass(frozen=True)
class Drift:
    """The value of `drift` in /health, whose keys are these field names.

    Attributes:
        against: A description of the baseline.
        parts: The number of recent parts that were compared with the baseline.
        changes: The shift of the median score logit in standard deviations, and each image measure's relative change.
        drifting: The keys of `changes` that exceed their limits.
    """

    against: str
    parts: int
    changes: dict[str, float]
    drifting: list[str]


def measure_drift(project: Project, version: int, model: Model) -> Drift | None:
    """Return None while the version has too few parts. No part is both in the baseline and compared with it."""
    recent_parts = project.query(_SELECT_PARTS.format("DESC"), version, _MAX_PART_COUNT)
    adaptation, image_limits = model.config.adaptation, model.config.image_limits
    if adaptation and image_limits and image_limits.medians:
        baseline_name, baseline_scores, baseline = "the model's images", adaptation.normal_scores, image_limits.medians
    else:
        first_parts = project.query(_SELECT_PARTS.format("ASC"), version, 2 * _MAX_PART_COUNT)
        if len(first_parts) < 2 * _MIN_PART_COUNT:
            return None
        # Scores vary more, so their baseline grows with the history. The baseline of the image measures is fixed, so
        # that it never includes an early change of the illumination.
        first_parts = first_parts[: len(first_parts) // 2]
        recent_parts = [part for part in recent_parts if part["number"] > first_parts[-1]["number"]]
        baseline_name, baseline_scores = "this version's first parts", _list_scores(first_parts)
        baseline = _compute_medians(first_parts[:_MIN_PART_COUNT])
    if len(recent_parts) < _MIN_PART_COUNT:
        return None
    medians = _compute_medians(recent_parts)
    changes = {
        name: (medians[name] - baseline[name]) / max(baseline[name], _MIN_DENOMINATORS[name]) for name in DRIFT_MEASURES
    }
    if baseline_scores and _list_scores(recent_parts):
        baseline_logits = compute_logits(baseline_scores)
        logit_shift = np.median(compute_logits(_list_scores(recent_parts))) - np.median(baseline_logits)
        changes = {"score": float(logit_shift / max(estimate_robust_std(baseline_logits), _MIN_LOGIT_STD))} | changes
    drifting = [name for name, change in changes.items() if abs(change) > _MAX_CHANGES[name]]
    return Drift(baseline_name, len(recent_parts), changes, drifting)


def _list_scores(parts: Sequence[sqlite3.Row]) -> list[float]:
    return [part["score"] for part in parts if part["score"] is not None]


def _compute_medians(parts: Sequence[sqlite3.Row]) -> dict[str, float]:
    return {name: float(np.median([part[name] for part in parts])) for name in DRIFT_MEASURES}
