"""Computes the metrics of one or more prompt pairs on one labeled category. Each image is encoded once."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from coevoad.adaptation.duplicates import is_support_sample
from coevoad.datasets.category import Category, Sample
from coevoad.errors import CoevoadError, ImageError
from coevoad.inference.predictor import Predictor, RawPrediction
from coevoad.io.masks import read_gt_mask, resize_mask
from coevoad.metrics import (
    PixelMetrics,
    compute_defined_mean,
    compute_false_negative_rate,
    compute_image_metrics,
    compute_sampled_pro,
    pixel_metrics,
)
from coevoad.preprocessing.resize import resize_map_array
from coevoad.progress import track_progress
from coevoad.rules.rule import PromptPair

Metrics = dict[str, float | None]
PredictionCallback = Callable[[Sample, tuple[int, int], RawPrediction], None]
PRIMARY_METRICS = ("image_auroc", "pixel_auroc", "pixel_ap", "pro")


@dataclass(frozen=True)
class EvaluationProtocol:
    """Maps and masks are resized to `mask_size` x `mask_size`, or compared at the image's size if it is None."""

    mask_size: int | None = None
    use_sampled_pro: bool = False

    def __str__(self) -> str:
        size = f"at {self.mask_size} px" if self.mask_size else "at their own size"
        return f"masks {size}, {'PRO sampled as in the paper' if self.use_sampled_pro else 'exact PRO'}"


_PROTOCOLS = {
    "standard": EvaluationProtocol(),
    "paper": EvaluationProtocol(518, use_sampled_pro=True),
    "quick": EvaluationProtocol(256),
}


@dataclass
class CategoryResult:
    """The result of `evaluate_category`.

    Attributes:
        metrics: One item for each prompt pair.
        errors: The error message of each sample that could not be inspected.
        support_samples: The test samples that the model was adapted to.
    """

    metrics: list[Metrics]
    errors: dict[Sample, str]
    support_samples: set[Sample]


def get_protocol(name: str) -> EvaluationProtocol:
    if name not in _PROTOCOLS:
        raise CoevoadError(f"protocol must be one of {', '.join(_PROTOCOLS)}, not {name!r}")
    return _PROTOCOLS[name]


def evaluate_category(
    predictor: Predictor,
    category: Category,
    pairs: Sequence[PromptPair],
    protocol: EvaluationProtocol,
    on_prediction: PredictionCallback | None = None,
) -> CategoryResult:
    """`on_prediction` receives each inspected sample, its (width, height), and its prediction under `pairs[0]`."""
    errors, support_samples, samples, mask_sizes = {}, set(), [], []
    predictions_by_pair: list[list[RawPrediction]] = [[] for _ in pairs]
    test_samples = category.test_samples
    images = map(predictor.check_quality, predictor.encode_images(sample.path for sample in test_samples))
    for sample, image in zip(test_samples, track_progress(images, category.name, len(test_samples)), strict=True):
        if isinstance(image, ImageError):
            errors[sample] = str(image)
            continue
        if is_support_sample(predictor.model, image):
            support_samples.add(sample)
        mask_size = (protocol.mask_size, protocol.mask_size) if protocol.mask_size else image.grid.size
        samples.append(sample)
        mask_sizes.append(mask_size)
        for pair_index, pair in enumerate(pairs):
            prediction = predictor.predict_image(image, pair, category.class_name)
            if on_prediction and pair_index == 0:
                on_prediction(sample, image.grid.size, prediction)
            predictions_by_pair[pair_index].append(_compact_prediction(prediction, mask_size))
    metrics = compute_metrics(samples, mask_sizes, predictions_by_pair, category.has_masks, protocol)
    return CategoryResult(metrics, errors, support_samples)


