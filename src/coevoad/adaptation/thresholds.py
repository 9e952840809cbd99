"""Sets thresholds for rates of false rejects and of missed defects, from the held-out scores of a part's samples."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from coevoad.errors import CoevoadError
from coevoad.model.config import Adaptation
from coevoad.model.model import Model
from coevoad.scorers.score_stats import compute_logits, estimate_robust_std

DEFAULT_FALSE_REJECT, DEFAULT_MISSED = 0.4, 0.1
UNLABELED_FALSE_REJECT = 0.5  # Among unlabeled images, subtle defects hide above the normal ones' median.
_SMALL_SAMPLE_MARGIN = 2.0  # In logits. It is divided by the square of the number of samples.
_GAP_FRACTION = 1 / 3  # Of the way from the normal samples up to the anomalous ones. The rest is for subtler defects.
_FAIL_RATE_FRACTION = 0.2  # Of the normal parts that don't pass, the fraction that may also fail.
_FAIL_MARGIN = 0.5  # In logits.
# A normal sample is an outlier if its logit is above the median by both a margin and a number of robust deviations.
_OUTLIER_MARGIN, _OUTLIER_STD_COUNT, _MIN_OUTLIER_SAMPLES = 2.0, 3.5, 4
_MIN_UNLABELED_STD = 0.3
# The mode of unlabeled logits is at most this far above this quantile. A denser cluster further up is one of defects.
_MAX_MODE_OFFSET, _LOW_QUANTILE = 0.5, 0.15


def calibrate_thresholds(model: Model, false_reject: float | None = None, missed: float | None = None) -> Model:
    """A rate that is None keeps its value. Where the two rates conflict, `missed` has priority."""
    validate_rates(false_reject, missed)
    if (adaptation := model.config.adaptation) is None:
        raise CoevoadError("a false-reject rate needs good images to rest on: run `coevoad adapt` first")
    if adaptation.scored_under and (changes := adaptation.scored_under.list_changes(model.get_conditions())):
        raise CoevoadError(
            f"changed since the good images were scored: {', '.join(changes)}. "
            "Their scores support no false-reject rate now: run `coevoad adapt` again, with at least one image"
        )
    if missed and not adaptation.anomalous_scores:
        raise CoevoadError(f"missed={missed:g} needs bad examples to rest on: adapt to a folder with bad/")
    adaptation = adaptation.replace_fields(
        false_reject=false_reject or adaptation.false_reject, missed=missed or adaptation.missed
    )
    review, fail = compute_thresholds(adaptation)
    model = model.with_thresholds(*special.expit([review, fail]).tolist())
    return model.with_config(adaptation=adaptation, thresholds_set_under=adaptation.scored_under)


def compute_thresholds(adaptation: Adaptation) -> tuple[float, float]:
    """Return the logits of the review and fail thresholds."""
    rate = adaptation.false_reject
    review, high = (_compute_normal_bound(adaptation, fraction * rate) for fraction in (1, _FAIL_RATE_FRACTION))
    margin = _compute_margin(len(adaptation.normal_scores))
    review, high = review - margin, high + margin
    if adaptation.anomalous_scores:
        gap = max(_predict_low_logit(adaptation.anomalous_scores, adaptation.missed) - review, 0)
        review = min(
            review + _GAP_FRACTION * gap,
            high - margin + _FAIL_MARGIN,
            _compute_quantile(adaptation.anomalous_scores, adaptation.missed)
            - _compute_margin(len(adaptation.anomalous_scores)),
        )
    return review, max(review, high) + _FAIL_MARGIN


def find_outliers(scores: Sequence[float]) -> list[int]:
    """Return the indices of scores so far above the others that their images are more likely misfiled than normal."""
    if len(scores) < _MIN_OUTLIER_SAMPLES:
        return []
    logits = compute_logits(scores)
    margin = max(_OUTLIER_MARGIN, _OUTLIER_STD_COUNT * estimate_robust_std(logits))
    return np.flatnonzero(logits - np.median(logits) > margin).tolist()


def describe_support(model: Model) -> str:
    """Return sentences on which of the two rates the samples can support."""
    if (adaptation := model.config.adaptation) is None:
        return ""
    count, rate = len(adaptation.normal_scores), adaptation.false_reject
    if adaptation.is_unlabeled:
        return (
            f"Unlabelled images can't support any false-reject rate. The threshold for {rate:.1%} is an estimate "
            "from their commonest scores: check it on known parts."
        )
    text = _describe_rate(count, "distinct good image", "a false-reject rate", rate)
    if not adaptation.anomalous_scores:
        return text
    text += " " + _describe_rate(
        len(adaptation.anomalous_scores), "defective example", "a miss rate", adaptation.missed
    )
    review, _ = compute_thresholds(adaptation)
    if review < compute_thresholds(adaptation.replace_fields(anomalous_scores=[]))[0]:
        stopped_count = (compute_logits(adaptation.normal_scores) >= review).sum()
        text += f" To catch them, the threshold stops {stopped_count} of the {count} good images."
    return text


def validate_rates(false_reject: float | None, missed: float | None) -> None:
    for name, rate in (("the false-reject rate", false_reject), ("the share of missed defects", missed)):
        if rate is not None and not 0 < rate < 1:
            raise CoevoadError(f"{name} must lie between 0 and 1, such as 0.05 for 5%, not {rate:g}")


def _describe_rate(count: int, sample_noun: str, rate_name: str, rate: float) -> str:
    samples, min_rate = f"{count} {sample_noun}{'' if count == 1 else 's'}", 1 / (count + 1)
    if count >= _count_required_samples(rate):
        return f"{samples} can support {rate_name} of {rate:.1%}, and one as low as {min_rate:.1%}."
    return (
        f"{samples} can't support {rate_name} of {rate:.1%}, only one of {min_rate:.1%} or more. "
        f"It needs {_count_required_samples(rate)}."
    )


def _count_required_samples(rate: float) -> int:
    return math.ceil(1 / rate - 1e-9) - 1


def _compute_normal_bound(adaptation: Adaptation, rate: float) -> float:
    """Return the logit that the fraction `rate` of normal parts exceeds."""
    if adaptation.is_unlabeled:
        return _compute_unlabeled_threshold(np.sort(compute_logits(adaptation.normal_scores)), rate)
    return _compute_quantile([*adaptation.normal_scores, *adaptation.perturbed_scores], 1 - rate)


def _compute_quantile(scores: Sequence[float], probability: float) -> float:
    """A new score is below the k-th lowest of n with probability k / (n + 1). Return a logit within the scores'."""
    return float(np.quantile(compute_logits(scores), probability, method="weibull"))


