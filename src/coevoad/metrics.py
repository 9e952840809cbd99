"""Exact image and pixel metrics. A metric that is undefined is None.

The ROC, precision-recall and PRO curves change height only at the score of an anomalous (positive) sample. It is
therefore enough to count, for each distinct positive score, the normal (negative) scores at and above it. That needs
only sorting, and the maps are read one at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

Maps = Sequence[np.ndarray] | np.ndarray
PRO_FALSE_POSITIVE_LIMIT = 0.3
_SAMPLED_PRO_THRESHOLD_COUNT = 200
# Distinct positive scores in memory at once. Each further batch of them takes two more passes over the maps.
_POSITIVE_BATCH_SIZE = 6_000_000
_NEGATIVE_BATCH_SIZE = 16_000_000  # Negative scores that are sorted at once.
_EIGHT_CONNECTED = np.ones((3, 3), bool)


@dataclass(frozen=True)
class ImageMetrics:
    auroc: float | None = None
    ap: float | None = None
    f1: float | None = None


@dataclass(frozen=True)
class PixelMetrics(ImageMetrics):
    pro: float | None = None


class _ScoreHistogram(NamedTuple):
    """Positive scores, with the pixel count and the sum of `_compute_region_weights` at each. All are (N,)."""

    scores: np.ndarray
    counts: np.ndarray
    region_weights: np.ndarray


@dataclass
class _Totals:
    positive_count: int = 0
    negative_count: int = 0
    region_count: int = 0


def compute_image_metrics(scores: ArrayLike, labels: ArrayLike) -> ImageMetrics:
    """`labels` is true for anomalous images. F1 is the maximum over all thresholds."""
    metrics = pixel_metrics(np.reshape(scores, (1, 1, -1)), np.reshape(labels, (1, 1, -1)), pro=False)
    return ImageMetrics(metrics.auroc, metrics.ap, metrics.f1)


def compute_auroc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """Return `compute_image_metrics(scores, labels).auroc` with less overhead, for the rule search's inner loop."""
    negatives, positives = np.sort(scores[~labels]), scores[labels]
    if not len(negatives) or not len(positives):
        return None
    rank_sum = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(rank_sum / (2 * len(negatives) * len(positives)))


def compute_defined_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    defined_values = [value for value in values if value is not None]
    return float(np.mean(defined_values)) if defined_values else None


def compute_false_negative_rate(scores: np.ndarray, labels: np.ndarray, false_positive_rate: float) -> float | None:
    """Return the false-negative rate at the lowest threshold that does not exceed `false_positive_rate`."""
    if labels.all() or not labels.any():
        return None
    negatives = np.sort(scores[~labels])[::-1]
    return float(np.mean(scores[labels] <= negatives[int(false_positive_rate * len(negatives) + 1e-9)]))


def pixel_metrics(maps: Maps, masks: Maps, *, pro: bool = True) -> PixelMetrics:
    """Compute metrics over all pixels of (N, H, W) arrays, or of sequences of 2-D arrays of any sizes.

    The sequences are read item by item, so they can be memory maps or load on access. PRO is the mean overlap with
    8-connected regions, integrated exactly up to a false-positive rate of 0.3.

    Args:
        maps: Anomaly maps, higher where a defect is more likely, on any scale.
        masks: Ground-truth masks, true or positive on defects.
        pro: Whether to compute PRO as well.

    Example:
        >>> coevoad.metrics.pixel_metrics(maps, masks).ap
    """
    auroc_sum = precision_sum = max_f1 = overlap_sum = 0.0
    processed_count, upper_bound = 0, None
    while True:
        (scores, counts, region_weights), totals = _collect_top_positives(maps, masks, upper_bound, pro)
        positive_count, negative_count = totals.positive_count, totals.negative_count
        if not positive_count or not negative_count:
            return PixelMetrics()
        false_positives, negatives_above = _count_negatives(maps, masks, scores)
        true_positives = processed_count + np.cumsum(counts[::-1])[::-1]
        auroc_sum += float(np.sum(counts * (1 - (false_positives + negatives_above) / (2 * negative_count))))
        precision_sum += float(np.sum(counts * (true_positives / (true_positives + false_positives))))
        max_f1 = max(max_f1, float(np.max(2 * true_positives / (true_positives + false_positives + positive_count))))
        if pro:
            areas = _compute_pro_areas(negatives_above / negative_count, false_positives / negative_count)
            overlap_sum += float(np.sum(region_weights * areas))
        processed_count, upper_bound = int(true_positives[0]), scores[0]
        if processed_count == positive_count:
            mean_overlap = min(overlap_sum / totals.region_count, 1) if pro else None
            return PixelMetrics(auroc_sum / positive_count, precision_sum / positive_count, max_f1, mean_overlap)


def compute_sampled_pro(maps: Maps, masks: Maps) -> float | None:
    """Return the paper's PRO: 200 evenly spaced thresholds, with the false-positive rates below 0.3 scaled to 0-1."""
    extremes = [(scores.min(), scores.max()) for scores, _ in _iterate_pairs(maps, masks)]
    thresholds = np.linspace(np.min(extremes), np.max(extremes), _SAMPLED_PRO_THRESHOLD_COUNT, endpoint=False)
    bin_count = len(thresholds) + 1
    overlap_histogram, negative_histogram = np.zeros(bin_count), np.zeros(bin_count)
    region_count = negative_count = 0
    for scores, mask in _iterate_pairs(maps, masks):
        bin_indices = np.searchsorted(thresholds, scores, "left")
        region_weights, mask_region_count = _compute_region_weights(mask)
        overlap_histogram += np.bincount(bin_indices[mask], region_weights, bin_count)
        negative_histogram += np.bincount(bin_indices[~mask], minlength=bin_count)
        region_count += mask_region_count
        negative_count += int((~mask).sum())
    if not region_count or not negative_count:
        return None
    rates = np.cumsum(negative_histogram[:0:-1]) / negative_count
    overlaps = np.cumsum(overlap_histogram[:0:-1]) / region_count
    rates, overlaps = rates[rates < PRO_FALSE_POSITIVE_LIMIT], overlaps[rates < PRO_FALSE_POSITIVE_LIMIT]
    if not len(rates) or rates[0] == rates[-1]:
        return None
    return float(np.trapezoid(overlaps, rates) / (rates[-1] - rates[0]))


