"""Plots for reports. Each public function returns a PNG data URL."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from coevoad.model.config import Thresholds
from coevoad.reports.acceptance import LabeledPrediction, TradeOffCurve
from coevoad.reports.overlay import to_data_url

_NORMAL_COLOR, _ANOMALOUS_COLOR = "#17794a", "#c42b2b"


def plot_lines(series: Mapping[str, Sequence[tuple[float, float]]], x_label: str, y_label: str) -> str:
    """Plot one line of (x, y) points for each label in `series`."""
    figure, axes = _create_figure(3.8)
    for label, points in series.items():
        axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if len(series) > 1:
        figure.legend(loc="outside right upper", frameon=False)
    return _render_figure(figure)


def plot_intervals(intervals: Mapping[str, tuple[float | None, float | None, float | None]], x_label: str) -> str:
    """Plot one (estimate, lower limit, upper limit) for each label in `intervals`."""
    figure, axes = _create_figure(1.2 + 0.35 * len(intervals))
    estimates, lower_limits, upper_limits = np.array(list(intervals.values()), float).T
    positions = np.arange(len(intervals))
    axes.axvline(0, color="gray", linewidth=1)
    axes.hlines(positions, lower_limits, upper_limits)
    axes.plot(estimates, positions, "o")
    axes.set_yticks(positions, [label.replace("$", r"\$") for label in intervals])
    axes.set(xlabel=x_label, ylim=(len(intervals) - 0.5, -0.5))
    return _render_figure(figure)


def plot_scores_and_trade_off(predictions: Sequence[LabeledPrediction], thresholds: Thresholds) -> str:
    """Plot the score histogram of each label on the left, and the `TradeOffCurve` on the right."""
    figure = Figure((11, 3.2), dpi=110, layout="constrained")
    histogram_axes, curve_axes = figure.subplots(1, 2, sharex=True)
    scores = [prediction.score for prediction in predictions if prediction.score is not None]
    bins = np.histogram_bin_edges([*scores, thresholds.review, thresholds.fail], 40).tolist()
    for label, is_anomalous, color in (("good", False, _NORMAL_COLOR), ("defective", True, _ANOMALOUS_COLOR)):
        label_scores = [
            prediction.score
            for prediction in predictions
            if prediction.score is not None and prediction.is_anomalous == is_anomalous
        ]
        histogram_axes.hist(label_scores, bins, color=color, alpha=0.6, label=label)
    histogram_axes.set(xlabel="score", ylabel="images")
    histogram_axes.axvline(thresholds.review, color="black", linestyle="--", label="review")
    histogram_axes.axvline(thresholds.fail, color="black", label="fail")
    curve_axes.set(xlabel="review threshold", ylabel="%", xlim=(bins[0] - 0.02, bins[-1] + 0.02))
    curve_axes.axvline(thresholds.review, color="black", linestyle="--", label="current")
    if curve := TradeOffCurve.from_predictions(predictions):
        curve_axes.plot(curve.thresholds, 100 * curve.escape_rates, color=_ANOMALOUS_COLOR, label="escapes")
        curve_axes.plot(curve.thresholds, 100 * curve.stopped_rates, color=_NORMAL_COLOR, label="good not passed")
        if curve.has_usable_threshold:
            curve_axes.axvline(curve.best_threshold, color="tab:blue", linestyle=":", label="suggested")
    for axes in (histogram_axes, curve_axes):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize="small")
    return _render_figure(figure)


def _create_figure(height_inches: float) -> tuple[Figure, Axes]:
    figure = Figure((8.5, height_inches), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _render_figure(figure: Figure) -> str:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return to_data_url(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), "png")
