"""Scores encoded source categories under pairs of rules, through the `Scorer` interface.

A rule's logits don't depend on its partner, so they are cached by rule: N + N rules give all N x N pairs.
"""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from coevoad.encoders.hardware import get_device
from coevoad.encoders.text import CachedTextEncoder
from coevoad.preprocessing.batching import list_chunks
from coevoad.rules.rule import ROLES, PromptPair, Role, Rule
from coevoad.scorers.outputs import PromptLogits, ScoreBatch
from coevoad.scorers.scorer import Scorer
from coevoad.training.encoded_source import EncodedSource
from coevoad.training.fitness_metrics import ScoredSamples

_MAX_CACHED_PROMPT_LOGITS = 96
_MAX_MAP_VALUES_PER_BATCH = 2**23  # This bounds the memory that upsampling needs.


class RuleEmbeddings:
    """Caches the results of `Scorer.embed_prompt` on the compute device. `class_names` is keyed by category."""

    def __init__(self, scorer: Scorer, text_encoder: CachedTextEncoder, class_names: Mapping[str, str]) -> None:
        self._scorer, self._text_encoder, self._class_names = scorer, text_encoder, class_names
        self._embeddings: dict[tuple[tuple[str, ...], Role], Tensor] = {}
        self._prefetched_rules: set[tuple[Rule, Role]] = set()

    def embed_rule(self, rule: Rule, role: Role, category: str) -> Tensor:
        """Return the (slots, C) prompt of `rule`, rendered with the class name of `category`."""
        if (key := (tuple(rule.render_prompts(self._class_names[category])), role)) not in self._embeddings:
            self._embeddings[key] = self._scorer.embed_prompt(self._text_encoder, *key).to(get_device())
        return self._embeddings[key]

    def prefetch_rule(self, rule: Rule, role: Role) -> None:
        """Fill the text encoder's cache for all class names in one batch, which is faster than one call for each."""
        if (rule, role) not in self._prefetched_rules:
            self._prefetched_rules.add((rule, role))
            prompts = [prompt for name in self._class_names.values() for prompt in rule.render_prompts(name)]
            self._scorer.embed_prompt(self._text_encoder, prompts, role)


class CachedPairScorer:
    def __init__(self, encoded_source: EncodedSource, embeddings: RuleEmbeddings, map_size: int) -> None:
        self._source, self._embeddings, self._map_size = encoded_source, embeddings, map_size
        self._image_logits: dict[tuple[Rule, Role, str], Tensor] = {}
        self._prompt_logits: dict[tuple[Rule, Role, str, int], PromptLogits] = {}  # Least recently used first.

    def clear_logits(self) -> None:
        self._image_logits.clear()
        self._prompt_logits.clear()

    def score_samples(self, pair: PromptPair, name: str, sample_count: int | None = None) -> ScoredSamples:
        """Return the final scores and maps of the category's first `sample_count` samples, or of all of them."""
        category = self._source.get_category(name)
        labels, gt_masks = category.labels[:sample_count], category.gt_masks[:sample_count]
        normal, abnormal = (self._get_prompt_logits(pair[role], role, name, len(labels)) for role in ROLES)
        outputs = self._source.get_outputs(name).select_rows(slice(len(labels)))
        batch_size = max(_MAX_MAP_VALUES_PER_BATCH // (normal.pixel_logits.shape[1] * self._map_size**2), 1)
        batches = [
            category.scorer.score_views(
                outputs.select_rows(rows), normal.select_rows(rows), abnormal.select_rows(rows), None, self._map_size
            )
            for rows in list_chunks(len(labels), batch_size)
        ]
        scored = ScoreBatch.concatenate(batches).to("cpu")
        return ScoredSamples(scored.scores.numpy(), scored.maps.squeeze(1).numpy(), labels, gt_masks)

    def compute_image_scores(self, pair: PromptPair, name: str) -> np.ndarray:
        """Return the (N,) results of `Scorer.compute_image_scores`. They need no maps, so nothing is encoded again."""
        category = self._source.get_category(name)
        normal, abnormal = (self._get_image_logits(pair[role], role, name) for role in ROLES)
        return category.scorer.compute_image_scores(category.pooled_logits, abnormal - normal).cpu().numpy()

    def _get_image_logits(self, rule: Rule, role: Role, name: str) -> Tensor:
        if (key := (rule, role, name)) not in self._image_logits:
            category, prompt = self._source.get_category(name), self._embeddings.embed_rule(rule, role, name)
            self._image_logits[key] = category.scorer.compute_image_logits(category.image_outputs, prompt)
        return self._image_logits[key]

    def _get_prompt_logits(self, rule: Rule, role: Role, name: str, sample_count: int) -> PromptLogits:
        logits = self._prompt_logits.pop(key := (rule, role, name, sample_count), None)
        if logits is None:
            outputs = self._source.get_outputs(name).select_rows(slice(sample_count))
            prompt = self._embeddings.embed_rule(rule, role, name)
            logits = self._source.get_category(name).scorer.apply_prompt(outputs, prompt)
        self._prompt_logits[key] = logits
        if len(self._prompt_logits) > _MAX_CACHED_PROMPT_LOGITS:
            del self._prompt_logits[next(iter(self._prompt_logits))]
        return logits
