"""Runs a detector on one category's test samples, and records its verdicts, metrics and warnings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from coevoad.datasets.category import Category, Sample
from coevoad.detector import Detector
from coevoad.evaluation.category_metrics import EvaluationProtocol, Metrics, evaluate_category
from coevoad.evaluation.output_files import render_sample_thumbnail, write_anomaly_map
from coevoad.inference.predictor import RawPrediction
from coevoad.io.manifest import OutputManifest
from coevoad.model.model import Model
from coevoad.reports.acceptance import CategoryAcceptance, LabeledPrediction
from coevoad.reports.accepted_regions import ACCEPTED_ONLY_NOTE

_MAX_THUMBNAILS_PER_CATEGORY = 200


@dataclass(frozen=True)
class AcceptanceTestResult:
    metrics: Metrics
    acceptance: CategoryAcceptance
    warnings: list[str]


def run_acceptance_test(
    detector: Detector,
    category: Category,
    protocol: EvaluationProtocol,
    manifest: OutputManifest | None,
    write_maps: bool,
) -> AcceptanceTestResult:
    """Thumbnails are rendered only with a `manifest`. With `write_maps`, each anomaly map is written through it."""
    model, predictor, class_name = detector.model, detector.predictor, category.class_name
    thresholds, route = model.config.thresholds, predictor.route_rules(class_name)
    predictions: dict[Sample, LabeledPrediction] = {}
    misclassified_maps: dict[Sample, np.ndarray] = {}
    accepted_only_samples: list[Sample] = []

    def record_prediction(sample: Sample, image_size: tuple[int, int], raw: RawPrediction) -> None:
        verdict = thresholds.classify_score(raw.score)
        prediction = LabeledPrediction(str(sample.path), sample.is_anomalous, verdict, raw.score)
        if raw.discounted_score < raw.raw_score:
            prediction = replace(prediction, raw_score=raw.raw_score, discounted_score=raw.discounted_score)
        predictions[sample] = prediction
        has_accepted_regions = any(classification.is_accepted for classification in raw.classifications)
        if has_accepted_regions and raw.discounted_score < thresholds.review <= raw.score:
            accepted_only_samples.append(sample)
        if prediction.misclassification:
            misclassified_maps[sample] = raw.anomaly_map
        if manifest and write_maps:
            write_anomaly_map(manifest, sample, raw.anomaly_map, image_size)

    result = evaluate_category(predictor, category, [route.pair], protocol, record_prediction)
    for sample in result.support_samples:
        predictions[sample] = replace(predictions[sample], is_support_sample=True)
    for sample, error in result.errors.items():
        predictions[sample] = LabeledPrediction(str(sample.path), sample.is_anomalous, "error", error=error)
    acceptance = CategoryAcceptance(
        [predictions[sample] for sample in category.test_samples],
        model.model_hash,
        model.config.setting,
        thresholds,
        predictor.describe_rules(route, class_name),
        model.rules.get_defect_classes(model.resolve_part_name(class_name)),
    )
    if manifest:
        samples_by_path = {str(sample.path): sample for sample in category.test_samples}
        misclassified = acceptance.misclassified[:_MAX_THUMBNAILS_PER_CATEGORY]
        thumbnails = {
            str(sample.path): render_sample_thumbnail(sample, misclassified_maps.get(sample), model)
            for sample in (samples_by_path[prediction.path] for prediction in misclassified)
        }
        acceptance = replace(acceptance, thumbnails=thumbnails)
    warnings = _list_warnings(model, category, acceptance.predictions, accepted_only_samples)
    return AcceptanceTestResult(result.metrics[0], acceptance, warnings)


def _list_warnings(
    model: Model, category: Category, predictions: Sequence[LabeledPrediction], accepted_only_samples: Sequence[Sample]
) -> list[str]:
    """`accepted_only_samples` would pass if their accepted regions were removed from the score."""
    warnings = [warning] if (warning := model.describe_stale_thresholds(category.class_name)) else []
    if support_count := sum(prediction.is_support_sample for prediction in predictions):
        warnings.append(
            f"The model was adapted to {support_count} of the {len(predictions)} test images of {category.name}, "
            "so these results are optimistic. The column was_example of scores.csv marks those images."
        )
    if accepted_only_samples:
        anomalous_count = sum(sample.is_anomalous for sample in accepted_only_samples)
        normal_count = len(accepted_only_samples) - anomalous_count
        warnings.append(
            f"{normal_count} good and {anomalous_count} defective images of {category.name} "
            f"are stopped only for an accepted region: {ACCEPTED_ONLY_NOTE}."
        )
    return warnings
