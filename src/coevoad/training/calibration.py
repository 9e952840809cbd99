"""Calibrates the mean crop embedding and the thresholds on source categories that the scorer was not trained on."""

from dataclasses import replace

import numpy as np
import torch

from coevoad.model.model import Model
from coevoad.scorers.score_stats import compute_logits
from coevoad.training.fitness import SourceFitnessEvaluator

# The fractions of normal source images that fail, and of anomalous ones that pass. A target's defects are subtler than
# the source's, many of which are synthetic, so its false negative rate is several times as high.
FALSE_POSITIVE_RATE, FALSE_NEGATIVE_RATE = 0.04, 0.025
_MIN_REGION_THRESHOLD = 1e-3


def calibrate_model(model: Model, evaluator: SourceFitnessEvaluator) -> Model:
    """Each category has the same weight, and is scored with the rules that it would get if it were held out."""
    held_out_categories = [name for name in model.config.provenance.held_out_categories if evaluator.samples.get(name)]
    pairs = {}
    for category in held_out_categories or [name for name in evaluator.categories if evaluator.samples[name]]:
        class_name = evaluator.source.class_names[category]
        registry = model.rules.exclude_class_name(class_name)
        pairs[category] = registry.select_route(class_name, evaluator.text_encoder.embed_normalized).pair
    if model.config.scorer.crops and pairs:
        model = _with_mean_crop_embedding(model, evaluator, list(pairs))
        evaluator.update_mean_weights(model)
    normal_scores, anomalous_scores, anomaly_maps, gt_masks = [], [], [], []
    for category, pair in pairs.items():
        scored = evaluator.score_category(pair, category)
        anomalous = scored.select_rows(scored.labels)
        normal_scores += [] if scored.labels.all() else [scored.scores[~scored.labels]]
        anomalous_scores += [anomalous.scores] if scored.labels.any() else []
        anomaly_maps.append(anomalous.anomaly_maps.ravel())
        gt_masks.append(anomalous.gt_masks.ravel())
    if not normal_scores or not anomalous_scores:
        return model
    # The mean of per-category quantiles, because a pooled quantile would be that of the one or two hardest categories.
    normal_quantile = float(np.mean([np.quantile(scores, 1 - FALSE_POSITIVE_RATE) for scores in normal_scores]))
    # If the labels are well separated, the two quantiles swap, and the scores between them get the verdict "review".
    review, fail = sorted([_compute_balanced_quantile(anomalous_scores, FALSE_NEGATIVE_RATE), normal_quantile])
    normal_logit_std = float(np.median([compute_logits(scores).std() for scores in normal_scores]))
    region = _compute_region_threshold(np.concatenate(anomaly_maps), np.concatenate(gt_masks))
    return model.with_thresholds(review=review, fail=fail, region=region).with_config(normal_logit_std=normal_logit_std)


def _with_mean_crop_embedding(model: Model, evaluator: SourceFitnessEvaluator, categories: list[str]) -> Model:
    """Store the mean embedding of the most anomalous regions of the normal images in `categories`."""
    category_means = [evaluator.get_normal_outputs(category).crop_embedding.mean(0) for category in categories]
    mean_embedding = torch.stack(category_means).mean(0).cpu()
    return replace(model, scorer_weights=model.scorer_weights | {"mean_crop_embedding": mean_embedding})


def _compute_balanced_quantile(groups: list[np.ndarray], fraction: float) -> float:
    """Return a quantile of the pooled `groups`, in which each group has the same total weight."""
    weights = np.concatenate([np.full(len(group), 1 / len(group)) for group in groups])
    return float(np.quantile(np.concatenate(groups), fraction, weights=weights, method="inverted_cdf"))


def _compute_region_threshold(map_values: np.ndarray, gt_mask: np.ndarray) -> float | None:
    """Return the value that as many `map_values` exceed as `gt_mask` has anomalous pixels, or None if it has none."""
    return max(float(np.quantile(map_values, 1 - gt_mask.mean())), _MIN_REGION_THRESHOLD) if gt_mask.any() else None
