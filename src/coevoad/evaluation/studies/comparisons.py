"""Studies that compare methods of choosing rules by their metrics on the target."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coevoad.evaluation.category_metrics import PRIMARY_METRICS, Metrics, average_metrics
from coevoad.evaluation.statistics import compute_bootstrap_interval, compute_paired_change
from coevoad.evaluation.studies.context import Assignment, ExperimentContext, SearchRun
from coevoad.metrics import compute_defined_mean
from coevoad.reports.plots import plot_intervals, plot_lines
from coevoad.reports.report import Report
from coevoad.rules.routing import PAPER_STEPS, RoutingStep
from coevoad.rules.rule import CONTROL_PAIR, FIXED_PAIR, NO_RULES
from coevoad.rules.settings import SearchSettings
from coevoad.seeding import create_rng

_INTERVAL_NOTE = "Changes are relative to the control, with 95% intervals from a paired bootstrap over categories."


def evaluate_model_rules(context: ExperimentContext) -> Report:
    (results,) = context.evaluate_assignments([context.assign_routed_pairs(context.predictor.model.rules)])
    mean_metrics = average_metrics(list(results.values()))
    rows = [{"part": name} | metrics for name, metrics in (*results.items(), ("mean", mean_metrics))]
    return Report("Main table", ["The rules are those stored in the model."], {"Metrics": rows})


def compare_with_control(context: ExperimentContext) -> Report:
    evolved = [context.assign_routed_pairs(context.run_search(seed).registry) for seed in context.seeds]
    variants = {
        "no rules": [context.assign_same_pair(NO_RULES)],
        "fixed pair": [context.assign_same_pair(FIXED_PAIR)],
        "evolved": evolved,
    }
    report = _compare_assignments(context, "Matched control", variants)
    control, *seed_results = context.evaluate_assignments([context.assign_same_pair(CONTROL_PAIR), *evolved])
    report.tables["Evolved rules against the control"] = [
        {"metric": metric}
        | compute_paired_change(_average_over_seeds([control], metric), _average_over_seeds(seed_results, metric))
        for metric in PRIMARY_METRICS
    ]
    rows: list[dict[str, Any]] = []
    for name in control:
        for metric in PRIMARY_METRICS:
            if (baseline := control[name][metric]) is not None:
                changes = [(results[name][metric] or 0) - baseline for results in seed_results]
                change, (low, high) = compute_defined_mean(changes), compute_bootstrap_interval(changes)
                rows.append(
                    {"part": name, "metric": metric, "control": baseline, "change": change, "low": low, "high": high}
                )
    report.tables["Change by category, with intervals over seeds"] = rows
    for metric in ("image_auroc", "pixel_ap"):
        intervals = {row["part"]: (row["change"], row["low"], row["high"]) for row in rows if row["metric"] == metric}
        if intervals:
            report.figures[f"Change in {metric} by category"] = plot_intervals(intervals, "evolved minus control")
    return report


def compare_seeds(context: ExperimentContext) -> Report:
    runs = {f"seed {seed}": context.run_search(seed) for seed in context.seeds}
    seed_results = context.evaluate_assignments(context.assign_routed_pairs(run.registry) for run in runs.values())
    rows = []
    for category in context.target_categories:
        for metric in PRIMARY_METRICS:
            values = [results[category.name][metric] for results in seed_results]
            has_deviation = len(values) > 1 and None not in values
            deviation = float(np.std(np.array(values, float), ddof=1)) if has_deviation else None
            rows.append(
                {"part": category.name, "metric": metric}
                | dict(zip(runs, values, strict=True))
                | {"mean": compute_defined_mean(values), "deviation": deviation}
            )
    curves = {label: _compute_fitness_curve([run]) for label, run in runs.items()}
    figures = {"Fitness by generation": plot_lines(curves, "generation", "best fitness, mean over categories")}
    return Report(
        "Seeds", ["The seed affects only the search. The scorer is not retrained."], {"Spread": rows}, figures
    )


def compare_strategies(context: ExperimentContext) -> Report:
    """Compare the search strategies, with and without CCTO, at the same number of fitness evaluations."""
    variants = {
        f"{strategy.replace('_', ' ')}, {label}": context.settings.replace_fields(strategy=strategy, ccto=ccto)
        for strategy in ("coevolution", "crossover", "single_population", "random")
        for label, ccto in (("CCTO", _get_enabled_ccto_mode(context.settings)), ("no CCTO", "off"))
    }
    return _compare_searches(context, "Same-budget searches", variants)


def compare_components(context: ExperimentContext) -> Report:
    """Ablate co-evolution, CCTO, the transfer weights and `bottom_k`."""
    settings = context.settings.replace_fields(strategy="coevolution", ccto=_get_enabled_ccto_mode(context.settings))
    paper_weights = SearchSettings().model_dump(include={"ccto", "normal_transfer", "abnormal_transfer"})
    variants = {
        "co-evolution alone": settings.replace_fields(ccto="off"),
        "CCTO alone": settings.replace_fields(strategy="random"),
        "both": settings,
        "both, shared weight 0.6": settings.replace_fields(ccto="shared", shared_weight=0.6),
        "both, the paper's role-aware weights": settings.replace_fields(**paper_weights),
        "both, bottom 1": settings.replace_fields(bottom_k=1),
        "both, all held-out categories": settings.replace_fields(bottom_k=len(context.evaluator.categories)),
    }
    return _compare_searches(context, "Components", variants)


def compare_transfer_policies(context: ExperimentContext) -> Report:
    policies: dict[str, tuple[RoutingStep, ...]] = {
        "nearest name": ("same_name", "nearest_name"),
        "template transfer": ("template",),
        "both": PAPER_STEPS,
        "one shared pair": ("shared",),
    }
    registries = [context.run_search(seed).registry for seed in context.seeds]
    variants = {
        name: [context.assign_routed_pairs(registry.model_copy(update={"transfer": steps})) for registry in registries]
        for name, steps in policies.items()
    }
    report = _compare_assignments(context, "Transfer policy", variants)
    report.notes.append("With routing disabled, every category gets the control pair.")
    return report


def _get_enabled_ccto_mode(settings: SearchSettings) -> str:
    return "role_aware" if settings.ccto == "off" else settings.ccto


def _average_over_seeds(seed_results: Sequence[Mapping[str, Metrics]], metric: str) -> list[float | None]:
    """Return each target category's mean of `metric`."""
    return [compute_defined_mean(results[name][metric] for results in seed_results) for name in seed_results[0]]


