"""If a prompt names a defect class, raises the map on anomalous patches of that class and lowers it on the others."""

from typing import ClassVar

from torch import Tensor

from coevoad.scorers.term import PromptInputs, Stage, Term


class TextGuidanceTerm(Term):
    stage: ClassVar[Stage] = "prompt"
    weight: float = 1.5

    def compute_map(self, inputs: PromptInputs) -> Tensor:
        class_weights = inputs.weights["text_to_class_projection"] @ inputs.prompt
        agreement = (2 * inputs.outputs.class_logits.softmax(1) - 1) * class_weights[:, None, None]
        return self.weight * agreement.sum(1, keepdim=True) * inputs.outputs.patch_logits.sigmoid()


TERM = TextGuidanceTerm
