"""Raises patches that resemble the anomalous examples. It lowers none, so classes that were not shown still count."""

from typing import ClassVar

from torch import Tensor

from coevoad.scorers.map_ops import apply_linear_heads
from coevoad.scorers.term import PatchInputs, Stage, Term


class DefectHeadTerm(Term):
    stage: ClassVar[Stage] = "patches"

    def compute_map(self, inputs: PatchInputs) -> Tensor | None:
        head = inputs.state.defect_head
        return None if head is None else apply_linear_heads(inputs.descriptors.embeddings, head[None]).relu()


TERM = DefectHeadTerm
