"""Error rates and suggested thresholds, computed from a model's verdicts on the labeled images of one category."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from coevoad.inference.results import RuleUsed
from coevoad.model.config import Thresholds
from coevoad.model.serialization import BUILTIN_NAMES
from coevoad.rules.rule import DefectClasses

# The suggested review threshold minimizes ESCAPE_COST * (escape rate) + (fraction of normal images that do not pass).
ESCAPE_COST = 5
MAX_STOPPED_FRACTION = 0.5  # A threshold at which a larger fraction of normal images does not pass is not usable.


@dataclass(frozen=True)
class LabeledPrediction:
    """A test image's label and prediction. If it was not inspected, `verdict` is "error" and `score` is None.

    `raw_score` and `discounted_score` are set if a defect or accept list makes `score` depend on the review threshold.
    """

    path: str
    is_anomalous: bool
    verdict: str
    score: float | None = None
    error: str = ""
    is_support_sample: bool = False
    raw_score: float | None = None
    discounted_score: float | None = None

    @property
    def decision_score(self) -> float:
        """The image passes under any review threshold above this score. It is infinite after an error."""
        return self.raw_score or (np.inf if self.score is None else self.score)

    def compute_score(self, review_threshold: float) -> float:
        """Return the score that would be reported for the image under `review_threshold`."""
        if self.raw_score is None or self.discounted_score is None:
            return self.decision_score
        return Thresholds(review=review_threshold, fail=1).combine_scores(self.raw_score, self.discounted_score)

    @property
    def misclassification(self) -> str | None:
        """Either "escape" or "false reject", or None if the verdict is correct or is "review"."""
        if self.is_anomalous:
            return "escape" if self.verdict == "pass" else None
        return "false reject" if self.verdict in ("fail", "error") else None


@dataclass(frozen=True)
class Rate:
    """A binomial proportion. The field names are keys of evaluation.json.

    `share` is `count / total`, and `low` and `high` are its exact (Clopper-Pearson) 95% confidence limits. All three
    are None if `total` is 0.
    """

    count: int
    total: int
    share: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_flags(cls, flags: Sequence[bool]) -> Rate:
        """Return the rate of True in `flags`."""
        count, total = int(sum(flags)), len(flags)
        if not total:
            return cls(0, 0)
        low = special.betaincinv(count, total - count + 1, 0.025) if count else 0
        high = special.betaincinv(count + 1, total - count, 0.975) if count < total else 1
        return cls(count, total, count / total, float(low), float(high))

    def __str__(self) -> str:
        if not self.total:
            return "no such images"
        return f"{self.count} of {self.total}: {self.share:.1%} ({self.low:.1%} to {self.high:.1%})"


def compute_rates(predictions: Sequence[LabeledPrediction]) -> dict[str, Rate]:
    """Return the error and review rates, by their keys in evaluation.json."""
    normal = [prediction for prediction in predictions if not prediction.is_anomalous]
    anomalous = [prediction for prediction in predictions if prediction.is_anomalous]
    return {
        "escapes": Rate.from_flags([prediction.misclassification is not None for prediction in anomalous]),
        "false_rejects": Rate.from_flags([prediction.misclassification is not None for prediction in normal]),
        "good_in_review": Rate.from_flags([prediction.verdict == "review" for prediction in normal]),
        "defective_in_review": Rate.from_flags([prediction.verdict == "review" for prediction in anomalous]),
    }


@dataclass(frozen=True)
class TradeOffCurve:
    """The error rates as functions of the review threshold.

    Attributes:
        thresholds: (T,), one review threshold in each interval between consecutive scores.
        escape_rates: (T,), the fraction of anomalous images that pass.
        stopped_rates: (T,), the fraction of normal images that do not pass.
    """

    thresholds: np.ndarray
    escape_rates: np.ndarray
    stopped_rates: np.ndarray

    @classmethod
    def from_predictions(cls, predictions: Sequence[LabeledPrediction]) -> TradeOffCurve | None:
        """Return None unless `predictions` has both normal and anomalous images."""
        scores = np.array([prediction.decision_score for prediction in predictions])
        is_anomalous = np.array([prediction.is_anomalous for prediction in predictions], bool)
        if is_anomalous.all() or not is_anomalous.any():
            return None
        edges = np.unique([0, *scores[np.isfinite(scores)], 1])
        # An escape costs more than a stopped normal image, so each threshold is near the lower end of its interval.
        thresholds = edges[:-1] + np.diff(edges) / (1 + ESCAPE_COST)
        anomalous_pass_rates, normal_pass_rates = (
            np.searchsorted(np.sort(label_scores), thresholds) / len(label_scores)
            for label_scores in (scores[is_anomalous], scores[~is_anomalous])
        )
        return cls(thresholds, anomalous_pass_rates, 1 - normal_pass_rates)

    @property
    def costs(self) -> np.ndarray:
        """(T,). Stopping every image costs 1."""
        return ESCAPE_COST * self.escape_rates + self.stopped_rates

    @property
    def best_index(self) -> int:
        return int(np.argmin(self.costs))

    @property
    def best_threshold(self) -> float:
        return float(self.thresholds[self.best_index])

    @property
    def has_usable_threshold(self) -> bool:
        """Whether `best_threshold` passes enough normal images, and costs less than stopping every image."""
        return bool(self.stopped_rates[self.best_index] <= MAX_STOPPED_FRACTION and self.costs[self.best_index] < 1)


@dataclass(frozen=True)
class CategoryAcceptance:
    """One category's predictions, and the model settings that produced them.

    Attributes:
        thumbnails: Data URLs of misclassified images, by path.
        model_source: The value of `--model` that loads exactly this model, or None if there is none.
    """

    predictions: list[LabeledPrediction]
    model_hash: str
    setting: str
    thresholds: Thresholds
    rule: RuleUsed
    defect_classes: DefectClasses
    thumbnails: dict[str, str] = field(default_factory=dict, repr=False)
    model_source: str | None = None

    @property
    def misclassified(self) -> list[LabeledPrediction]:
        """The escapes, followed by the false rejects."""
        misclassified = (prediction for prediction in self.predictions if prediction.misclassification)
        return sorted(misclassified, key=lambda prediction: not prediction.is_anomalous)

    def count_verdicts(self) -> dict[str, dict[str, int]]:
        """Return the number of images by label and verdict."""
        counts = Counter((prediction.is_anomalous, prediction.verdict) for prediction in self.predictions)
        return {
            label: {verdict: counts[is_anomalous, verdict] for verdict in ("pass", "review", "fail")}
            for label, is_anomalous in (("good", False), ("defective", True))
        }

    def suggest_thresholds(self) -> dict[str, Any] | None:
        """Return a valid `review` and `fail` pair, its rates on these images, and the `command` that sets it.

        If no pair is usable, the pair is the model's and `command` is None. Return None if a label has no images.
        """
        if (curve := TradeOffCurve.from_predictions(self.predictions)) is None:
            return None
        review, fail, command = self.thresholds.review, self.thresholds.fail, None
        if curve.has_usable_threshold:
            decision_scores = np.array([prediction.decision_score for prediction in self.predictions])
            review = _round_threshold(curve.best_threshold, decision_scores)
            fail = max(review, _round_threshold(fail, self._compute_scores(review)))
            command = _format_command(self.model_source, review, fail)
        scores = self._compute_scores(review)
        is_anomalous = np.array([prediction.is_anomalous for prediction in self.predictions])
        return {
            "review": review,
            "fail": fail,
            "escapes": float(np.mean(scores[is_anomalous] < review)),
            "good_not_passed": float(np.mean(scores[~is_anomalous] >= review)),
            "false_rejects": float(np.mean(scores[~is_anomalous] >= fail)),
            "command": command,
        }

    def to_dict(self) -> dict[str, Any]:
        """Return this category's item of `acceptance` in evaluation.json."""
        return {name: asdict(rate) for name, rate in compute_rates(self.predictions).items()} | {
            "model": self.model_hash,
            "thresholds": self.thresholds.model_dump(),
            "suggested": self.suggest_thresholds(),
            "rule": asdict(self.rule),
            "misjudged": [prediction.path for prediction in self.misclassified],
        }

    def _compute_scores(self, review_threshold: float) -> np.ndarray:
        return np.array([prediction.compute_score(review_threshold) for prediction in self.predictions])


def _round_threshold(threshold: float, scores: np.ndarray) -> float:
    """Round to the fewest decimals, at least 4, that leave `scores < threshold` unchanged."""
    candidates = (round(threshold, decimals) for decimals in range(4, 17))
    return next((value for value in candidates if np.array_equal(scores < value, scores < threshold)), threshold)


def _format_command(model_source: str | None, review: float, fail: float) -> str:
    arguments = ["--model", model_source or "MODEL", "--review", str(review), "--fail", str(fail)]
    if model_source and (model_source in BUILTIN_NAMES or not Path(model_source).is_dir()):
        arguments += ["--out", "tuned-model"]  # A built-in model or a zip file can't be changed in place.
    return shlex.join(["coevoad", "thresholds", *arguments])
