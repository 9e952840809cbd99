"""The paper's scorer: learned prompts that attend to projected patches, and an image head."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import normalize

from coevoad.encoders.features import Features
from coevoad.preprocessing.edges import EdgeConfig
from coevoad.rules.rule import ROLES, Role
from coevoad.scorers.map_ops import apply_valid_mask, average_top_k, blur_maps
from coevoad.scorers.outputs import ScoreBatch, ViewOutputs
from coevoad.scorers.scorer import Scorer, ScorerConfig


class PromptBankConfig(ScorerConfig):
    """The paper fixes how its score is fused, so this scorer has no configurable `terms`."""

    kind: Literal["prompt_bank"] = "prompt_bank"
    descriptors: None = None
    crops: None = None
    map_size: PositiveInt
    layer_count: PositiveInt
    patch_dim: PositiveInt
    token_dim: PositiveInt
    projection_dim: PositiveInt
    slot_count: PositiveInt = 3
    context_token_count: PositiveInt = 5
    state_token_count: PositiveInt = 5
    num_heads: PositiveInt = 4
    fusion_dim: PositiveInt = 512
    # The paper's 2,000 pixels and sigma 8, both at 518 px, as fractions that hold at any size.
    top_pixel_fraction: float = 2000 / 518**2
    blur_fraction: float = 8 / 518
    score_slope: PositiveFloat = 3.0  # Of the curve that maps the fused score to 0 to 1.
    phase: Literal[1, 2] = 1

    def create_scorer(self) -> PromptBankScorer:
        return PromptBankScorer(self)


class ImageFusion(nn.Module):
    """The second phase's image head: attention-pooled patches of all layers, added to the pooled embedding."""

    def __init__(self, config: PromptBankConfig) -> None:
        super().__init__()
        self.layer_projection = _create_linear(config.layer_count * config.patch_dim, config.fusion_dim)
        self.attention = _create_linear(config.fusion_dim, 1)
        self.patch_projection = _create_linear(config.fusion_dim, config.projection_dim)
        self.output_projection = _create_linear(config.projection_dim, config.projection_dim)

    def forward(self, layers: Sequence[Tensor], embedding: Tensor) -> Tensor:
        # All layers are affine, so patches are pooled first, and `layer_projection` runs once for each view.
        directions = (self.attention.weight @ self.layer_projection.weight).flatten().chunk(len(layers))
        logits = torch.stack([tokens @ direction for tokens, direction in zip(layers, directions, strict=True)]).sum(0)
        weights = logits.softmax(1)[:, None]
        pooled = self.layer_projection(torch.cat([(weights @ tokens)[:, 0] for tokens in layers], 1))
        return self.output_projection(embedding + self.patch_projection(pooled))


