"""Studies of the internals of the rule search and the routing."""

import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from coevoad.datasets.training_samples import read_sample
from coevoad.detector import Detector
from coevoad.evaluation.statistics import compute_rank_correlation
from coevoad.evaluation.studies.context import ExperimentContext, SubsetEvaluator
from coevoad.metrics import compute_defined_mean
from coevoad.reports.overlay import blend_anomaly_map, to_data_url
from coevoad.reports.plots import plot_lines
from coevoad.reports.report import Report
from coevoad.rules.ccto import TransferObjective
from coevoad.rules.rule import CONTROL_PAIR, NAME_ONLY_RULE, ROLES
from coevoad.rules.search import create_pair, search_category
from coevoad.seeding import create_rng
from coevoad.training.fitness import SourceFitnessEvaluator

_THUMBNAIL_SIZE = 256
_ANOMALOUS_EXAMPLE_COUNT = 4


def audit_routing(context: ExperimentContext) -> Report:
    """Report each target category's route, and whether it is stable across seeds."""
    registries = [context.run_search(seed).registry for seed in context.seeds]
    rows = []
    for category in context.target_categories:
        routes = [context.select_route(registry, category.class_name) for registry in registries]
        nearest_name, similarity = context.find_nearest_category(registries[0], category.class_name)
        rule = context.predictor.describe_rules(routes[0], category.class_name)
        rows.append(
            {
                "part": category.name,
                "step": rule.route,
                "donor": rule.donor,
                "nearest name": nearest_name,
                "similarity": similarity,
                "same donor for all seeds": len({route.donor for route in routes}) == 1,
                "distinct pairs": len({route.pair for route in routes}),
                "normal": rule.normal,
                "abnormal": rule.abnormal,
            }
        )
    return Report("Routing audit", ["The rules shown are those of the first seed."], {"Routes": rows})


def compare_donors(context: ExperimentContext) -> Report:
    """Compare each target category's routed pair with the pair of every source category."""
    registry = context.run_search(context.seeds[0]).registry
    routed_results, *donor_results = context.evaluate_assignments(
        [context.assign_routed_pairs(registry), *map(context.assign_same_pair, registry.parts.values())]
    )
    rows = []
    for category in context.target_categories:
        nearest_name, _ = context.find_nearest_category(registry, category.class_name)
        for metric in ("image_auroc", "pixel_ap"):
            if (routed_value := routed_results[category.name][metric]) is None:
                continue
            values = {
                donor: results[category.name][metric] or 0.0
                for donor, results in zip(registry.parts, donor_results, strict=True)
            }
            rows.append(
                {
                    "part": category.name,
                    "metric": metric,
                    "actual": routed_value,
                    "nearest name": values[nearest_name],
                    "random": compute_defined_mean(values.values()),
                    "worst": min(values.values()),
                    "best": max(values.values()),
                }
            )
    note = "Random is the mean over all donors. Worst and best are chosen with the target's labels, so they are bounds."
    return Report("Donor counterfactuals", [note], {"Donors": rows})


def correlate_transfer_scores(context: ExperimentContext) -> Report:
    """Correlate the transfer scores of the nearest donor's finalists with their metrics on the target."""
    run, settings = context.run_search(context.seeds[0]), context.settings.replace_fields(ccto="role_aware")
    search_results = dict(zip(run.registry.parts, run.results, strict=True))
    donors = {
        category.name: search_results[context.find_nearest_category(run.registry, category.class_name)[0]]
        for category in context.target_categories
    }
    rows = []
    for role, partner_role in (ROLES, ROLES[::-1]):
        finalist_pairs = {
            name: [
                create_pair(rule, role, donor.winner[partner_role] if settings.real_pairs else NAME_ONLY_RULE)
                for rule in donor.finalists[role]
            ]
            for name, donor in donors.items()
        }
        # Assignment i gives each category its donor's finalist i, up to the length of the shortest list.
        target_results = context.evaluate_assignments(
            dict(zip(finalist_pairs, pairs, strict=True)) for pairs in zip(*finalist_pairs.values(), strict=False)
        )
        for name, pairs in finalist_pairs.items():
            objective = TransferObjective(context.evaluator, donors[name].category, settings)
            scores = [objective.compute_transfer_score(pair) for pair in pairs[: len(target_results)]]
            row: dict[str, Any] = {"part": name, "donor": donors[name].category, "role": role, "pool": len(scores)}
            for metric in ("image_auroc", "pixel_ap"):
                values = [results[name][metric] for results in target_results]
                row[f"with {metric}"] = compute_rank_correlation(scores, values)
            rows.append(row)
    note = "Spearman's correlation of CCTO's transfer score with the target metric, over the nearest donor's finalists."
    return Report("Selection diagnostic", [note], {"Rank correlation": rows})


