"""The default scorer: linear heads on frozen patch features, and a sum of named terms."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from coevoad.encoders.features import Features
from coevoad.preprocessing.edges import EdgeConfig
from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.map_filters import GuidedFilter, MapFilter, compute_guidance_image
from coevoad.scorers.map_ops import apply_valid_mask, normalize_tokens, reshape_to_grid, resize_maps
from coevoad.scorers.outputs import ScoreBatch, ViewOutputs
from coevoad.scorers.proposals import CropConfig
from coevoad.scorers.scorer import Scorer, ScorerConfig
from coevoad.scorers.term import PatchInputs, PoolingInputs, PromptInputs, Stage, Term, TermConfigs

_TERMS = ("crop_prompt", "image_prompt", "isolated_peak", "median_logit", "pooled_patches", "text_guidance")


class LinearProbeConfig(ScorerConfig):
    kind: Literal["linear_probe"] = "linear_probe"
    terms: TermConfigs = Field({name: {} for name in _TERMS}, validate_default=True)  # type: ignore[assignment]
    descriptors: DescriptorConfig
    crops: CropConfig | None = Field(default_factory=CropConfig)
    embed_dims: tuple[PositiveInt, ...]  # Of each layer that is read, encoder after encoder.
    projection_dim: PositiveInt
    held_out_categories: tuple[str, ...]  # The source categories that each have a head fitted without them.
    masked_logit: float = -40.0
    temperature: PositiveFloat = 2.0  # Divides logits, so that scores and maps fill 0 to 1. It changes no ranking.
    map_filter: MapFilter = Field(default_factory=GuidedFilter)
    map_size: PositiveInt = 112

    def create_scorer(self) -> LinearProbeScorer:
        return LinearProbeScorer(self)


class LinearProbeScorer(Scorer):
    """Heads are linear in the concatenated layers, with the bias last.

    Attributes:
        heads: Row 0 was fitted on the whole source, and each later row without one of `held_out_categories`.
        class_heads: One row for each defect class.
        text_to_class_projection: (classes, C), from a prompt to the classes that it names.
        descriptor_norm: (2, d), the mean and the standard deviation that descriptors are measured from.
        mean_embedding: (C,), of normal views.
        mean_crop_embedding: (C,), of the most anomalous regions of normal views.
    """

    heads: Tensor
    class_heads: Tensor
    text_to_class_projection: Tensor
    descriptor_norm: Tensor
    mean_embedding: Tensor
    mean_crop_embedding: Tensor

    def __init__(self, config: LinearProbeConfig) -> None:
        super().__init__()
        self.config, self.map_size, self._head_index = config, config.map_size, 0
        input_dim, class_count = sum(config.embed_dims) + 1, len(config.defect_classes)
        descriptor_dim = config.embed_dims[config.descriptors.layer_index]
        self.register_buffer("heads", torch.zeros(1 + len(config.held_out_categories), input_dim))
        self.register_buffer("class_heads", torch.zeros(class_count, input_dim))
        self.register_buffer("text_to_class_projection", torch.zeros(class_count, config.projection_dim))
        self.register_buffer("descriptor_norm", torch.arange(2.0)[:, None].repeat(1, descriptor_dim))
        self.register_buffer("mean_embedding", torch.zeros(config.projection_dim))
        self.register_buffer("mean_crop_embedding", torch.zeros(config.projection_dim), persistent=bool(config.crops))

    def hold_out_category(self, category: str) -> Self:
        scorer, categories = copy.copy(self), self.config.held_out_categories
        scorer._head_index = categories.index(category) + 1 if category in categories else 0
        return scorer

    def encode_views(self, features: Features, pixels: Tensor, edge_config: EdgeConfig) -> ViewOutputs:
        heads = torch.cat([self.heads[self._head_index][None], self.class_heads])
        *weights, bias = heads.split([*self.config.embed_dims, 1], 1)
        layers = zip(features.layers, weights, strict=True)
        planes = [reshape_to_grid(normalize_tokens(tokens) @ weight.T) for tokens, weight in layers]
        grid_size = max(int(plane.shape[-1]) for plane in planes)
        logits = sum((resize_maps(plane, grid_size) for plane in planes), bias[..., None])
        patch_logits, class_logits = logits.split([1, len(self.class_heads)], 1)
        return ViewOutputs.create(
            self.embed_views(features),
            patch_logits=patch_logits,
            class_logits=class_logits,
            crop_embedding=self.mean_crop_embedding.expand(len(pixels), -1),
            crop_mask=torch.zeros_like(patch_logits),
            guidance_image=compute_guidance_image(pixels, edge_config),
        )

    def embed_views(self, features: Features) -> Tensor:
        return normalize(features.embedding, dim=-1)

    def compute_descriptors(self, features: Features) -> Tensor:
        (mean, std), tokens = self.descriptor_norm, features.layers[self.config.descriptors.layer_index]
        return normalize((normalize_tokens(tokens) - mean) / std, dim=-1)

    def apply_few_shot_terms(
        self, outputs: ViewOutputs, descriptors: PatchDescriptors, state: FewShotState, valid_mask: Tensor | None
    ) -> ViewOutputs:
        return self.sum_patch_terms(PatchInputs(outputs, descriptors, state, self.config.descriptors))

    def sum_patch_terms(self, inputs: PatchInputs) -> ViewOutputs:
        outputs, terms = inputs.outputs, self._list_terms("patches")
        logits = _sum_maps(outputs.patch_logits, (term.compute_map(inputs) for term in terms))
        for term in self._list_terms("floors"):
            if (floor := term.compute_map(inputs)) is not None:
                logits = torch.maximum(logits, resize_maps(floor, int(logits.shape[-1])))
        score_offset = _sum_scores(outputs.score_offset, (term.compute_score(inputs) for term in terms))
        return replace(outputs, patch_logits=logits, score_offset=score_offset)

    def pool_patches(self, outputs: ViewOutputs, valid_mask: Tensor | None) -> Tensor:
        logits = apply_valid_mask(outputs.patch_logits, valid_mask, self.config.masked_logit).flatten(1)
        inputs = PoolingInputs(outputs, logits, self.config.masked_logit)
        return _sum_scores(outputs.score_offset, (term.compute_score(inputs) for term in self._list_terms("pooling")))

    def compute_image_logits(self, outputs: ViewOutputs, prompt: Tensor) -> Tensor:
        inputs, zeros = self._create_prompt_inputs(outputs, prompt), torch.zeros_like(outputs.score_offset)
        return _sum_scores(zeros, (term.compute_score(inputs) for term in self._list_terms("prompt")))[:, None]

    def compute_pixel_logits(self, outputs: ViewOutputs, prompt: Tensor) -> Tensor:
        inputs, zeros = self._create_prompt_inputs(outputs, prompt), torch.zeros_like(outputs.patch_logits)
        return _sum_maps(zeros, (term.compute_map(inputs) for term in self._list_terms("prompt")))

    def compute_image_scores(self, pooled_logits: Tensor, logit_difference: Tensor) -> Tensor:
        return ((pooled_logits + logit_difference.flatten()) / self.config.temperature).sigmoid()

    def fuse_maps(
        self, outputs: ViewOutputs, image_scores: Tensor, logit_difference: Tensor, valid_mask: Tensor | None, size: int
    ) -> ScoreBatch:
        maps = self.render_maps(outputs.patch_logits + logit_difference, outputs, valid_mask, size)
        return ScoreBatch(image_scores, maps)

    def render_maps(self, logits: Tensor, outputs: ViewOutputs, valid_mask: Tensor | None, size: int) -> Tensor:
        upsampled = self.config.map_filter.upsample_logits(logits, outputs.guidance_image, size)
        return apply_valid_mask((upsampled / self.config.temperature).sigmoid(), valid_mask)

    def suppress_patches(self, outputs: ViewOutputs, patch_mask: Tensor) -> ViewOutputs:
        """A view's embedding also shows the masked patches, so it is replaced by the mean."""
        medians = outputs.patch_logits.flatten(1).median(1).values[:, None, None, None]
        is_changed = patch_mask.flatten(1).any(1)
        return replace(
            outputs,
            patch_logits=torch.where(patch_mask, torch.minimum(outputs.patch_logits, medians), outputs.patch_logits),
            embedding=torch.where(is_changed[:, None], self.mean_embedding, outputs.embedding),
            score_offset=torch.where(is_changed, outputs.score_offset.clamp(max=0), outputs.score_offset),
        )

    def _list_terms(self, stage: Stage) -> list[Term]:
        return [term for term in self.config.terms.values() if term.stage == stage]

    def _create_prompt_inputs(self, outputs: ViewOutputs, prompt: Tensor) -> PromptInputs:
        weights = dict(self.named_buffers(remove_duplicate=False))
        return PromptInputs(outputs, normalize(prompt, dim=-1).flatten(), weights)


def _sum_scores(start: Tensor, scores: Iterable[Tensor | None]) -> Tensor:
    return sum((score for score in scores if score is not None), start)


def _sum_maps(start: Tensor, maps: Iterable[Tensor | None]) -> Tensor:
    return sum((resize_maps(plane, int(start.shape[-1])) for plane in maps if plane is not None), start)
