"""Evaluates a model on a labeled target data set, optionally after adapting it to each category."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from coevoad.adaptation.samples import Defect
from coevoad.adaptation.support_set import MAX_IMAGE_COUNT
from coevoad.datasets.category import Category, Sample
from coevoad.detector import Detector, load
from coevoad.encoders.hardware import Precision
from coevoad.errors import CoevoadError
from coevoad.evaluation.acceptance_run import run_acceptance_test
from coevoad.evaluation.category_metrics import Metrics, average_metrics, get_protocol
from coevoad.evaluation.output_files import REPORT_FILE_NAMES, get_map_name, write_acceptance_report
from coevoad.evaluation.target import list_ignore_mask_warnings, list_overlap_warnings, read_target_categories
from coevoad.io.manifest import OutputManifest
from coevoad.model.config import describe_sample_counts
from coevoad.model.serialization import ModelSource
from coevoad.reports.acceptance import Rate, compute_rates
from coevoad.reports.report import Report
from coevoad.rules.rule import CONTROL_PAIR, FIXED_PAIR, NO_RULES
from coevoad.seeding import create_rng

# The pair that replaces the model's rules, by the value of `rules`.
_RULE_OVERRIDES = {"model": None, "control": CONTROL_PAIR, "fixed": FIXED_PAIR, "none": NO_RULES}


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. The field names are the keys of evaluation.json.

    Attributes:
        overall: The error and review rates over all categories, at the model's thresholds.
        acceptance: Each category's rates, model hash, thresholds, suggested thresholds, rules and misclassified images.
        categories: Each category's metrics. A metric is None where it is undefined.
        mean: The unweighted mean of each metric, over the categories in which it is defined.
        verdicts: The number of images by category, label and verdict.
        errors: The `path` and `error` of each image that could not be inspected.
    """

    date: str = field(compare=False)
    overall: dict[str, Rate]
    acceptance: dict[str, dict[str, Any]]
    categories: dict[str, Metrics]
    mean: Metrics
    setting: str
    rules: str
    protocol: str
    runtime: str
    verdicts: dict[str, dict[str, dict[str, int]]]
    warnings: list[str]
    errors: list[dict[str, str]]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_report(self) -> Report:
        """Return the tables that the `evaluate` command prints."""
        notes = [f"Setting: {self.setting}. Rules: {self.rules}. Protocol: {self.protocol}. Runtime: {self.runtime}."]
        category_rates = [
            {"part": name} | {rate_name: str(Rate(**acceptance[rate_name])) for rate_name in self.overall}
            for name, acceptance in self.acceptance.items()
        ]
        overall_rates = [{"part": "all"} | self.overall] if len(category_rates) > 1 else []
        metric_rows = [{"part": name} | metrics for name, metrics in (*self.categories.items(), ("mean", self.mean))]
        tables: dict[str, Any] = {
            "Rates at the model's thresholds, with 95% confidence limits": category_rates + overall_rates,
            "Threshold-independent metrics": metric_rows,
            "Not inspected, and excluded from the metrics": self.errors,
        }
        return Report("Evaluation", notes + self.warnings, tables)


