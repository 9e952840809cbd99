"""Compares a model with the active one, on the labeled examples and on recent passed parts, before its promotion."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from coevoad.detector import Detector
from coevoad.errors import CoevoadError, ImageError
from coevoad.model.model import Model
from coevoad.reports.acceptance import LabeledPrediction, Rate, compute_rates
from coevoad.station.draft import Draft
from coevoad.station.example_scores import ExampleScores, score_example
from coevoad.station.example_store import Label
from coevoad.station.service import InspectionService

_PASSED_SAMPLE_SIZE = 20
_CACHED_COMPARISON_COUNT = 4
_Scores = ExampleScores | ImageError


@dataclass(frozen=True)
class _ScoredImage:
    """`label` is None for a part of the passed sample. `scores` are the active model's and the candidate's."""

    sha256: str
    name: str
    label: Label | None
    scores: tuple[_Scores, _Scores]


class Promotion:
    def __init__(self, service: InspectionService, draft: Draft) -> None:
        self._service, self._draft = service, draft
        # Maps (activation number, candidate's model hash) to the candidate and a summary for the log.
        self._comparisons: dict[tuple[int, str], tuple[Model, str]] = {}

    def compare_models(self, version: int | None) -> dict[str, Any]:
        """Compare the stored `version`, or the draft if `version` is None, with the active version."""
        activation = self._service.versions.get_activation()
        active_version, active = self._service.get_active_detector()
        assert activation is not None
        examples = [example for example in self._service.examples.list_examples() if example.annotation.label]
        if version is None:
            result = self._draft.wait_for_result()
            candidate, draft_scores = result.detector, result.scores
            examples = [example for example in examples if example.sha256 in draft_scores]
        else:
            candidate, draft_scores = active.with_model(self._service.versions.load_model(version)), {}
        detectors = active, candidate
        images = [
            _ScoredImage(
                *(example.sha256, example.name, example.annotation.label),
                self._score_image(detectors, example.sha256, example.path, draft_scores.get(example.sha256)),
            )
            for example in examples
        ] + [
            _ScoredImage(sha256, part_id, None, self._score_image(detectors, sha256, path, None))
            for part_id, sha256, path in self._service.pictures.list_passed_parts(_PASSED_SAMPLE_SIZE)
        ]
        active_rates, candidate_rates = (_compute_model_rates(detectors[index], images, index) for index in (0, 1))
        summary = ", ".join(
            f"{name.replace('_', ' ')} {rate.count} of {rate.total}" for name, rate in candidate_rates.items()
        )
        comparisons = self._comparisons | {(activation.number, candidate.model.model_hash): (candidate.model, summary)}
        self._comparisons = dict(list(comparisons.items())[-_CACHED_COMPARISON_COUNT:])
        rejection_rate = candidate_rates["passed_now_stopped"]
        return {
            "activation": activation.number,
            "active": _describe_model(active, active_rates) | {"version": active_version},
            "candidate": _describe_model(candidate, candidate_rates) | {"version": version},
            "example_count": len(examples),
            "passed_sample": {"count": rejection_rate.total, "rejected_count": rejection_rate.count},
            "changes": _list_changes(detectors, images),
        }

    def promote_model(self, model_hash: str, expected_activation: int) -> int:
        if (comparison := self._comparisons.get((expected_activation, model_hash))) is None:
            raise CoevoadError(f"compare the model {model_hash[:12]} with the live one first")
        return self._service.versions.promote_model(comparison[0], expected_activation, comparison[1])

    def _score_image(
        self, detectors: tuple[Detector, Detector], sha256: str, path: Path, candidate_scores: _Scores | None
    ) -> tuple[_Scores, _Scores]:
        active, candidate = detectors
        encoded_image = self._draft.encode_image(active, sha256, path)
        active_scores = score_example(active, encoded_image)
        if candidate_scores is None and candidate.model.feature_config_hash != active.model.feature_config_hash:
            encoded_image = self._draft.encode_image(candidate, sha256, path)
        return active_scores, candidate_scores or score_example(candidate, encoded_image)


def _get_verdict(detector: Detector, scores: _Scores, label: Label | None = None) -> str:
    """With `label`, return the verdict that error rates count, and without it that of `detect`."""
    if isinstance(scores, ImageError):
        return "error"
    thresholds = detector.model.config.thresholds
    scores = scores.estimate_unseen_scores(label) if label else scores
    return thresholds.classify_score(scores.combine_scores(thresholds))


def _compute_model_rates(detector: Detector, images: list[_ScoredImage], index: int) -> dict[str, Rate]:
    verdicts = [(image, _get_verdict(detector, image.scores[index], image.label)) for image in images]
    labeled = [
        LabeledPrediction(image.name, image.label == "bad", verdict) for image, verdict in verdicts if image.label
    ]
    is_rejected = [verdict != "pass" for image, verdict in verdicts if not image.label]
    return compute_rates(labeled) | {"passed_now_stopped": Rate.from_flags(is_rejected)}


def _list_changes(detectors: tuple[Detector, Detector], images: list[_ScoredImage]) -> list[dict[str, Any]]:
    changes = []
    for image in images:
        active, candidate = map(_get_verdict, detectors, image.scores, strict=True)
        if active != candidate:
            description = {"sha256": image.sha256, "name": image.name, "label": image.label}
            changes.append(description | {"active": active, "candidate": candidate})
    return changes


def _describe_model(detector: Detector, model_rates: dict[str, Rate]) -> dict[str, Any]:
    model, predictor = detector.model, detector.predictor
    return {
        "model_hash": model.model_hash,
        "name": model.resolve_part_name(),
        "setting": model.config.setting,
        "thresholds": model.config.thresholds.model_dump(),
        "rule": asdict(predictor.describe_rules(predictor.route_rules(), None)),
        "defect_classes": model.rules.get_defect_classes(model.resolve_part_name()).model_dump(),
        "warnings": model.list_warnings(),
        "rates": {name: str(rate) for name, rate in model_rates.items()},
    }
