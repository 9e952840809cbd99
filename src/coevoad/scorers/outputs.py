"""The records that pass between a scorer's steps. Each tensor has one row for each of B views."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from coevoad.preprocessing.batching import TensorBatch


@dataclass(frozen=True)
class ViewOutputs(TensorBatch):
    """What a scorer computes from features before any prompt is applied. A field that it doesn't use is (B, 0).

    Attributes:
        embedding: (B, C), of unit length.
        patch_logits: (B, 1, h, w), each patch's logit of being anomalous.
        class_logits: (B, K, h, w), for each defect class.
        patch_embeddings: (B, layers, N, C), of unit length, for a scorer that compares prompts with patches.
        crop_embedding: (B, C), of the most anomalous region's crop. Without a crop it is the mean normal one.
        crop_mask: (B, 1, h, w), 1 on that region's patches.
        guidance_image: (B, 2, s, s), for the map's filter.
        accepted_logits: (B, examples, h, w), what each example of an acceptable mark took from `patch_logits`.
        wrong_color_mask: (B, 1, h, w) bool, True on patches whose color differs from the references'.
        score_offset: (B,) logits that count for the score and not for the map.
        is_tiled: (B,) bool, True for the views of a tiled image.
    """

    embedding: Tensor
    patch_logits: Tensor
    class_logits: Tensor
    patch_embeddings: Tensor
    crop_embedding: Tensor
    crop_mask: Tensor
    guidance_image: Tensor
    accepted_logits: Tensor
    wrong_color_mask: Tensor
    score_offset: Tensor
    is_tiled: Tensor

    @classmethod
    def create(cls, embedding: Tensor, **tensors: Tensor) -> ViewOutputs:
        empty, zeros = embedding[:, :0], torch.zeros_like(embedding[:, 0])
        defaults = dict.fromkeys(cls.__dataclass_fields__, empty) | {"score_offset": zeros, "is_tiled": zeros > 0}
        return cls(**defaults | {"embedding": embedding} | tensors)

    def drop_maps(self) -> ViewOutputs:
        """Return a small copy with only what `Scorer.compute_image_logits` needs."""
        empty = self.embedding[:, :0]
        return replace(self, **{name: empty for name, tensor in self.get_tensors().items() if tensor.ndim > 2})


@dataclass(frozen=True)
class PromptLogits(TensorBatch):
    """One prompt's logits: (B, c) for the views, and (B, c', h, w) for their patches."""

    image_logits: Tensor
    pixel_logits: Tensor


@dataclass(frozen=True)
class ScoreBatch(TensorBatch):
    """(B,) scores and (B, 1, s, s) maps, all from 0 to 1."""

    scores: Tensor
    maps: Tensor
