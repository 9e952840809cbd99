"""Discounts the patches that differ from the references in the same direction as an example of an acceptable mark."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from coevoad.frozen_config import FrozenConfig
from coevoad.scorers.few_shot_state import NORMAL_PEAK_LOGIT, FewShotState
from coevoad.scorers.map_ops import compute_row_medians


class MarkConfig(FrozenConfig):
    # The cosine similarity between residuals from which a view matches an example, and a patch is fully discounted.
    similarity: float = Field(0.55, gt=0, le=1)
    min_logit: float = NORMAL_PEAK_LOGIT  # A lower patch belongs to no mark.
    # From this discount, a patch and its neighbors may have a mark's color.
    min_color_discount: float = Field(0.25, gt=0, le=1)

    def compute_weights(self, logits: Tensor) -> Tensor:
        """Return how far each of the (V, N) `logits` is above both `min_logit` and its view's median."""
        return (logits - compute_row_medians(logits).clamp(min=self.min_logit)).clamp(min=0)

    def compute_discounts(self, residuals: Tensor, weights: Tensor, state: FewShotState) -> Tensor:
        """Return (V, N, examples) from 0 to 1, given (V, N, d) `residuals` and the (V, N) `weights` of the patches.

        A view's anomalous patches together must match an example. Each is then discounted only by its own similarity
        with a patch of the examples, so a defect that touches the mark keeps most of its logit.
        """
        marks, example_indices = state.mark_residuals, state.mark_example_indices
        assert marks is not None and example_indices is not None and state.mark_prototypes is not None
        view_residuals = normalize((residuals * weights[..., None]).sum(1), dim=1)
        has_match = (view_residuals @ state.mark_prototypes.T).amax(1, keepdim=True) > self.similarity
        similarities, nearest = (normalize(residuals, dim=2) @ normalize(marks.float(), dim=1).T).max(2)
        discounts = has_match * (similarities / self.similarity).clamp(0, 1).square()
        examples = torch.arange(len(state.mark_prototypes), device=residuals.device)
        return discounts[..., None] * (example_indices[nearest][..., None] == examples)
