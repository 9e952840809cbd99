"""Subtracts a fraction of the median patch logit, since each part's surface has its own level."""

from typing import ClassVar

from torch import Tensor

from coevoad.scorers.term import PoolingInputs, Stage, Term


class MedianLogitTerm(Term):
    stage: ClassVar[Stage] = "pooling"
    weight: float = 0.4
    # The median is clamped. The upper bound keeps a defect that covers the whole part from hiding.
    bounds: tuple[float, float] = (-6.0, -1.0)

    def compute_score(self, inputs: PoolingInputs) -> Tensor:
        ranked = inputs.logits.topk(int(inputs.logits.shape[1]), 1).values
        valid_count = (inputs.logits > inputs.masked_logit).sum(1, keepdim=True)
        return -self.weight * ranked.gather(1, valid_count // 2).flatten().clamp(*self.bounds)


TERM = MedianLogitTerm