def _predict_low_logit(scores: Sequence[float], rate: float) -> float:
    """Return Student's prediction bound, which the fraction `rate` of new logits stays below.

    A score of 1 is a wrong color's, and says nothing of the others. A single score doesn't show how much they vary.
    """
    if (count := len(logits := compute_logits([score for score in scores if score < 1]))) < 2:
        return -math.inf
    bound = logits.mean() + special.stdtrit(count - 1, rate) * logits.std(ddof=1) * math.sqrt(1 + 1 / count)
    return min(float(bound), _compute_quantile(scores, rate))


def _compute_margin(sample_count: int) -> float:
    return _SMALL_SAMPLE_MARGIN / max(sample_count, 2) ** 2


def _compute_unlabeled_threshold(logits: np.ndarray, rate: float) -> float:
    """Fit a normal distribution to the mode and the logits below it, which anomalous images don't affect."""
    mode = min(_estimate_mode(logits), float(np.quantile(logits, _LOW_QUANTILE)) + _MAX_MODE_OFFSET)
    std = max(math.sqrt(np.mean((logits[logits <= mode] - mode) ** 2)), _MIN_UNLABELED_STD)
    return float(mode + std * special.ndtri(1 - rate))


def _estimate_mode(sorted_logits: np.ndarray) -> float:
    """Return the median of the densest third of the logits, among those thirds that are centered in the lower half."""
    count = max(round(len(sorted_logits) / 3), 2)
    widths = sorted_logits[count - 1 :] - sorted_logits[: len(sorted_logits) - count + 1]
    start = widths[: max(len(sorted_logits) // 2 - count // 2, 1)].argmin()
    return float(np.median(sorted_logits[start : start + count]))