class PromptBankScorer(Scorer):
    """`source_range` is (2, 2): the lowest and highest image score on the source, and the same for the map's peak."""

    source_range: Tensor

    def __init__(self, config: PromptBankConfig) -> None:
        super().__init__()
        self.config, self.phase, self.map_size = config, config.phase, config.map_size
        slot_count, token_dim, projection_dim = config.slot_count, config.token_dim, config.projection_dim
        self.context = nn.Parameter(0.02 * torch.randn(slot_count, config.context_token_count, token_dim))
        means = torch.tensor([0.5, -0.5]).view(2, 1, 1, 1)
        self.state = nn.Parameter(means + 0.02 * torch.randn(2, slot_count, config.state_token_count, token_dim))
        self.projections = nn.ModuleList(
            _create_linear(config.patch_dim, projection_dim, bias=False) for _ in range(config.layer_count)
        )
        self.query = nn.Linear(projection_dim, projection_dim)
        self.classifier = _create_linear(projection_dim, projection_dim)
        self.fusion = ImageFusion(config)
        self.pixel_temperature = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.image_temperature = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.register_buffer("source_range", torch.tensor([[0.0, 1.0], [0.0, 1.0]]))

    def get_prompt_prefixes(self, role: Role) -> Sequence[Tensor]:
        return torch.cat([self.context, self.state[ROLES.index(role)]], 1).unbind()

    def embed_images(self, features: Features) -> Tensor:
        """Return (B, C) of unit length."""
        embedding = features.embedding if self.phase == 1 else self.fusion(features.layers, features.embedding)
        return normalize(embedding, dim=-1)

    def embed_patches(self, features: Features) -> Tensor:
        """Return (B, layers, N, C) of unit length."""
        layers = [project(tokens) for project, tokens in zip(self.projections, features.layers, strict=True)]
        return normalize(torch.stack(layers, 1), dim=-1)

    def encode_views(self, features: Features, pixels: Tensor, edge_config: EdgeConfig) -> ViewOutputs:
        return ViewOutputs.create(self.embed_images(features), patch_embeddings=self.embed_patches(features))

    def pool_patches(self, outputs: ViewOutputs, valid_mask: Tensor | None) -> Tensor:
        return outputs.score_offset

    def compute_image_logits(self, outputs: ViewOutputs, prompt: Tensor) -> Tensor:
        """`prompt` may also be (B, slots, C), with one for each view."""
        text = normalize(self.classifier(normalize(prompt, dim=-1)), dim=-1)
        return self.image_temperature.exp() * (outputs.embedding[:, None] * text).sum(-1)

    def compute_pixel_logits(self, outputs: ViewOutputs, prompt: Tensor) -> Tensor:
        """Return (B, layers * slots, h, w)."""
        patches, num_heads = outputs.patch_embeddings, self.config.num_heads
        text = normalize(prompt, dim=-1).expand(len(patches), -1, -1)[:, None]
        head_dim = text.shape[-1] // num_heads
        # Each head's query is padded with zeros to the full width, so that the patches are never copied or split.
        head_masks = torch.eye(num_heads, device=text.device).repeat_interleave(head_dim, 1)
        queries = (self.query(text)[..., None, :] * head_masks).flatten(2, 3)
        attention = (patches @ queries.mT / math.sqrt(head_dim)).mT.softmax(-1)
        attended = ((attention @ patches).unflatten(2, (-1, num_heads)) * head_masks).sum(3)
        logits = self.pixel_temperature.exp() * (patches @ normalize(text + attended, dim=-1).mT)
        grid_size = math.isqrt(int(patches.shape[2]))
        return logits.mT.flatten(1, 2).unflatten(2, (grid_size, grid_size))

    def compute_image_scores(self, pooled_logits: Tensor, logit_difference: Tensor) -> Tensor:
        return logit_difference.sigmoid().mean(1)

    def upsample_logits(self, logits: Tensor, size: int) -> Tensor:
        return functional.interpolate(logits, (size, size), mode="bilinear", align_corners=True)

    def compute_raw_maps(self, logit_difference: Tensor, valid_mask: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
        """Return the unsmoothed (B, 1, size, size) maps, and their (B,) peaks."""
        maps = self.upsample_logits(logit_difference, size).sigmoid().mean(1, keepdim=True)
        maps = apply_valid_mask(maps, valid_mask)
        return maps, average_top_k(maps, max(round(self.config.top_pixel_fraction * size**2), 1))

    def fuse_maps(
        self, outputs: ViewOutputs, image_scores: Tensor, logit_difference: Tensor, valid_mask: Tensor | None, size: int
    ) -> ScoreBatch:
        maps, peaks = self.compute_raw_maps(logit_difference, valid_mask, size)
        lowest, highest = self.source_range.unbind(1)
        fused = ((torch.stack([image_scores, peaks], 1) - lowest) / (highest - lowest).clamp(min=1e-3)).mean(1)
        # A target may leave the source's range. The arctangent keeps the order, where clipping would create ties.
        scores = 0.5 + torch.atan(self.config.score_slope * (fused - 0.5)) / math.pi
        return ScoreBatch(scores, apply_valid_mask(blur_maps(maps, self.config.blur_fraction * size), valid_mask))


def _create_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