def _compute_fitness_curve(runs: Sequence[SearchRun]) -> list[tuple[float, float]]:
    """Return (generation index, best fitness) points, averaged over `runs` and their source categories."""
    fitness = [[generation.best_fitness for generation in result.generations] for run in runs for result in run.results]
    return list(enumerate(np.mean(fitness, 0).tolist()))


def _compute_change_columns(
    label: str, baseline: Sequence[float | None], candidate: Sequence[float | None]
) -> dict[str, Any]:
    change = compute_paired_change(baseline, candidate)
    return {f"{label} {key}": change[key] for key in ("change", "low", "high")}


def _compare_assignments(
    context: ExperimentContext, title: str, variants: Mapping[str, Sequence[Assignment]]
) -> Report:
    """Compare each of `variants`, which has one assignment for each seed or one for all, with the control pair."""
    variants = {"control": [context.assign_same_pair(CONTROL_PAIR)], **variants}
    # One call fills the cache for all variants, with the fewest passes over the images.
    context.evaluate_assignments(assignment for assignments in variants.values() for assignment in assignments)
    results = {name: context.evaluate_assignments(assignments) for name, assignments in variants.items()}
    rows = []
    for name, seed_results in results.items():
        values = {metric: _average_over_seeds(seed_results, metric) for metric in PRIMARY_METRICS}
        row: dict[str, Any] = {"rules": name} | {metric: compute_defined_mean(values[metric]) for metric in values}
        for label, metric in (("AUROC", "image_auroc"), ("AP", "pixel_ap")):
            row |= _compute_change_columns(label, _average_over_seeds(results["control"], metric), values[metric])
        rows.append(row)
    intervals = {row["rules"]: (row["AUROC change"], row["AUROC low"], row["AUROC high"]) for row in rows[1:]}
    figures = {"Change in image AUROC": plot_intervals(intervals, "variant minus control")}
    return Report(title, [_INTERVAL_NOTE], {"On the target, mean over seeds": rows}, figures)


def _compare_searches(context: ExperimentContext, title: str, variants: Mapping[str, SearchSettings]) -> Report:
    """Compare `variants` on the target, and on held-out source categories.

    Each seed holds out a different third of the source categories from the entire search, including CCTO.
    """
    evaluator = context.evaluator
    names = [evaluator.categories[index] for index in create_rng("thirds").permutation(len(evaluator.categories))]
    held_out = {seed: names[index % 3 :: 3] if len(names) > 2 else [] for index, seed in enumerate(context.seeds)}
    runs_by_variant = {
        variant: {seed: context.run_search(seed, settings, sorted({*names} - {*held_out[seed]})) for seed in held_out}
        for variant, settings in variants.items()
    }
    assignments = {
        variant: [context.assign_routed_pairs(run.registry) for run in runs.values()]
        for variant, runs in runs_by_variant.items()
    }
    report = _compare_assignments(context, title, assignments)
    test_cases = [(seed, name) for seed in context.seeds for name in held_out[seed]]
    control_fitness = [evaluator.evaluate_final(CONTROL_PAIR, name) for _, name in test_cases]
    rows = []
    for variant, runs in runs_by_variant.items():
        fitness = []
        for seed, name in test_cases:
            route = context.select_route(runs[seed].registry, evaluator.source.class_names[name])
            fitness.append(evaluator.evaluate_final(route.pair, name))
        evaluation_count = sum(result.slots for run in runs.values() for result in run.results)
        rows.append(
            {"rules": variant, "slots": evaluation_count, "objective": compute_defined_mean(fitness)}
            | _compute_change_columns("objective", control_fitness, fitness)
        )
    report.tables["On hidden source categories"] = rows
    report.notes.append("Each seed holds out a different third of the source categories from the entire search.")
    curves = {variant: _compute_fitness_curve(list(runs.values())) for variant, runs in runs_by_variant.items()}
    report.figures["Fitness by generation"] = plot_lines(
        curves, "generation", "best fitness (scale differs by variant)"
    )
    return report
