"""The state that all studies share: the source's fitness evaluator, the target's predictor, and cached results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from coevoad.datasets.category import Category
from coevoad.evaluation.category_metrics import EvaluationProtocol, Metrics, evaluate_category
from coevoad.inference.predictor import Predictor
from coevoad.progress import track_progress
from coevoad.rules.fitness import FitnessEvaluator
from coevoad.rules.routing import PromptRegistry, Route
from coevoad.rules.rule import PromptPair, Role, Rule
from coevoad.rules.search import SearchResult, search_category
from coevoad.rules.settings import SearchSettings
from coevoad.rules.transfer import build_registry
from coevoad.seeding import create_rng
from coevoad.training.fitness import SourceFitnessEvaluator

# The prompt pair of each target category, by the category's name.
Assignment = dict[str, PromptPair]
_MAX_PAIRS_PER_PASS = 32


@dataclass(frozen=True)
class SearchRun:
    """One search result for each source category, and the registry that was built from them."""

    results: list[SearchResult]
    registry: PromptRegistry


@dataclass(frozen=True)
class SubsetEvaluator:
    """A `FitnessEvaluator` that exposes only `categories` of `evaluator` to the search."""

    evaluator: FitnessEvaluator
    categories: Sequence[str]

    def evaluate_in_category(self, pair: PromptPair, category: str) -> float | None:
        return self.evaluator.evaluate_in_category(pair, category)

    def evaluate_cross_category(self, pair: PromptPair, category: str) -> float | None:
        return self.evaluator.evaluate_cross_category(pair, category)

    def evaluate_final(self, pair: PromptPair, category: str) -> float | None:
        return self.evaluator.evaluate_final(pair, category)

    def embed_rule(self, rule: Rule, role: Role, category: str) -> np.ndarray:
        return self.evaluator.embed_rule(rule, role, category)


class ExperimentContext:
    """Runs searches on the source and evaluations on the target, and caches both.

    `errors` collects the message of each target image that could not be inspected, by path.
    """

    def __init__(
        self,
        evaluator: SourceFitnessEvaluator,
        predictor: Predictor,
        target_categories: list[Category],
        seeds: Sequence[int],
        protocol: EvaluationProtocol,
    ) -> None:
        self.evaluator, self.predictor, self.target_categories = evaluator, predictor, target_categories
        self.seeds, self.protocol, self.settings = seeds, protocol, evaluator.settings
        self.errors: dict[str, str] = {}
        self._embed_name = evaluator.text_encoder.embed_normalized
        self._runs: dict[tuple[SearchSettings, int, tuple[str, ...]], SearchRun] = {}
        self._metrics: dict[tuple[str, PromptPair], Metrics] = {}

    def run_search(
        self, seed: int, settings: SearchSettings | None = None, source_names: Sequence[str] | None = None
    ) -> SearchRun:
        """Search the source categories in `source_names`. The defaults are `self.settings` and all categories."""
        settings, names = settings or self.settings, tuple(source_names or self.evaluator.categories)
        if (key := (settings, seed, names)) not in self._runs:
            evaluator = SubsetEvaluator(self.evaluator, names)
            results = [
                search_category(evaluator, name, settings, create_rng(seed, name))
                for name in track_progress(names, f"Searching: {settings.strategy}, CCTO {settings.ccto}, seed {seed}")
            ]
            class_names = self.evaluator.source.class_names
            registry, _ = build_registry(evaluator, results, class_names, settings, self._embed_name)
            self._runs[key] = SearchRun(results, registry)
        return self._runs[key]

    def select_route(self, registry: PromptRegistry, class_name: str) -> Route:
        return registry.select_route(class_name, self._embed_name)

    def find_nearest_category(self, registry: PromptRegistry, class_name: str) -> tuple[str, float]:
        """Return the source category whose name is nearest to `class_name`, and the cosine similarity."""
        return registry.find_nearest_category(class_name, self._embed_name)

    def assign_routed_pairs(self, registry: PromptRegistry) -> Assignment:
        return {
            category.name: self.select_route(registry, category.class_name).pair for category in self.target_categories
        }

    def assign_same_pair(self, pair: PromptPair) -> Assignment:
        return {category.name: pair for category in self.target_categories}

    def evaluate_assignments(self, assignments: Iterable[Assignment]) -> list[dict[str, Metrics]]:
        """Return each assignment's metrics by target category. Assignments in one call share passes over the images."""
        assignments = list(assignments)
        for category in self.target_categories:
            requested_pairs = dict.fromkeys(assignment[category.name] for assignment in assignments)
            uncached_pairs = [pair for pair in requested_pairs if (category.name, pair) not in self._metrics]
            for pairs in batched(uncached_pairs, _MAX_PAIRS_PER_PASS, strict=False):
                result = evaluate_category(self.predictor, category, pairs, self.protocol)
                for pair, metrics in zip(pairs, result.metrics, strict=True):
                    self._metrics[category.name, pair] = metrics
                self.errors |= {str(sample.path): error for sample, error in result.errors.items()}
        return [{name: self._metrics[name, pair] for name, pair in assignment.items()} for assignment in assignments]
