"""The interface through which the search evaluates rules on images."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from coevoad.rules.rule import PromptPair, Role, Rule


class FitnessEvaluator(Protocol):
    """Each method renders rules with the class name of `category`. A metric that is undefined there is None."""

    @property
    def categories(self) -> Sequence[str]: ...

    def evaluate_in_category(self, pair: PromptPair, category: str) -> float | None:
        """Return the detection and localization objective on a subset of the category's images."""

    def evaluate_cross_category(self, pair: PromptPair, category: str) -> float | None:
        """Return the image AUROC on a subset of the category's images."""

    def evaluate_final(self, pair: PromptPair, category: str) -> float | None:
        """Return the metric that selects the winner, on all of the category's images."""

    def embed_rule(self, rule: Rule, role: Role, category: str) -> np.ndarray:
        """Return the rule's (C,) text embedding, of unit length."""
