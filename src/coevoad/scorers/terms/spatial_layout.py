"""Compares the first view with normal images by position: a missing or misplaced component has only normal patches."""

import math
from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.layout_cells import pool_layout_cells
from coevoad.scorers.map_ops import reshape_to_grid
from coevoad.scorers.memory_bank import EXCLUDED_DISTANCE
from coevoad.scorers.term import PatchInputs, Stage, Term


class SpatialLayoutTerm(Term):
    """Distances are cosine distances between cells of pooled descriptors."""

    stage: ClassVar[Stage] = "patches"
    grid_size: PositiveInt = 8
    worst_cell_count: PositiveInt = 4
    max_shift_fraction: float = Field(1 / 16, ge=0)  # Of the view's size.
    # Added to every distance, so that nearly equal references don't make a tiny difference count.
    distance_offset: PositiveFloat = 0.015
    # If normal images differ by more, as parts at any angle do, the weights fall with the square of the ratio.
    stable_distance: PositiveFloat = 0.09
    # Logits for each unit of the logarithm of a distance's ratio to that of normal images.
    score_weight: float = 5.0
    map_weight: float = 3.0
    # The largest negative logarithm that counts: a close match says nothing about a small defect.
    max_credit: float = Field(0.15, ge=0)

    def compute_score(self, inputs: PatchInputs) -> Tensor | None:
        if inputs.state.layout_distances is None:
            return None
        _, distance, reliability = self._compare_layout(inputs, inputs.state.layout_distances)
        ratio = distance / (inputs.state.layout_distances[0] + self.distance_offset)
        logit = self.score_weight * reliability * ratio.log().clamp(min=-self.max_credit)
        return functional.pad(logit[None], (0, len(inputs.outputs.embedding) - 1))

    def compute_map(self, inputs: PatchInputs) -> Tensor | None:
        if inputs.state.layout_distances is None:
            return None
        cell_distances, _, reliability = self._compare_layout(inputs, inputs.state.layout_distances)
        # Where most cells differ, only those above the median show where the fault is.
        median = cell_distances.topk(int(cell_distances.shape[0]) // 2).values[-1]
        baseline = torch.maximum(inputs.state.layout_distances[1], median) + self.distance_offset
        logits = self.map_weight * reliability * ((cell_distances + self.distance_offset) / baseline).log().clamp(min=0)
        return functional.pad(reshape_to_grid(logits[None, :, None]), (0,) * 7 + (len(inputs.outputs.embedding) - 1,))

    def compute_cell_distances(
        self, descriptors: PatchDescriptors, state: FewShotState, config: DescriptorConfig
    ) -> Tensor:
        """Return (cells,) distances from the one reference that fits best, at its best shift."""
        bank = state.layout_bank
        assert bank is not None

        def search_references() -> Tensor:
            is_duplicate = state.memory_bank.find_duplicates(descriptors.fingerprints[0], config)[bank.image_indices]
            max_shift = round(self.max_shift_fraction * math.isqrt(int(descriptors.embeddings.shape[1])))
            similarities = pool_layout_cells(descriptors.embeddings[0], self.grid_size, max_shift) @ bank.cells
            distances = (1 - similarities + is_duplicate * EXCLUDED_DISTANCE).flatten(1).T
            return distances.index_select(0, self.average_worst_cells(distances).argmin()[None])[0]

        return descriptors.get_comparison(bank, search_references)

    def average_worst_cells(self, cell_distances: Tensor) -> Tensor:
        """Reduce (..., cells) to the layout distance, (...)."""
        return cell_distances.topk(min(self.worst_cell_count, int(cell_distances.shape[-1]))).values.mean(-1)

    def _compare_layout(self, inputs: PatchInputs, normal_distances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cell distances, the layout distance with its offset, and the weight that both deserve."""
        cell_distances = self.compute_cell_distances(inputs.descriptors, inputs.state, inputs.descriptor_config)
        distance = self.average_worst_cells(cell_distances) + self.distance_offset
        stability = (self.stable_distance / (normal_distances[1] + self.distance_offset)).square().clamp(max=1)
        return cell_distances, distance, stability * (distance < EXCLUDED_DISTANCE / 2)


TERM = SpatialLayoutTerm
