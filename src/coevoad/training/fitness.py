"""The rule search's `FitnessEvaluator` on a source data set."""

from collections.abc import Callable, Sequence

import numpy as np

from coevoad.datasets.training_samples import TrainingSample
from coevoad.encoders.features import FeatureExtractor
from coevoad.encoders.text import CachedTextEncoder
from coevoad.metrics import compute_auroc
from coevoad.model.model import Model
from coevoad.rules.rule import ROLES, PromptPair, Role, Rule
from coevoad.rules.settings import SearchSettings
from coevoad.scorers.outputs import ViewOutputs
from coevoad.seeding import create_rng
from coevoad.training.encoded_source import EncodedSource
from coevoad.training.fitness_metrics import ScoredSamples, compute_penalized_mean, sample_bootstrap_rows
from coevoad.training.source import SourceDataset
from coevoad.training.source_scoring import CachedPairScorer, RuleEmbeddings

_Metric = Callable[[PromptPair, str], float | None]


class SourceFitnessEvaluator:
    """Scores each category with a scorer that was not trained on it, if the model has one, and caches every result."""

    def __init__(self, model: Model, source: SourceDataset, settings: SearchSettings) -> None:
        self.model, self.source, self.settings = model, source, settings
        self.text_encoder = CachedTextEncoder(model.config.text, settings.precision)
        self._encoded_source = EncodedSource(model, source, settings)
        self._embeddings = RuleEmbeddings(model.scorer, self.text_encoder, source.class_names)
        self._pair_scorer = CachedPairScorer(self._encoded_source, self._embeddings, settings.map_side)
        self._results: dict[tuple[str, PromptPair, str], float | None] = {}
        self._bootstrap_rows: dict[tuple[str, int], list[np.ndarray]] = {}

    @property
    def categories(self) -> Sequence[str]:
        return list(self.source.class_names)

    @property
    def extractor(self) -> FeatureExtractor:
        return self._encoded_source.extractor

    @property
    def samples(self) -> dict[str, list[TrainingSample]]:
        return self._encoded_source.samples

    @property
    def all_samples(self) -> list[TrainingSample]:
        return [sample for samples in self.samples.values() for sample in samples]

    def evaluate_in_category(self, pair: PromptPair, category: str) -> float | None:
        return self._get_result(self._compute_subset_objective, pair, category)

    def evaluate_cross_category(self, pair: PromptPair, category: str) -> float | None:
        return self._get_result(self._compute_subset_auroc, pair, category)

    def evaluate_final(self, pair: PromptPair, category: str) -> float | None:
        return self._get_result(self._compute_final_metric, pair, category)

    def embed_rule(self, rule: Rule, role: Role, category: str) -> np.ndarray:
        embedding = self._embeddings.embed_rule(rule, role, category).cpu().numpy().mean(0)
        return embedding / np.linalg.norm(embedding)

    def score_category(self, pair: PromptPair, category: str, sample_count: int | None = None) -> ScoredSamples:
        """Return the scores and maps of the category's first `sample_count` samples, or of all of them."""
        return self._pair_scorer.score_samples(pair, category, sample_count)

    def get_normal_outputs(self, category: str) -> ViewOutputs:
        """Return the outputs of the category's normal samples, without maps."""
        encoded_category = self._encoded_source.get_category(category)
        return encoded_category.image_outputs.select_rows(np.flatnonzero(~encoded_category.labels).tolist())

    def update_mean_weights(self, model: Model) -> None:
        """Switch to a `model` whose scorer differs only in its `MEAN_WEIGHT_NAMES`, without encoding images again."""
        self.model = model
        self._results.clear()
        self._pair_scorer.clear_logits()
        self._encoded_source.update_mean_weights(model)

    def _get_result(self, compute_metric: _Metric, pair: PromptPair, category: str) -> float | None:
        if (key := (compute_metric.__name__, pair, category)) not in self._results:
            self._results[key] = compute_metric(pair, category) if self.samples[category] else None
        return self._results[key]

    def _compute_subset_objective(self, pair: PromptPair, category: str) -> float | None:
        scored = self.score_category(pair, category, self.settings.own_images)
        resamples = self._get_bootstrap_rows(category, self.settings.own_images)
        return compute_penalized_mean([scored.select_rows(rows).compute_objective() for rows in resamples])

    def _compute_subset_auroc(self, pair: PromptPair, category: str) -> float | None:
        for role in ROLES:  # CCTO evaluates the pair on every other category too.
            self._embeddings.prefetch_rule(pair[role], role)
        scores = self._pair_scorer.compute_image_scores(pair, category)
        labels = self._encoded_source.get_category(category).labels
        resamples = self._get_bootstrap_rows(category, self.settings.cross_images)
        return compute_penalized_mean([compute_auroc(scores[rows], labels[rows]) for rows in resamples])

    def _compute_final_metric(self, pair: PromptPair, category: str) -> float | None:
        """Return the objective with `real_pairs`, and otherwise the paper's IoU where that is defined."""
        scored = self.score_category(pair, category)
        iou = None if self.settings.real_pairs else scored.compute_best_iou()
        return scored.compute_objective() if iou is None else iou

    def _get_bootstrap_rows(self, category: str, sample_count: int) -> list[np.ndarray]:
        """All rules share the same resamples of the category's first `sample_count` samples."""
        if (key := (category, sample_count)) not in self._bootstrap_rows:
            labels = self._encoded_source.get_category(category).labels[:sample_count]
            rng = create_rng(self.model.config.provenance.seed, "resamples", category)
            self._bootstrap_rows[key] = sample_bootstrap_rows(rng, labels, self.settings.resamples)
        return self._bootstrap_rows[key]
