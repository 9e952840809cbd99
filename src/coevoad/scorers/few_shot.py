"""The scorer of an adapted model: one pass of one encoder, compared with the part's references."""

import math
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize

from coevoad.encoders.features import Features
from coevoad.scorers.accepted_marks import MarkConfig
from coevoad.scorers.color import ColorConfig
from coevoad.scorers.descriptors import PatchDescriptors
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.linear_probe import LinearProbeConfig, LinearProbeScorer
from coevoad.scorers.map_ops import (
    apply_valid_mask,
    compute_row_medians,
    normalize_tokens,
    reshape_to_grid,
    resize_maps,
)
from coevoad.scorers.outputs import ScoreBatch, ViewOutputs
from coevoad.scorers.reconstruction import Reconstruction, ReconstructionConfig, reconstruct_image
from coevoad.scorers.term import PatchInputs, TermConfigs

_TERMS = {
    "crop_prompt": {"map_weight": 0},
    "defect_head": {},
    "reconstruction_error": {},
    "registered_layout": {},
    "top_patches": {},
}


class FewShotConfig(LinearProbeConfig):
    """Attributes:
    descriptor_layer_count: A descriptor is the mean of this many layers, of which `descriptors` names the last.
    color: None if the colors of some references were not stored.
    prompt_gate: The pooled logit above which a view gets a crop, and the rules count. With None they never do.
    prompt_limit: The rules move a logit by at most this fraction of its height above the gate.
    embedding_stride: A view's embedding is the mean of every such descriptor.
    """

    kind: Literal["few_shot"] = "few_shot"  # type: ignore[assignment]
    terms: TermConfigs = Field(_TERMS, validate_default=True)  # type: ignore[assignment]
    descriptor_layer_count: PositiveInt = 1
    reconstruction: ReconstructionConfig = Field(default_factory=ReconstructionConfig)
    color: ColorConfig | None = Field(default_factory=ColorConfig)
    marks: MarkConfig = Field(default_factory=MarkConfig)
    prompt_gate: float | None = None
    prompt_limit: float = Field(0.5, ge=0, lt=1)
    embedding_stride: PositiveInt = 7

    def create_scorer(self) -> FewShotScorer:
        return FewShotScorer(self)


