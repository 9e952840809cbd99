"""Compares the first view with normal images by position, after registering it by translation and rotation."""

import math
from functools import lru_cache
from itertools import product
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.few_shot_state import NORMAL_PEAK_LOGIT, FewShotState
from coevoad.scorers.layout_cells import compute_cell_size, pool_layout_cells
from coevoad.scorers.map_ops import reshape_to_grid
from coevoad.scorers.proposals import MASKED_LOGIT
from coevoad.scorers.reconstruction import EXCLUDED_OFFSET
from coevoad.scorers.term import PatchInputs, Stage, Term


class RegisteredLayoutTerm(Term):
    """A cell that is as far from the references as their worst are from each other gets a normal image's peak logit."""

    stage: ClassVar[Stage] = "floors"
    grid_size: PositiveInt = 8
    max_shift_fraction: float = Field(1 / 16, ge=0)  # Of the view's size.
    max_degrees: float = Field(5.0, ge=0)
    # Added to every cosine distance, so that nearly equal references don't make a tiny difference count.
    distance_offset: PositiveFloat = 0.015
    weight: float = 5.0  # Logits for each unit of the logarithm of a distance's ratio to that of normal images.
    bias: float = NORMAL_PEAK_LOGIT

    def compute_map(self, inputs: PatchInputs) -> Tensor | None:
        if (normal_distances := inputs.state.layout_distances) is None:
            return None
        distances = self.compute_cell_distances(inputs.descriptors, inputs.state, inputs.descriptor_config)
        ratios = (distances + self.distance_offset) / (normal_distances[-1] + self.distance_offset)
        logits = reshape_to_grid(self.bias + self.weight * ratios.log()[None, :, None])
        return functional.pad(logits, (0,) * 7 + (len(inputs.outputs.embedding) - 1,), value=MASKED_LOGIT)

    def compute_cell_distances(
        self, descriptors: PatchDescriptors, state: FewShotState, config: DescriptorConfig
    ) -> Tensor:
        """Return (cells,) distances from the reference and the pose with the least sum of squared distances."""
        bank, embeddings = state.layout_bank, descriptors.embeddings[0]
        assert bank is not None

        def search_poses() -> Tensor:
            max_shift, poses = _build_poses(math.isqrt(int(embeddings.shape[0])), self)
            is_duplicate = state.memory_bank.find_duplicates(descriptors.fingerprints[0], config)[bank.image_indices]
            similarities = pool_layout_cells(embeddings, self.grid_size, max_shift) @ bank.cells
            by_shift = (1 - similarities - is_duplicate * EXCLUDED_OFFSET).flatten(0, 1)
            by_pose = by_shift[torch.from_numpy(poses).to(by_shift.device)].flatten(1)
            return by_pose.index_select(1, by_pose.square().sum(0).argmin()[None])[:, 0]

        return descriptors.get_comparison(bank, search_poses)


@lru_cache(maxsize=8)
def _build_poses(size: int, term: RegisteredLayoutTerm) -> tuple[int, np.ndarray]:
    """Return the largest shift of any cell, in patches, and (cells, poses) indices into the flat (cells, shifts)."""
    cell_size, max_translation = compute_cell_size(size, term.grid_size), round(term.max_shift_fraction * size)
    coordinates = (np.arange(size // cell_size) + 0.5) * cell_size - size / 2
    centers = (coordinates[None] + 1j * coordinates[:, None]).ravel()
    translations = range(-max_translation, max_translation + 1)
    poses = product(np.radians([0, -term.max_degrees, term.max_degrees]), translations, translations)
    shifts = np.stack([centers * (np.exp(1j * angle) - 1) + x + 1j * y for angle, x, y in poses], 1).round()
    max_shift = int(np.abs([shifts.real, shifts.imag]).max())
    shift_count = 2 * max_shift + 1
    indices = ((shifts.imag + max_shift) * shift_count + shifts.real + max_shift).astype(np.int64)
    return max_shift, indices + np.arange(len(centers))[:, None] * shift_count**2


TERM = RegisteredLayoutTerm
