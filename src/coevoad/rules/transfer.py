"""Builds a registry from the search results, with the routing policy that is best on held-out categories."""

from collections.abc import Mapping, Sequence

import numpy as np

from coevoad.rules.fitness import FitnessEvaluator
from coevoad.rules.routing import PAPER_STEPS, EmbedFunction, PromptRegistry, RoutingStep
from coevoad.rules.rule import CONTROL_PAIR, OTHER_ROLE, ROLES, PromptPair, normalize_name
from coevoad.rules.search import SearchResult, create_pair
from coevoad.rules.settings import SearchSettings

POLICIES: dict[str, tuple[RoutingStep, ...]] = {
    "shared": ("shared",),
    "nearest_name": PAPER_STEPS,
    "template": ("same_name", "template"),
}
_SHARED_CANDIDATE_COUNT = 3  # The finalists of each category and role that are candidates for the shared pair.


def build_registry(
    evaluator: FitnessEvaluator,
    results: Sequence[SearchResult],
    class_names: Mapping[str, str],
    settings: SearchSettings,
    embed: EmbedFunction,
) -> tuple[PromptRegistry, dict[str, float]]:
    """Return the registry, and each policy's mean gain over the control pair with one class name held out at a time."""
    categories, winners = [result.category for result in results], [result.winner for result in results]
    for category in categories:  # This fills the cache by category, since an evaluator may hold only one in memory.
        for pair in (CONTROL_PAIR, *winners):
            evaluator.evaluate_final(pair, category)
    routed_pairs: dict[str, dict[str, PromptPair]] = {policy: {} for policy in POLICIES}
    for category in categories:
        other_results = [result for result in results if class_names[result.category] != class_names[category]]
        if not other_results:
            continue
        registry = _create_registry(evaluator, other_results, class_names, settings)
        for policy, steps in POLICIES.items():
            route = registry.model_copy(update={"transfer": steps}).select_route(class_names[category], embed)
            routed_pairs[policy][category] = route.pair
            evaluator.evaluate_final(route.pair, category)
    gains = {policy: _compute_gains(evaluator, pairs) for policy, pairs in routed_pairs.items()}
    best_policy = "nearest_name"
    if settings.transfer == "best_held_out":
        # The shared pair varies least between categories, so another policy must exceed it by a standard error.
        best_policy = max(POLICIES, key=lambda policy: _compute_lower_bound(gains[policy] - gains["shared"]))
    registry = _create_registry(evaluator, results, class_names, settings)
    mean_gains = {policy: float(policy_gains.mean()) for policy, policy_gains in gains.items()}
    return registry.model_copy(update={"transfer": POLICIES[best_policy]}), mean_gains


def _compute_gains(evaluator: FitnessEvaluator, pairs: Mapping[str, PromptPair]) -> np.ndarray:
    """Return the gain of each category's pair over the control pair, where both metrics are defined."""
    scores = [
        (evaluator.evaluate_final(pair, category), evaluator.evaluate_final(CONTROL_PAIR, category))
        for category, pair in pairs.items()
    ]
    return np.array(
        [score - control for score, control in scores if score is not None and control is not None] or [0.0]
    )


def _compute_lower_bound(gains: np.ndarray) -> float:
    """Return the mean less its standard error, so that a large gain on a single category doesn't dominate."""
    return float(gains.mean() - gains.std() / np.sqrt(max(len(gains) - 1, 1)))


def _select_shared_pair(
    evaluator: FitnessEvaluator, results: Sequence[SearchResult], settings: SearchSettings
) -> PromptPair:
    def compute_fitness(pair: PromptPair) -> float:
        return _compute_lower_bound(_compute_gains(evaluator, {result.category: pair for result in results}))

    best_pair = max([CONTROL_PAIR, *(result.winner for result in results)], key=compute_fitness)
    if settings.real_pairs:  # One category's rule may be better with another category's partner.
        for role in reversed(ROLES):
            rules = [rule for result in results for rule in result.finalists[role][:_SHARED_CANDIDATE_COUNT]]
            candidates = [create_pair(rule, role, best_pair[OTHER_ROLE[role]]) for rule in rules]
            best_pair = max([best_pair, *candidates], key=compute_fitness)
    return best_pair


def _create_registry(
    evaluator: FitnessEvaluator,
    results: Sequence[SearchResult],
    class_names: Mapping[str, str],
    settings: SearchSettings,
) -> PromptRegistry:
    keys = {result.category: normalize_name(result.category) for result in results}
    return PromptRegistry(
        shared=_select_shared_pair(evaluator, results, settings),
        parts={keys[result.category]: result.winner for result in results},
        nouns={key: class_names[category] for category, key in keys.items() if key != class_names[category]},
    )
