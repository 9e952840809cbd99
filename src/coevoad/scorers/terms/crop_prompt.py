"""The similarity between a prompt and the crop of the most anomalous region. It also moves that region of the map."""

from typing import ClassVar

from torch import Tensor

from coevoad.scorers.term import PromptInputs, Stage, Term


class CropPromptTerm(Term):
    stage: ClassVar[Stage] = "prompt"
    # Logits for each unit of cosine similarity.
    score_weight: float = 20.0
    map_weight: float = 20.0

    def compute_score(self, inputs: PromptInputs) -> Tensor:
        return self.score_weight * _compute_similarity(inputs)

    def compute_map(self, inputs: PromptInputs) -> Tensor:
        region = inputs.outputs.crop_mask * inputs.outputs.patch_logits.sigmoid()
        return self.map_weight * _compute_similarity(inputs)[:, None, None, None] * region


def _compute_similarity(inputs: PromptInputs) -> Tensor:
    return (inputs.outputs.crop_embedding - inputs.weights["mean_crop_embedding"]) @ inputs.prompt


TERM = CropPromptTerm