def compute_metrics(
    samples: Sequence[Sample],
    mask_sizes: Sequence[tuple[int, int]],
    predictions_by_pair: Sequence[Sequence[RawPrediction]],
    has_masks: bool,
    protocol: EvaluationProtocol,
) -> list[Metrics]:
    """Return the metrics of each list in `predictions_by_pair`, which has one prediction for each of `samples`.

    Each sample's map and mask are resized to its (width, height) in `mask_sizes`.
    """
    labels = np.array([sample.is_anomalous for sample in samples], bool)
    gt_masks = _load_gt_masks(samples, mask_sizes) if has_masks else None
    metrics_by_pair = []
    for predictions in predictions_by_pair:
        scores = np.array([prediction.ranking_score for prediction in predictions])
        anomaly_maps = [prediction.anomaly_map for prediction in predictions]
        metrics = {f"image_{name}": value for name, value in asdict(compute_image_metrics(scores, labels)).items()}
        metrics |= _compute_pixel_metrics(anomaly_maps, mask_sizes, gt_masks, protocol)
        for percent in (1, 5):
            metrics[f"missed_at_{percent}pct"] = compute_false_negative_rate(scores, labels, percent / 100)
        metrics_by_pair.append(metrics)
    return metrics_by_pair


def average_metrics(rows: Sequence[Metrics]) -> Metrics:
    """Return each metric's mean over the `rows` in which it is not None."""
    return {name: compute_defined_mean(row[name] for row in rows) for name in rows[0]}


class _LazyArrays(Sequence[np.ndarray]):
    """Creates each item on access, so that only one full-size map or mask is in memory at a time."""

    def __init__(self, length: int, create_item: Callable[[int], np.ndarray]) -> None:
        self._length, self._create_item = length, create_item

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._create_item(index)


def _compact_prediction(prediction: RawPrediction, mask_size: tuple[int, int]) -> RawPrediction:
    """Save memory: drop the region classifications, and downsample a map that has more pixels than `mask_size`."""
    anomaly_map, (width, height) = prediction.anomaly_map, mask_size
    if anomaly_map.size > width * height:
        anomaly_map = resize_map_array(anomaly_map, width, height)
    return replace(prediction, anomaly_map=anomaly_map, classifications=())


def _load_gt_masks(samples: Sequence[Sample], mask_sizes: Sequence[tuple[int, int]]) -> _LazyArrays:
    """Return (H, W) bool masks, which are stored with one bit per pixel. A sample without a mask gives zeros."""

    def pack_mask(sample: Sample, size: tuple[int, int]) -> np.ndarray:
        if sample.mask_path is None:
            return np.zeros(1, np.uint8)  # np.unpackbits pads this with zeros.
        try:
            gt_mask = read_gt_mask(sample.mask_path)
        except ImageError as error:
            raise CoevoadError(f"{sample.mask_path}: {error}") from error
        return np.packbits(resize_mask(gt_mask, *size))

    packed_masks = list(map(pack_mask, samples, mask_sizes, strict=True))

    def unpack_mask(index: int) -> np.ndarray:
        width, height = mask_sizes[index]
        return np.unpackbits(packed_masks[index], count=width * height).reshape(height, width).view(bool)

    return _LazyArrays(len(packed_masks), unpack_mask)


def _compute_pixel_metrics(
    anomaly_maps: Sequence[np.ndarray],
    mask_sizes: Sequence[tuple[int, int]],
    gt_masks: _LazyArrays | None,
    protocol: EvaluationProtocol,
) -> Metrics:
    maps = _LazyArrays(len(anomaly_maps), lambda index: resize_map_array(anomaly_maps[index], *mask_sizes[index]))
    metrics = pixel_metrics(maps, gt_masks) if gt_masks else PixelMetrics()
    pro = compute_sampled_pro(maps, gt_masks) if gt_masks and protocol.use_sampled_pro else metrics.pro
    return {"pixel_auroc": metrics.auroc, "pixel_ap": metrics.ap, "pixel_f1": metrics.f1, "pro": pro}