class FewShotScorer(LinearProbeScorer):
    """A view's embedding is its mean descriptor, and `mean_embedding` that of the references."""

    config: FewShotConfig

    def __init__(self, config: FewShotConfig) -> None:
        super().__init__(config)
        self.mean_embedding = torch.zeros(config.embed_dims[config.descriptors.layer_index])

    def embed_views(self, features: Features) -> Tensor:
        layers = [tokens[:, :: self.config.embedding_stride] for tokens in features.layers]
        return normalize(self.compute_descriptors(replace(features, layers=layers)).mean(1), dim=1)

    def embed_descriptors(self, descriptors: Tensor) -> Tensor:
        """Return what `embed_views` returns for the views with these (V, N, d) `descriptors`."""
        return normalize(descriptors[:, :: self.config.embedding_stride].float().mean(1), dim=1)

    def embed_image(self, outputs: ViewOutputs) -> Tensor:
        """Only the first view is encoded whatever the background."""
        return outputs.embedding[0]

    def compute_descriptors(self, features: Features) -> Tensor:
        (mean, std), end = self.descriptor_norm, self.config.descriptors.layer_index + 1
        layers = [
            normalize_tokens(tokens) for tokens in features.layers[end - self.config.descriptor_layer_count : end]
        ]
        return normalize(torch.addcmul(-mean / std, sum(layers[1:], layers[0]), 1 / (len(layers) * std)), dim=-1)

    def compute_patch_colors(self, pixels: Tensor, patch_count: int) -> Tensor | None:
        return self.config.color.compute_colors(pixels, math.isqrt(patch_count)) if self.config.color else None

    def reconstruct_image(self, descriptors: PatchDescriptors, state: FewShotState) -> Reconstruction:
        return reconstruct_image(descriptors, state.memory_bank, self.config.descriptors, self.config.reconstruction)

    def apply_few_shot_terms(
        self, outputs: ViewOutputs, descriptors: PatchDescriptors, state: FewShotState, valid_mask: Tensor | None
    ) -> ViewOutputs:
        reconstruction, grid_size = self.reconstruct_image(descriptors, state), get_patch_grid_size(descriptors)
        logits = resize_maps(outputs.patch_logits, grid_size)
        outputs = replace(outputs, patch_logits=logits, crop_mask=torch.zeros_like(logits))
        outputs = self.sum_patch_terms(
            PatchInputs(outputs, descriptors, state, self.config.descriptors, reconstruction)
        )
        is_compared = apply_valid_mask(torch.ones_like(outputs.patch_logits), valid_mask) > 0
        if state.mark_residuals is not None:
            residuals = reconstruction.compute_residuals(descriptors.embeddings, state.memory_bank)
            logits = outputs.patch_logits.flatten(1)
            weights = self.config.marks.compute_weights(logits) * is_compared.flatten(1)
            discounts = reshape_to_grid(self.config.marks.compute_discounts(residuals, weights, state))
            accepted_logits = discounts * (logits - compute_row_medians(logits)).clamp(min=0).view_as(is_compared)
            patch_logits = outputs.patch_logits - accepted_logits.sum(1, keepdim=True)
            outputs = replace(outputs, patch_logits=patch_logits, accepted_logits=accepted_logits)
            nearby_discounts = max_pool2d(discounts.amax(1, keepdim=True), 3, 1, 1)
            is_compared = is_compared & (nearby_discounts < self.config.marks.min_color_discount)
        if state.color_limit is None:
            return outputs
        assert self.config.color is not None
        distances = self.compute_color_distances(descriptors, state) * is_compared
        has_wrong_color = self.config.color.pool_distances(distances) > state.color_limit
        return replace(outputs, wrong_color_mask=(distances > state.color_limit) & has_wrong_color.view(-1, 1, 1, 1))

    def fuse_maps(
        self, outputs: ViewOutputs, image_scores: Tensor, logit_difference: Tensor, valid_mask: Tensor | None, size: int
    ) -> ScoreBatch:
        scored = super().fuse_maps(outputs, image_scores, logit_difference, valid_mask, size)
        if self.config.color is None or outputs.wrong_color_mask.ndim == 2:
            return scored
        floor = self.config.color.map_level * resize_maps(outputs.wrong_color_mask.float(), size)
        return replace(scored, maps=torch.maximum(scored.maps, apply_valid_mask(floor, valid_mask)))

    def suppress_patches(self, outputs: ViewOutputs, patch_mask: Tensor) -> ViewOutputs:
        outputs, color_mask = super().suppress_patches(outputs, patch_mask), outputs.wrong_color_mask
        return replace(outputs, wrong_color_mask=color_mask & ~patch_mask) if color_mask.any() else outputs

    def compute_color_distances(self, descriptors: PatchDescriptors, state: FewShotState) -> Tensor:
        """Return (V, 1, h, w)."""
        assert self.config.color is not None and descriptors.colors is not None and state.row_colors is not None
        neighbor_colors = state.row_colors[self.reconstruct_image(descriptors, state).indices]
        return reshape_to_grid(self.config.color.compute_distances(descriptors.colors, neighbor_colors)[..., None])

    def needs_crops(self, outputs: ViewOutputs, valid_mask: Tensor | None) -> bool:
        if (gate := self.config.prompt_gate) is None:
            return False
        # A trace can't branch on a tensor's value.
        return torch.compiler.is_exporting() or bool(self.pool_patches(outputs, valid_mask).max() > gate)

    def compute_image_scores(self, pooled_logits: Tensor, logit_difference: Tensor) -> Tensor:
        """The rules' effect grows from 0 at the gate, so no score jumps there, and none crosses it."""
        gate = self.config.prompt_gate
        limit = 0 * pooled_logits if gate is None else self.config.prompt_limit * (pooled_logits - gate).clamp(min=0)
        return super().compute_image_scores(pooled_logits, logit_difference.flatten().minimum(limit).maximum(-limit))


def get_patch_grid_size(descriptors: PatchDescriptors) -> int:
    return math.isqrt(int(descriptors.embeddings.shape[1]))
