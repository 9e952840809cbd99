"""The metrics that the rule search maximizes, and their bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from coevoad import metrics

_STD_PENALTY = 0.1


@dataclass(frozen=True)
class ScoredSamples:
    """The (N,) `scores` and (N, s, s) `anomaly_maps` of N samples, with boolean ground truth of the same shapes."""

    scores: np.ndarray
    anomaly_maps: np.ndarray
    labels: np.ndarray
    gt_masks: np.ndarray

    def select_rows(self, rows: np.ndarray) -> ScoredSamples:
        return ScoredSamples(self.scores[rows], self.anomaly_maps[rows], self.labels[rows], self.gt_masks[rows])

    def compute_objective(self) -> float | None:
        """Return 0.4 image AUROC + 0.3 pixel AP + 0.3 pixel F1, renormalized over the metrics that are defined."""
        pixel_metrics, auroc = self._compute_pixel_metrics(), metrics.compute_auroc(self.scores, self.labels)
        terms = ((0.4, auroc), (0.3, pixel_metrics.ap), (0.3, pixel_metrics.f1))
        defined_terms = [(weight, value) for weight, value in terms if value is not None]
        if not defined_terms:
            return None
        return sum(weight * value for weight, value in defined_terms) / sum(weight for weight, _ in defined_terms)

    def compute_best_iou(self) -> float | None:
        """Return the pixel IoU at the best threshold."""
        f1 = self._compute_pixel_metrics().f1
        return None if f1 is None else f1 / (2 - f1)

    def _compute_pixel_metrics(self) -> metrics.PixelMetrics:
        """All samples are passed as one image, since only PRO depends on the pixels' positions."""
        shape = (1, len(self.anomaly_maps), -1)
        return metrics.pixel_metrics(self.anomaly_maps.reshape(shape), self.gt_masks.reshape(shape), pro=False)


def sample_bootstrap_rows(rng: Generator, labels: np.ndarray, resample_count: int) -> list[np.ndarray]:
    """Return the indices of all rows, and then those of `resample_count` resamples that are stratified by `labels`."""
    strata = [rows for rows in (np.flatnonzero(labels), np.flatnonzero(~labels)) if len(rows)]
    resamples = [np.concatenate([rng.choice(rows, len(rows)) for rows in strata]) for _ in range(resample_count)]
    return [np.arange(len(labels)), *resamples]


def compute_penalized_mean(values: Sequence[float | None]) -> float | None:
    """Return the mean less `_STD_PENALTY` standard deviations, or `values[0]` if fewer than two are defined."""
    defined_values = [value for value in values if value is not None]
    if len(defined_values) < 2:
        return values[0]
    return float(np.mean(defined_values) - _STD_PENALTY * np.std(defined_values))
