"""A bonus for a clear peak on an otherwise clean surface, which the mean odds would dilute."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from coevoad.scorers.term import PoolingInputs, Stage, Term


class IsolatedPeakTerm(Term):
    """The peak must be above `min_logit`, and all but `neighborhood_fraction` of the patches below its negative."""

    stage: ClassVar[Stage] = "pooling"
    weight: float = 0.0
    tiled_weight: float = 1.0  # An image is tiled so that small defects are found.
    min_logit: float = 1.5
    neighborhood_fraction: float = Field(1 / 16, gt=0, le=1)

    def compute_score(self, inputs: PoolingInputs) -> Tensor:
        count = max(int(int(inputs.logits.shape[1]) * self.neighborhood_fraction), 1)
        neighborhood = inputs.logits.topk(count, 1).values
        peak, surroundings = neighborhood.amax(1), neighborhood.amin(1)
        excess = (torch.minimum(peak, -surroundings) - self.min_logit).clamp(min=0)
        weights = torch.where(inputs.outputs.is_tiled, self.tiled_weight, self.weight)
        return weights * excess * (surroundings > inputs.masked_logit)


TERM = IsolatedPeakTerm
