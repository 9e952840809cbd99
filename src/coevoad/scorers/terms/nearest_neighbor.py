"""Each patch's distance from its nearest neighbors in the memory bank."""

from typing import ClassVar

import torch
from torch import Tensor

from coevoad.scorers.map_ops import compute_row_medians, reshape_to_grid
from coevoad.scorers.memory_bank import EXCLUDED_DISTANCE
from coevoad.scorers.term import PatchInputs, Stage, Term


class NearestNeighborTerm(Term):
    stage: ClassVar[Stage] = "patches"
    weight: float = 18.0  # Logits for each unit of cosine distance.
    # Another pose or light raises all of a view's distances, so this fraction of their median is removed.
    median_weight: float = 0.5

    def compute_map(self, inputs: PatchInputs) -> Tensor:
        distances = inputs.state.memory_bank.compute_distances(inputs.descriptors, inputs.descriptor_config)
        has_reference = distances < EXCLUDED_DISTANCE / 2
        distances = distances - self.median_weight * compute_row_medians(distances)
        excess = torch.where(has_reference, distances - inputs.state.baseline_distance, 0.0)
        return self.weight * reshape_to_grid(excess[..., None])


TERM = NearestNeighborTerm
