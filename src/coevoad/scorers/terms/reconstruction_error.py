"""Each patch's distance from the best combination of its nearest neighbors in the memory bank."""

from typing import ClassVar

from torch import Tensor

from coevoad.scorers.map_ops import compute_row_medians, reshape_to_grid
from coevoad.scorers.term import PatchInputs, Stage, Term


class ReconstructionErrorTerm(Term):
    stage: ClassVar[Stage] = "patches"
    weight: float = 25.0  # Logits for each unit of distance.
    # This fraction of the neighbors' own held-out logits is removed. Where the references vary, or where the zero-shot
    # head responds to their normal features, a patch therefore needs more to count.
    neighbor_weight: float = 0.4
    # Another pose or light raises all of a view's logits, so this fraction of their median is removed.
    median_weight: float = 0.4

    def compute_map(self, inputs: PatchInputs) -> Tensor:
        reconstruction, row_baselines = inputs.reconstruction, inputs.state.row_baselines
        assert reconstruction is not None and row_baselines is not None
        logits = self.weight * reconstruction.errors
        logits = logits - self.neighbor_weight * row_baselines[reconstruction.indices].mean(2)
        logits = logits - self.median_weight * compute_row_medians(logits + inputs.outputs.patch_logits.flatten(1))
        return reshape_to_grid(logits[..., None] - self.weight * inputs.state.baseline_distance)


TERM = ReconstructionErrorTerm
