"""Cancels the zero-shot logits that a part's print, pins and edges get on normal images, and amplifies the rest."""

from typing import ClassVar

from torch import Tensor

from coevoad.scorers.map_ops import apply_linear_heads, resize_maps
from coevoad.scorers.term import PatchInputs, Stage, Term


class NormalFeaturesTerm(Term):
    stage: ClassVar[Stage] = "patches"
    gain: float = 1.6  # The factor on what remains of the zero-shot logits. The fitted head includes it.

    def compute_map(self, inputs: PatchInputs) -> Tensor | None:
        if (head := inputs.state.normal_feature_head) is None:
            return None
        logits, correction = inputs.outputs.patch_logits, apply_linear_heads(inputs.descriptors.embeddings, head[None])
        return (self.gain - 1) * logits + resize_maps(correction, int(logits.shape[-1]))


TERM = NormalFeaturesTerm
