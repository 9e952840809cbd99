"""Runs the paper's experiments on a source and a target data set."""

import os
from collections.abc import Callable
from pathlib import Path

from coevoad.detector import load
from coevoad.errors import CoevoadError
from coevoad.evaluation.category_metrics import get_protocol
from coevoad.evaluation.studies import comparisons, diagnostics
from coevoad.evaluation.studies.context import ExperimentContext
from coevoad.evaluation.target import list_ignore_mask_warnings, list_overlap_warnings, read_target_categories
from coevoad.io.manifest import OutputManifest
from coevoad.model.serialization import ModelSource, read_model
from coevoad.reports.report import Report, get_report_file_names
from coevoad.training.config import ConfigSource, apply_overrides
from coevoad.training.fitness import SourceFitnessEvaluator
from coevoad.training.source import SourceDataset, reserve_feature_cache

STUDIES: dict[str, Callable[[ExperimentContext], Report]] = {
    "main": comparisons.evaluate_model_rules,
    "control": comparisons.compare_with_control,
    "seeds": comparisons.compare_seeds,
    "budget": comparisons.compare_strategies,
    "components": comparisons.compare_components,
    "transfer": comparisons.compare_transfer_policies,
    "routing": diagnostics.audit_routing,
    "donors": diagnostics.compare_donors,
    "selection": diagnostics.correlate_transfer_scores,
    "geometry": diagnostics.measure_embedding_geometry,
    "cost": diagnostics.measure_cost,
    "pictures": diagnostics.render_example_maps,
}


def study(
    kind: str,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    model: ModelSource = "default",
    *,
    out: str | os.PathLike[str] | None = None,
    seeds: int = 3,
    config: ConfigSource = None,
    protocol: str = "standard",
) -> dict[str, Report]:
    """Run some of the paper's experiments, and return their reports by name. Studies in one call share searches.

    Args:
        kind: A study's name, several names separated by commas, or "all".
        source: The labeled data set for the rule search.
        target: The labeled data set for evaluation.
        model: As for `load`.
        out: The output directory for KIND.json and KIND.html.
        seeds: The number of search seeds.
        config: A TOML file or a mapping that overrides the model's search settings.
        protocol: As for `evaluate`.

    Example:
        >>> coevoad.study("control", "my-parts", "other-parts")["control"].show()
    """
    study_names = list(STUDIES) if kind == "all" else [name.strip() for name in kind.split(",")]
    if unknown_names := [name for name in study_names if name not in STUDIES]:
        raise CoevoadError(f"unknown study {unknown_names[0]!r}: kind must be all, or any of {', '.join(STUDIES)}")
    if seeds < 1:
        raise CoevoadError(f"seeds must be at least 1, not {seeds}")
    evaluation_protocol = get_protocol(protocol)
    loaded_model, categories = read_model(model), read_target_categories(target)
    model_config = loaded_model.config
    settings = apply_overrides(model_config.search, config, "search")
    detector = load(loaded_model, precision=settings.precision, cache=True)
    evaluator = SourceFitnessEvaluator(loaded_model, SourceDataset(source), settings)
    search_seeds = range(model_config.provenance.seed, model_config.provenance.seed + seeds)
    context = ExperimentContext(evaluator, detector.predictor, categories, search_seeds, evaluation_protocol)
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        file_names = [file_name for name in study_names for file_name in get_report_file_names(name)]
        OutputManifest(Path(out)).check_writable(file_names)
    common_notes = [
        f"Setting: {model_config.setting}, preset {model_config.preset}. Protocol: {evaluation_protocol}. "
        f"Seeds: {list(search_seeds)}. "
        f"Search: {context.settings.population} rules per role, {context.settings.generations} generations.",
        *list_overlap_warnings(detector.model, categories),
        *list_ignore_mask_warnings(detector.model),
    ]
    reports = {}
    for name in study_names:
        with reserve_feature_cache(evaluator.extractor, evaluator.all_samples, ray=None):
            report = reports[name] = STUDIES[name](context)
        error_notes = [f"Excluded: {path}: {error}" for path, error in context.errors.items()]
        report.notes = [*common_notes, *report.notes, *error_notes]
        if out is not None:
            report.write_files(OutputManifest(Path(out)), name)
    return reports