def evaluate(
    target: str | os.PathLike[str],
    model: ModelSource | Detector = "default",
    *,
    rules: str = "model",
    shots: int | None = None,
    defects: int | None = None,
    unlabelled: bool = False,
    false_reject: float | None = None,
    missed: float | None = None,
    protocol: str = "standard",
    precision: Precision = "auto",
    bits: int | None = None,
    value_range: tuple[float, float] | None = None,
    out: str | os.PathLike[str] | None = None,
    maps: bool = False,
) -> Evaluation:
    """Compute a model's error rates and metrics on labeled images.

    Args:
        target: A labeled data set: the directory of one category, or a directory of categories.
        model: As for `load`, like `precision`, `bits` and `value_range`; or a detector. An adapted model's prompts
            use its stored part name, as in production. Other models use the name of each category's directory.
        rules: "model" for the model's rules, or a baseline: "control", "fixed" or "none".
        shots: Discard the model's examples, and adapt it to this many of each category's first normal training images.
        defects: Also adapt to this many of each category's anomalous test images. They are sampled with a fixed seed
            and excluded from the test.
        unlabelled: Discard the model's examples, and adapt it to each category's test images without their labels.
        false_reject: As for `adapt`, like `missed`.
        protocol: "standard" for masks at their original size, "paper" for 518 px and sampled PRO, "quick" for 256 px.
        out: The output directory for the acceptance report (evaluation.html), evaluation.json and scores.csv.
        maps: Also write each image's anomaly map to `out`, as a float32 TIFF file.

    Example:
        >>> coevoad.evaluate("other-parts", shots=4).mean["image_auroc"]
    """
    if rules not in _RULE_OVERRIDES:
        raise CoevoadError(f"rules must be one of {', '.join(_RULE_OVERRIDES)}, not {rules!r}")
    evaluation_protocol = get_protocol(protocol)
    if maps and out is None:
        raise CoevoadError("maps needs an output directory: add --out")
    normal_count, anomalous_count = shots or 0, defects or 0
    is_adapting = bool(shots or defects or unlabelled)
    if not is_adapting and (false_reject is not None or missed is not None):
        raise CoevoadError(
            "false_reject and missed apply only with shots, defects or unlabelled: "
            "to change a stored model's rates, run `coevoad thresholds` first"
        )
    is_modified = is_adapting or rules != "model" or bits is not None or value_range is not None
    model_source = os.fspath(model) if isinstance(model, str | os.PathLike) and not is_modified else None
    categories = read_target_categories(target)
    if isinstance(model, Detector):
        detector = model
    else:
        detector = load(model, precision=precision, bits=bits, value_range=value_range, cache=True)
    is_adapted, resets_samples = bool(detector.model.config.adaptation), bool(shots or unlabelled)
    if is_adapted and not resets_samples:
        categories = [replace(category, class_name=detector.model.resolve_part_name()) for category in categories]
    _validate_sample_counts(categories, normal_count, anomalous_count, unlabelled, is_adapted)
    if pair := _RULE_OVERRIDES[rules]:
        detector = detector.with_rules(str(pair.normal), str(pair.abnormal))
    manifest = None if out is None else _prepare_output_directory(Path(out), categories, maps)

    metrics, acceptances, warnings = {}, {}, list_overlap_warnings(detector.model, categories)
    setting = "not zero-shot" if warnings and not is_adapted else detector.model.config.setting
    for category in categories:
        category_detector, anomalous_samples = detector, _select_anomalous_samples(category, anomalous_count)
        if is_adapting:
            category_detector = detector.adapt(
                _select_unlabeled_paths(category) if unlabelled else category.reference_paths[:normal_count],
                category.class_name,
                bad=[Defect(sample.path, sample.path.parent.name, sample.mask_path) for sample in anomalous_samples],
                false_reject=false_reject,
                missed=missed,
                unlabelled=unlabelled,
                afresh=resets_samples,
            )
            setting = "unlabelled" if unlabelled else category_detector.model.config.setting
        test_samples = [sample for sample in category.test_samples if sample not in anomalous_samples]
        result = run_acceptance_test(
            category_detector, replace(category, test_samples=test_samples), evaluation_protocol, manifest, maps
        )
        metrics[category.name] = result.metrics
        acceptances[category.name] = replace(result.acceptance, model_source=model_source)
        warnings += result.warnings
    if shots:  # Report the requested counts, because adaptation may have dropped an outlier in some categories.
        setting = describe_sample_counts(normal_count, anomalous_count)

    predictions = [prediction for acceptance in acceptances.values() for prediction in acceptance.predictions]
    evaluation = Evaluation(
        date=datetime.now().astimezone().isoformat(timespec="seconds"),
        overall=compute_rates(predictions),
        acceptance={name: acceptance.to_dict() for name, acceptance in acceptances.items()},
        categories=metrics,
        mean=average_metrics(list(metrics.values())),
        setting=setting,
        rules=rules,
        protocol=str(evaluation_protocol),
        runtime=detector.predictor.encoders.runtime,
        verdicts={name: acceptance.count_verdicts() for name, acceptance in acceptances.items()},
        warnings=warnings + list_ignore_mask_warnings(detector.model),
        errors=[{"path": prediction.path, "error": prediction.error} for prediction in predictions if prediction.error],
    )
    if manifest:
        write_acceptance_report(manifest, evaluation.to_dict(), acceptances, maps)
    return evaluation


def _prepare_output_directory(directory: Path, categories: Sequence[Category], write_maps: bool) -> OutputManifest:
    """Raise if an output would replace a file that no run wrote. Otherwise delete the previous run's maps."""
    manifest = OutputManifest(directory)
    directory.mkdir(parents=True, exist_ok=True)
    samples = [sample for category in categories for sample in category.test_samples] if write_maps else []
    manifest.check_writable([*REPORT_FILE_NAMES, *(get_map_name(sample.path) for sample in samples)])
    manifest.delete_files(("maps/",))
    return manifest


def _select_unlabeled_paths(category: Category) -> list[Path]:
    """Shuffle the test images, so that neither their order nor the truncation to MAX_IMAGE_COUNT leaks labels."""
    indices = create_rng("unlabelled").permutation(len(category.test_samples))[:MAX_IMAGE_COUNT]
    return [category.test_samples[index].path for index in indices]


def _select_anomalous_samples(category: Category, sample_count: int) -> list[Sample]:
    samples = [sample for sample in category.test_samples if sample.is_anomalous]
    return [samples[index] for index in create_rng("defects").permutation(len(samples))[:sample_count]]


def _validate_sample_counts(
    categories: Sequence[Category], shots: int, defects: int, is_unlabeled: bool, is_adapted: bool
) -> None:
    if min(shots, defects) < 0:
        raise CoevoadError(f"shots and defects must not be negative, but {shots=} and {defects=}")
    if (shots or defects) and is_unlabeled:
        raise CoevoadError("choose shots and defects, or unlabelled, not both")
    if defects and not (shots or is_adapted):
        raise CoevoadError(f"{defects=} also needs good images to adapt to: add --shots, or give an adapted model")
    counts = {category.name: len(category.reference_paths) for category in categories}
    if shortages := [f"{name} has {count}" for name, count in counts.items() if count < shots]:
        raise CoevoadError(f"{shots=} needs at least {shots} images in each part's train/good: {', '.join(shortages)}")
    counts = {category.name: category.count_samples()["defective"] for category in categories}
    if shortages := [f"{name} has {count}" for name, count in counts.items() if defects and count <= defects]:
        raise CoevoadError(
            f"{defects=} needs more than {defects} defective test images in each part: {', '.join(shortages)}"
        )
