"""Bootstrap intervals, paired comparisons and rank correlation. A value of None is an undefined metric."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from coevoad.seeding import create_rng

_RESAMPLE_COUNT = 10_000


def compute_bootstrap_interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the 95% percentile bootstrap interval of the mean, or (None, None) for fewer than two `values`."""
    if len(values) < 2:
        return None, None
    means = create_rng("interval").choice(values, (_RESAMPLE_COUNT, len(values))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def compute_paired_change(
    baseline: Sequence[float | None], candidate: Sequence[float | None], hardest_count: int = 3
) -> dict[str, object]:
    """Summarize `candidate - baseline`. Both have one value for each category.

    The hardest categories are the `hardest_count` with the lowest `baseline`.
    """
    changes = [new - old for old, new in sorted(_zip_defined_values(baseline, candidate))]
    low, high = compute_bootstrap_interval(changes)
    return {
        "change": float(np.mean(changes)) if changes else None,
        "low": low,
        "high": high,
        "rise": sum(change > 0 for change in changes),
        "fall": sum(change < 0 for change in changes),
        f"change_on_{hardest_count}_hardest": float(np.mean(changes[:hardest_count])) if changes else None,
    }


def compute_rank_correlation(first: Sequence[float | None], second: Sequence[float | None]) -> float | None:
    """Return Spearman's correlation, or None if fewer than three pairs are defined or either sequence is constant."""
    pairs = _zip_defined_values(first, second)
    if len(pairs) < 3 or any(len(set(values)) == 1 for values in zip(*pairs, strict=True)):
        return None
    return float(stats.spearmanr(*zip(*pairs, strict=True)).statistic)


def _zip_defined_values(first: Sequence[float | None], second: Sequence[float | None]) -> list[tuple[float, float]]:
    return [(x, y) for x, y in zip(first, second, strict=True) if x is not None and y is not None]
