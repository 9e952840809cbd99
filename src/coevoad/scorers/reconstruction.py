"""Reconstructs each patch descriptor from its nearest neighbors in the memory bank."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from coevoad.frozen_config import FrozenConfig
from coevoad.preprocessing.batching import TensorBatch
from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.memory_bank import MemoryBank, compute_similarities

EXCLUDED_OFFSET = -4.0  # Puts a row's cosine similarity below that of every row that is not excluded.
_GROUP_SIZE = 16


class ReconstructionConfig(FrozenConfig):
    num_neighbors: PositiveInt = 8
    ridge: PositiveFloat = 0.01  # A fraction of the neighbors' summed squared distances.


@dataclass(frozen=True)
class Reconstruction(TensorBatch):
    """Of N patches in each of V views.

    Attributes:
        indices: (V, N, k), the rows of the memory bank that are nearest.
        weights: (V, N, k), the affine combination of those rows that is nearest.
        errors: (V, N), the Euclidean distance from that combination.
    """

    indices: Tensor
    weights: Tensor
    errors: Tensor

    def compute_residuals(self, embeddings: Tensor, bank: MemoryBank) -> Tensor:
        """Return the (V, N, d) `embeddings` less their reconstructions."""
        views = zip(self.weights, self.indices, strict=True)
        return embeddings - torch.stack([(weights[:, None] @ bank.embeddings[rows])[:, 0] for weights, rows in views])


def reconstruct_image(
    descriptors: PatchDescriptors, bank: MemoryBank, descriptor_config: DescriptorConfig, config: ReconstructionConfig
) -> Reconstruction:
    """An image is reconstructed from its own rows only if the bank has no others."""

    def reconstruct_views() -> Reconstruction:
        views: list[Reconstruction] = []
        for embeddings, fingerprint in zip(descriptors.embeddings, descriptors.fingerprints, strict=True):
            if len(views) in descriptors.skipped_views:
                views.append(views[0])
                continue
            is_duplicate = bank.find_duplicates(fingerprint, descriptor_config)[bank.image_indices]
            views.append(reconstruct_patches(embeddings.float(), bank, is_duplicate * EXCLUDED_OFFSET, config))
        return Reconstruction.concatenate(views)

    return descriptors.get_comparison(bank, reconstruct_views)


def reconstruct_patches(
    embeddings: Tensor, bank: MemoryBank, offsets: Tensor, config: ReconstructionConfig
) -> Reconstruction:
    """Reconstruct (N, d) `embeddings` as one view. The (M,) `offsets` are added to the rows' similarities."""
    count = min(config.num_neighbors, len(bank.embeddings))
    indices = _find_top_k(compute_similarities(embeddings, bank.embeddings, offsets), count)
    differences = bank.embeddings.index_select(0, indices.flatten()).unflatten(0, (-1, count)) - embeddings[:, None]
    gram, identity = differences @ differences.mT, torch.eye(count, device=embeddings.device)
    ridge = config.ridge * (gram * identity).sum((1, 2), keepdim=True) + 1e-9
    weights = _solve_for_ones(gram / ridge + identity)
    weights = weights / weights.sum(1, keepdim=True)
    squared_errors = ((gram * weights[:, None]).sum(2) * weights).sum(1)
    return Reconstruction(indices[None], weights[None], squared_errors.clamp(min=0).sqrt()[None])


def _find_top_k(values: Tensor, count: int) -> Tensor:
    """Return `values.topk(count, 1).indices`. It is faster to search only the groups with the highest maxima."""
    group_count, remainder = divmod(int(values.shape[1]), _GROUP_SIZE)
    if remainder or group_count < count:
        return values.topk(count, 1).indices
    groups = values.unflatten(1, (_GROUP_SIZE, group_count)).amax(1).topk(count, 1).indices
    candidates = (groups[:, None] + group_count * torch.arange(_GROUP_SIZE, device=values.device)[:, None]).flatten(1)
    return candidates.gather(1, values.gather(1, candidates).topk(count, 1).indices)


def _solve_for_ones(matrices: Tensor) -> Tensor:
    """Solve (N, k, k) positive definite systems for a right side of ones. ONNX has no operator for it."""
    size = int(matrices.shape[1])
    system, identity = torch.cat([matrices, torch.ones_like(matrices[..., :1])], 2), torch.eye(size).to(matrices.device)
    for index in range(size):  # Gauss-Jordan elimination.
        pivot_row = system[:, index, None] / system[:, index, index, None, None]
        system = system - (system[:, :, index, None] - identity[:, index, None]) * pivot_row
    return system[..., -1]
