"""The similarity between a prompt and the whole view."""

from typing import ClassVar

from torch import Tensor

from coevoad.scorers.term import PromptInputs, Stage, Term


class ImagePromptTerm(Term):
    stage: ClassVar[Stage] = "prompt"
    weight: float = 20.0  # Logits for each unit of cosine similarity.

    def compute_score(self, inputs: PromptInputs) -> Tensor:
        # It is measured from the mean normal image, so that a new wording doesn't shift all scores past the thresholds.
        return self.weight * (inputs.outputs.embedding - inputs.weights["mean_embedding"]) @ inputs.prompt


TERM = ImagePromptTerm
