"""The cross-category transfer objective (CCTO): a pair's fitness on one category and on the hardest other ones."""

import numpy as np

from coevoad.rules.fitness import FitnessEvaluator
from coevoad.rules.rule import CONTROL_PAIR, PromptPair, Role
from coevoad.rules.settings import SearchSettings


class TransferObjective:
    """Combines the in-category score on `category` (the paper's eta) with the transfer score (its chi)."""

    def __init__(self, evaluator: FitnessEvaluator, category: str, settings: SearchSettings) -> None:
        self._evaluator, self._category, self._settings = evaluator, category, settings
        self._held_out_categories = [
            name for name in evaluator.categories if name != category and settings.ccto != "off"
        ]

    def compute_transfer_score(self, pair: PromptPair) -> float | None:
        """Return the paper's chi: the mean image AUROC over the `bottom_k` held-out categories where it is lowest.

        With `real_pairs`, each AUROC is taken relative to the control pair's. Otherwise the same hard categories
        would determine the score of every pair.
        """
        evaluate = self._evaluator.evaluate_cross_category
        aurocs = {name: auroc for name in self._held_out_categories if (auroc := evaluate(pair, name)) is not None}
        if not aurocs:
            return None
        scores = np.array(list(aurocs.values()))
        if self._settings.real_pairs:
            control_scores = np.array([evaluate(CONTROL_PAIR, name) for name in aurocs], float)
            scores = scores - control_scores + control_scores.mean()
        return float(np.sort(scores)[: self._settings.bottom_k].mean())

    def compute_role_fitness(self, pair: PromptPair, role: Role, baseline: PromptPair) -> float:
        """Return the paper's psi for `pair[role]`. With `ccto="shared"`, scores below `baseline`'s are penalized."""
        settings = self._settings
        category_score, transfer_score = self._compute_category_score(pair), self.compute_transfer_score(pair)
        if transfer_score is None:
            return category_score
        if settings.ccto == "role_aware":
            weight = settings.normal_transfer if role == "normal" else settings.abnormal_transfer
            return float(np.clip(category_score + weight * (transfer_score - category_score), 0, 1))
        category_penalty = max(0, self._compute_category_score(baseline) - category_score)
        transfer_penalty = max(0, (self.compute_transfer_score(baseline) or 0.0) - transfer_score)
        return blend_scores(category_score, transfer_score, settings) - category_penalty - transfer_penalty

    def _compute_category_score(self, pair: PromptPair) -> float:
        return self._evaluator.evaluate_in_category(pair, self._category) or 0.0


def blend_scores(category_score: float, transfer_score: float | None, settings: SearchSettings) -> float:
    """Return the weighted mean of both scores, in which `category_score` has `settings.shared_weight`."""
    if transfer_score is None:
        return category_score
    return settings.shared_weight * category_score + (1 - settings.shared_weight) * transfer_score
