"""The mean of the highest patch logits."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor

from coevoad.scorers.map_ops import average_top_k
from coevoad.scorers.term import PoolingInputs, Stage, Term


class TopPatchesTerm(Term):
    stage: ClassVar[Stage] = "pooling"
    fraction: float = Field(0.01, gt=0, le=1)

    def compute_score(self, inputs: PoolingInputs) -> Tensor:
        return average_top_k(inputs.logits, max(round(self.fraction * int(inputs.logits.shape[1])), 1))


TERM = TopPatchesTerm
