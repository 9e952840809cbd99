"""The memory bank: patch descriptors of a part's normal images. A patch that is far from all of them is anomalous."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize

from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors

EXCLUDED_DISTANCE = 1e3  # The distance to a reference that must not be matched.
_ROWS_PER_BLOCK = 2048  # Keeps a block of similarities in the processor's cache.


@dataclass(frozen=True, eq=False)
class MemoryBank:
    """Attributes:
    embeddings: (M, d) descriptors, of unit length.
    image_indices: (M,), the reference image of each row.
    fingerprints: (W, P), of the reference images' views.
    fingerprint_image_indices: (W,), the reference image of each fingerprint.
    whitening: (d, d), which `embeddings` include. Only a model of format 1 or 2 has it.
    num_neighbors: In such a model, a distance is the mean over this many nearest rows.
    """

    embeddings: Tensor
    image_indices: Tensor
    fingerprints: Tensor
    fingerprint_image_indices: Tensor
    whitening: Tensor | None = None
    num_neighbors: int = 1

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> MemoryBank:
        return cls(
            embeddings=tensors["embeddings"].float(),
            image_indices=tensors["image_indices"].long(),
            fingerprints=tensors["fingerprints"].float(),
            fingerprint_image_indices=tensors["fingerprint_image_indices"].long(),
            whitening=tensors["whitening"].float() if "whitening" in tensors else None,
            num_neighbors=int(tensors["num_neighbors"]),
        )

    def to_tensors(self) -> dict[str, Tensor]:
        return {
            "embeddings": self.embeddings.half(),
            "image_indices": self.image_indices.int(),
            "fingerprints": self.fingerprints.byte(),
            "fingerprint_image_indices": self.fingerprint_image_indices.int(),
            "num_neighbors": torch.tensor(self.num_neighbors),
        } | ({} if self.whitening is None else {"whitening": self.whitening.half()})

    def to(self, device: torch.device) -> MemoryBank:
        tensors = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def restore_descriptors(self) -> Tensor:
        """Return the (M, d) descriptors as they were before whitening."""
        return self.embeddings if self.whitening is None else normalize(self.embeddings @ self.whitening.inverse())

    def find_duplicates(self, fingerprint: Tensor, config: DescriptorConfig) -> Tensor:
        """Return (W,), by image index: 1 for a reference image that has a view with this `fingerprint`, else 0."""
        matches = ((self.fingerprints - fingerprint.float()).abs().mean(1) < config.duplicate_tolerance).float()
        return torch.zeros_like(matches).scatter_add(0, self.fingerprint_image_indices, matches).clamp(max=1)

    def compute_distances(self, descriptors: PatchDescriptors, config: DescriptorConfig) -> Tensor:
        """Return (V, N) cosine distances. An image is never its own reference: with no other, they are very large."""

        def search_views() -> Tensor:
            blocks = self.embeddings.split(_ROWS_PER_BLOCK)
            views = zip(descriptors.embeddings, descriptors.fingerprints, strict=True)
            return torch.stack([self._search_view(*view, blocks, config) for view in views])

        return descriptors.get_comparison(self, search_views)

    def _search_view(
        self, embeddings: Tensor, fingerprint: Tensor, blocks: tuple[Tensor, ...], config: DescriptorConfig
    ) -> Tensor:
        assert self.whitening is not None
        offsets = self.find_duplicates(fingerprint, config)[self.image_indices] * -EXCLUDED_DISTANCE
        queries = normalize(compute_similarities(embeddings.float(), self.whitening.T), dim=1)
        candidates = [
            _select_top_k(compute_similarities(queries, block, block_offsets), self.num_neighbors)
            for block, block_offsets in zip(blocks, offsets.split(_ROWS_PER_BLOCK), strict=True)
        ]
        return 1 - _select_top_k(torch.cat(candidates, 1), self.num_neighbors).mean(1)


def compute_similarities(queries: Tensor, keys: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Return `queries @ keys.T + offsets`. As a convolution it runs in oneDNN, on AMD twice as fast as MKL."""
    if not queries.is_cpu:  # cuDNN would round to TF32.
        return queries @ keys.T + (0 if offsets is None else offsets)
    return conv2d(queries[None, :, None].permute(0, 3, 1, 2), keys[..., None, None], offsets)[0, :, :, 0].T


def _select_top_k(values: Tensor, count: int) -> Tensor:
    return values.amax(1, keepdim=True) if count == 1 else values.topk(min(count, int(values.shape[1])), 1).values