def _iterate_pairs(maps: Maps, masks: Maps) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each (H, W) map with its boolean mask."""
    if len(maps) != len(masks):
        raise ValueError(f"`maps` has {len(maps)} items but `masks` has {len(masks)}")
    for index in range(len(maps)):
        scores, mask = np.asarray(maps[index]), np.asarray(masks[index])
        if scores.ndim != 2 or scores.shape != mask.shape:
            raise ValueError(f"map {index} is {scores.shape} and its mask {mask.shape}: both must be the same H x W")
        yield scores, mask if mask.dtype == bool else mask > 0


def _compute_region_weights(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return 1 / (the area of its region) for each true pixel of `mask`, and the number of regions."""
    rows = np.flatnonzero(mask.any(1))
    if not len(rows):
        return np.zeros(0), 0
    mask = mask[rows[0] : rows[-1] + 1]
    labels, region_count = ndimage.label(mask, _EIGHT_CONNECTED)
    pixel_labels = labels[mask]
    return 1 / np.bincount(pixel_labels)[pixel_labels], region_count


def _collect_top_positives(
    maps: Maps, masks: Maps, upper_bound: float | None, pro: bool
) -> tuple[_ScoreHistogram, _Totals]:
    """Return the highest distinct positive scores below `upper_bound`, ascending, and the totals over all pixels."""
    histograms: list[_ScoreHistogram] = []
    totals, unmerged_count, lower_bound = _Totals(), 0, -np.inf
    for scores, mask in _iterate_pairs(maps, masks):
        if scores.size and np.isnan(scores.max()):
            raise ValueError("scores and maps must not contain NaN")
        positives = scores[mask]
        region_weights, region_count = _compute_region_weights(mask) if pro else (np.zeros(len(positives)), 0)
        totals.positive_count += len(positives)
        totals.negative_count += mask.size - len(positives)
        totals.region_count += region_count
        is_selected = positives >= lower_bound
        if upper_bound is not None:
            is_selected &= positives < upper_bound
        histograms.append(
            _ScoreHistogram(positives[is_selected], np.ones(is_selected.sum()), region_weights[is_selected])
        )
        unmerged_count += len(histograms[-1].scores)
        if unmerged_count > _POSITIVE_BATCH_SIZE:
            merged = _merge_histograms(histograms)
            histograms, unmerged_count = [merged], 0
            if len(merged.scores) == _POSITIVE_BATCH_SIZE:
                lower_bound = merged.scores[0]
    if not totals.positive_count:
        return _ScoreHistogram(np.zeros(0), np.zeros(0), np.zeros(0)), totals
    return _merge_histograms(histograms), totals


def _merge_histograms(histograms: list[_ScoreHistogram]) -> _ScoreHistogram:
    """Sum the entries of equal scores, and return the highest `_POSITIVE_BATCH_SIZE` of them in ascending order."""
    scores = np.concatenate([histogram.scores for histogram in histograms])
    order = np.argsort(scores)
    scores = scores[order]
    starts = np.flatnonzero(np.concatenate([[True], scores[1:] != scores[:-1]]))[-_POSITIVE_BATCH_SIZE:]
    return _ScoreHistogram(
        scores[starts],
        np.add.reduceat(np.concatenate([histogram.counts for histogram in histograms])[order], starts),
        np.add.reduceat(np.concatenate([histogram.region_weights for histogram in histograms])[order], starts),
    )


def _count_negatives(maps: Maps, masks: Maps, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of the ascending `thresholds`, the number of negative scores >= it and the number > it."""
    counts_at_or_above, counts_above = np.zeros(len(thresholds), np.int64), np.zeros(len(thresholds), np.int64)
    batch: list[np.ndarray] = []
    batch_size = 0
    for index, (scores, mask) in enumerate(_iterate_pairs(maps, masks)):
        batch.append(scores[~mask & (scores >= thresholds[0])])
        batch_size += len(batch[-1])
        if batch_size > _NEGATIVE_BATCH_SIZE or index == len(maps) - 1:
            negatives = np.concatenate(batch)
            negatives.sort()
            counts_at_or_above += batch_size - np.searchsorted(negatives, thresholds, "left")
            counts_above += batch_size - np.searchsorted(negatives, thresholds, "right")
            batch, batch_size = [], 0
    return counts_at_or_above, counts_above


def _compute_pro_areas(start_rates: np.ndarray, end_rates: np.ndarray) -> np.ndarray:
    """Return the fraction of the PRO axis over which a positive pixel counts as detected.

    Its detection rises linearly from 0 to 1 between the false-positive rates `start_rates` and `end_rates`, which
    differ if negative pixels have the same score.
    """
    limit = PRO_FALSE_POSITIVE_LIMIT
    ramp_widths = np.clip(np.minimum(end_rates, limit) - start_rates, 0, None)
    ramp_areas = ramp_widths**2 / (2 * np.maximum(end_rates - start_rates, 1e-300))
    return (ramp_areas + np.clip(limit - end_rates, 0, None)) / limit
