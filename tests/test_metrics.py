import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from coevoad import metrics


def create_maps_and_masks(seed, quantization_steps=None):
    """With `quantization_steps`, the scores are rounded so that they have ties."""
    rng = np.random.default_rng(seed)
    masks = [ndimage.uniform_filter(rng.random(rng.integers(8, 20, 2)), 3) > 0.58 for _ in range(4)]
    maps = [rng.random(mask.shape) + 0.4 * mask for mask in masks]
    return [np.round(scores * quantization_steps) if quantization_steps else scores for scores in maps], masks


def compute_reference_pro_curve(maps, masks, thresholds):
    """Return the false-positive rate and the mean region overlap at each threshold, by brute force."""
    regions = []
    for scores, mask in zip(maps, masks, strict=True):
        labels, region_count = ndimage.label(mask, np.ones((3, 3)))
        regions += [scores[labels == label] for label in range(1, region_count + 1)]
    negatives = np.concatenate([scores[~mask] for scores, mask in zip(maps, masks, strict=True)])
    thresholds = np.asarray(thresholds)[:, None]
    return (negatives > thresholds).mean(1), np.mean([(region > thresholds).mean(1) for region in regions], 0)


@pytest.mark.parametrize("quantization_steps", [None, 3, 20])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("use_small_batches", [False, True])
def test_pixel_metrics_match_reference_implementations(seed, quantization_steps, use_small_batches, monkeypatch):
    if use_small_batches:
        monkeypatch.setattr(metrics, "_POSITIVE_BATCH_SIZE", 7)
        monkeypatch.setattr(metrics, "_NEGATIVE_BATCH_SIZE", 50)
    maps, masks = create_maps_and_masks(seed, quantization_steps)
    scores, labels = (np.concatenate([array.ravel() for array in arrays]) for arrays in (maps, masks))
    precision, recall, _ = precision_recall_curve(labels, scores)
    rates, overlaps = compute_reference_pro_curve(maps, masks, [*np.unique(scores)[::-1], -np.inf])
    end = int((rates < 0.3).sum())
    overlap_at_limit = np.interp(0.3, rates[end - 1 : end + 1], overlaps[end - 1 : end + 1])
    actual = metrics.pixel_metrics(maps, masks)
    assert actual.auroc == pytest.approx(roc_auc_score(labels, scores))
    assert actual.auroc == pytest.approx(metrics.compute_auroc(scores, labels))
    assert actual.ap == pytest.approx(average_precision_score(labels, scores))
    assert actual.f1 == pytest.approx(np.max(2 * precision * recall / (precision + recall + 1e-15)))
    assert actual.pro == pytest.approx(np.trapezoid([*overlaps[:end], overlap_at_limit], [*rates[:end], 0.3]) / 0.3)


def test_sampled_pro_matches_reference_implementation():
    maps, masks = create_maps_and_masks(0)
    thresholds = np.linspace(min(map(np.min, maps)), max(map(np.max, maps)), 200, endpoint=False)[::-1]
    rates, overlaps = compute_reference_pro_curve(maps, masks, thresholds)
    rates, overlaps = rates[rates < 0.3], overlaps[rates < 0.3]
    assert metrics.compute_sampled_pro(maps, masks) == pytest.approx(np.trapezoid(overlaps, rates / np.ptp(rates)))


def test_pixel_metrics_are_invariant_to_affine_scaling():
    maps, masks = create_maps_and_masks(1, 10)
    assert metrics.pixel_metrics([100 * scores + 7 for scores in maps], masks) == metrics.pixel_metrics(maps, masks)


def test_perfect_maps_score_one_and_constant_maps_score_chance():
    masks = np.zeros((2, 10, 10), np.uint8)
    masks[0, :2] = 255
    assert vars(metrics.pixel_metrics(masks / 255, masks)) == pytest.approx({"auroc": 1, "ap": 1, "f1": 1, "pro": 1})
    constant = metrics.pixel_metrics(np.ones(masks.shape), masks)
    assert (constant.auroc, constant.ap, constant.pro) == pytest.approx((0.5, 0.1, 0.15))


@pytest.mark.parametrize("labels", [[True, True], [False, False]])
def test_metrics_are_undefined_for_single_class(labels):
    assert metrics.compute_image_metrics([0.1, 0.9], labels) == metrics.ImageMetrics(None, None, None)
    assert metrics.compute_false_negative_rate(np.array([0.1, 0.9]), np.array(labels), 0.05) is None


def test_false_negative_rate_allows_exactly_the_requested_false_positive_rate():
    scores, labels = np.array([*range(20), 17.5, 18.5, 25, 30]), np.arange(24) >= 20
    assert [metrics.compute_false_negative_rate(scores, labels, rate) for rate in (0.01, 0.05, 0.1)] == [0.5, 0.25, 0]


@pytest.mark.parametrize(
    ("maps", "masks"), [([np.full((2, 2), np.nan)], [np.eye(2)]), ([np.eye(2)], [np.eye(3)]), ([np.eye(2)], [])]
)
def test_nan_or_mismatched_input_is_rejected(maps, masks):
    with pytest.raises(ValueError, match="map"):
        metrics.pixel_metrics(maps, masks)
