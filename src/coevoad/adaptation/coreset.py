"""Builds a memory bank of bounded size."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from coevoad.adaptation.samples import PatchRows
from coevoad.scorers.memory_bank import MemoryBank, compute_similarities

_MAX_CANDIDATES = 100_000
# Between these sizes, the bank keeps this fraction of the patches, so that it grows with the references.
_MIN_BANK_SIZE, _MAX_BANK_SIZE, _BANK_FRACTION = 6144, 12_288, 1 / 3
_MAX_BATCH_SIZE, _ROWS_PER_BLOCK = 256, 8192


def build_memory_bank(patches: Iterable[PatchRows], fingerprints: Sequence[Tensor]) -> tuple[MemoryBank, PatchRows]:
    """Each image has an item in both `patches` and the (V, P) `fingerprints`. Return the bank, and its rows."""
    quota = max(_MAX_CANDIDATES // len(fingerprints), 1)
    rows_by_image = [rows.select_rows(sample_coreset(rows.embeddings, quota).tolist()) for rows in patches]
    candidates, image_indices = PatchRows.concatenate(rows_by_image), torch.arange(len(rows_by_image))
    size = min(
        max(round(_BANK_FRACTION * len(candidates.logits) / _MAX_BATCH_SIZE) * _MAX_BATCH_SIZE, _MIN_BANK_SIZE),
        _MAX_BANK_SIZE,
    )
    selected = sample_coreset(candidates.embeddings, size)
    rows, row_counts = candidates.select_rows(selected.tolist()), [len(rows.logits) for rows in rows_by_image]
    bank = MemoryBank(
        embeddings=rows.embeddings.half().float(),  # Rounded as it is stored.
        image_indices=image_indices.repeat_interleave(torch.tensor(row_counts))[selected],
        fingerprints=torch.cat(list(fingerprints)).float(),
        fingerprint_image_indices=image_indices.repeat_interleave(torch.tensor([*map(len, fingerprints)])),
    )
    return bank, rows


def sample_coreset(embeddings: Tensor, sample_count: int) -> Tensor:
    """Return `sample_count` row indices, sampled in batches with weight (cosine distance to the coreset) ** 3."""
    if len(embeddings) <= sample_count:
        return torch.arange(len(embeddings))
    distances, generator = torch.ones(len(embeddings)), torch.Generator().manual_seed(0)
    batches, is_available = [], torch.ones(len(embeddings), dtype=torch.bool)
    for batch_size in map(len, torch.arange(sample_count).split(min(max(sample_count // 4, 1), _MAX_BATCH_SIZE))):
        weights = distances.clamp(min=1e-4) ** 3
        weights[~is_available] = 0
        batches.append(torch.multinomial(weights, batch_size, generator=generator))
        is_available[batches[-1]] = False
        blocks, batch = embeddings[is_available].split(_ROWS_PER_BLOCK), embeddings[batches[-1]]
        similarities = torch.cat([compute_similarities(block, batch).amax(1) for block in blocks])
        distances[is_available] = torch.minimum(distances[is_available], 1 - similarities)
    return torch.cat(batches)