def measure_embedding_geometry(context: ExperimentContext) -> Report:
    """Report the cosine distance within each winning pair, and the cosine similarity of the winners of each role."""
    results, embed_rule = context.run_search(context.seeds[0]).results, context.evaluator.embed_rule
    pair_rows = []
    for result in results:
        name = result.category
        row: dict[str, Any] = {"part": name} | {role: str(result.winner[role]) for role in ROLES}
        for label, pair in (("distance across roles", result.winner), ("the control's distance", CONTROL_PAIR)):
            similarity = embed_rule(pair.normal, "normal", name) @ embed_rule(pair.abnormal, "abnormal", name)
            row[label] = 1 - float(similarity)
        pair_rows.append(row)
    role_rows = []
    for role in ROLES:
        # All rules are rendered with the same class name, so that the similarity depends only on their wording.
        embeddings = [embed_rule(result.winner[role], role, results[0].category) for result in results]
        similarities = (float(first @ second) for first, second in combinations(embeddings, 2))
        role_rows.append({"role": role, "mean cosine": compute_defined_mean(similarities)})
    return Report("Rule geometry", [], {"Chosen pairs": pair_rows, "Among the chosen rules of a role": role_rows})


def measure_cost(context: ExperimentContext) -> Report:
    """Time the search on one, two and three thirds of the source, and the scoring and routing of one image."""
    names, seed, settings = context.evaluator.categories, context.seeds[0], context.settings
    search_rows = []
    for category_count in sorted({max(len(names) * thirds // 3, 1) for thirds in (1, 2, 3)}):
        # A new evaluator has no cached fitness values.
        evaluator = SourceFitnessEvaluator(context.evaluator.model, context.evaluator.source, settings)
        start_time = time.perf_counter()
        subset = SubsetEvaluator(evaluator, names[:category_count])
        results = [search_category(subset, name, settings, create_rng(seed, name)) for name in subset.categories]
        search_rows.append(
            {
                "categories": category_count,
                "slots": sum(result.slots for result in results),
                "seconds": time.perf_counter() - start_time,
                "phrases encoded": evaluator.text_encoder.encoded_phrase_count,
            }
        )
    registry, category = context.run_search(seed).registry, context.target_categories[0]
    predict_image = partial(
        context.predictor.predict_image, context.predictor.encode_image(category.test_samples[0].path)
    )
    select_route = partial(context.select_route, registry, category.class_name)
    steps: dict[str, Callable[[], object]] = {
        "judging with evolved rules": partial(predict_image, select_route().pair, category.class_name),
        "judging with the control": partial(predict_image, CONTROL_PAIR, category.class_name),
        "routing": select_route,
    }
    latency_rows = [{"step": step, "milliseconds": _measure_median_milliseconds(call)} for step, call in steps.items()]
    points = [(row["categories"], row["seconds"]) for row in search_rows]
    figures = {"Wall time against source categories": plot_lines({"search": points}, "source categories", "seconds")}
    note = "Search times exclude encoding the phrases and features that were cached. Latencies exclude the backbone."
    return Report("Cost", [note], {"Search": search_rows, "Latency": latency_rows}, figures)


def render_example_maps(context: ExperimentContext) -> Report:
    """Render the anomaly maps of a few anomalous images and one normal image of each target category."""
    report = Report("Pictures", ["The rules are those stored in the model. Ground-truth masks are outlined in green."])
    detector = Detector(context.predictor)
    thresholds = detector.model.config.thresholds
    for category in context.target_categories:
        anomalous_samples = [sample for sample in category.test_samples if sample.is_anomalous]
        normal_samples = [sample for sample in category.test_samples if not sample.is_anomalous]
        stride = max(len(anomalous_samples) // _ANOMALOUS_EXAMPLE_COUNT, 1)
        samples = anomalous_samples[::stride][:_ANOMALOUS_EXAMPLE_COUNT] + normal_samples[:1]
        montage = Image.new("RGB", (_THUMBNAIL_SIZE * len(samples), _THUMBNAIL_SIZE), "white")
        for column, sample in enumerate(samples):
            image, gt_mask = read_sample(sample)
            result = detector.detect(sample.path, category.class_name)
            overlay = blend_anomaly_map(Image.fromarray(image), result.coarse_map, thresholds, _THUMBNAIL_SIZE)
            gt_mask = np.asarray(Image.fromarray(gt_mask).convert("F").resize(overlay.size, Image.Resampling.BOX)) > 0
            overlay.paste("lime", mask=Image.fromarray(ndimage.binary_dilation(gt_mask) & ~gt_mask))
            montage.paste(overlay, (column * _THUMBNAIL_SIZE, 0))
            report.tables.setdefault("From left to right", []).append(
                {
                    "part": category.name,
                    "image": sample.path.name,
                    "defective": sample.is_anomalous,
                    "score": result.score,
                }
            )
        report.figures[category.name] = to_data_url(montage)
    return report


def _measure_median_milliseconds(function: Callable[[], object]) -> float:
    return 1000 * float(np.median(timeit.repeat(function, number=1, repeat=21)))
