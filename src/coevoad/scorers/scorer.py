"""The interface of all scorers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize

from coevoad.encoders.features import Features
from coevoad.encoders.text import CachedTextEncoder
from coevoad.frozen_config import FrozenConfig
from coevoad.preprocessing.edges import EdgeConfig
from coevoad.rules.rule import Role
from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.outputs import PromptLogits, ScoreBatch, ViewOutputs
from coevoad.scorers.proposals import CropConfig
from coevoad.scorers.term import Term, TermConfigs

# The weights that are measured on normal images. They don't change what `Scorer.encode_views` makes of an image.
MEAN_WEIGHT_NAMES = ("mean_embedding", "mean_crop_embedding")


class ScorerConfig(FrozenConfig, ABC):
    """Other packages ask this configuration what a scorer can do, and never for its type.

    Attributes:
        terms: The summands of the score, by name.
        descriptors: None if the scorer can't be adapted.
        crops: None if the scorer takes no crops, and so can't classify regions by prompts.
        defect_classes: The names of the channels of `ViewOutputs.class_logits`.
    """

    terms: TermConfigs = Field(default_factory=dict)
    descriptors: DescriptorConfig | None = None
    crops: CropConfig | None = None
    defect_classes: tuple[str, ...] = ()

    @abstractmethod
    def create_scorer(self) -> Scorer:
        """Return a scorer with untrained weights."""

    def get_term[TermType: Term](self, term_class: type[TermType]) -> TermType:
        """Return the configured term of this class, or else one with the default configuration."""
        return next((term for term in self.terms.values() if isinstance(term, term_class)), None) or term_class()


class Scorer(nn.Module, ABC):
    """Scores B views under a pair of prompts, by the abnormal prompt's logits less the normal prompt's.

    A prompt's logits don't depend on its partner, so N + N prompts give all N x N pairs. A `prompt` is (slots, C),
    and a `valid_mask` is (B, 1, H, W) of any size, with 0 where the image is ignored.
    """

    map_size: int

    @abstractmethod
    def encode_views(self, features: Features, pixels: Tensor, edge_config: EdgeConfig) -> ViewOutputs:
        """`pixels` holds the (B, S, S, 3) uint8 views that gave `features`."""

    @abstractmethod
    def pool_patches(self, outputs: ViewOutputs, valid_mask: Tensor | None) -> Tensor:
        """Return the (B,) part of the score's logit that depends on no prompt."""

    @abstractmethod
    def compute_image_logits(self, outputs: ViewOutputs, prompt: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_pixel_logits(self, outputs: ViewOutputs, prompt: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_image_scores(self, pooled_logits: Tensor, logit_difference: Tensor) -> Tensor:
        """Return (B,) scores from 0 to 1 that need no map."""

    @abstractmethod
    def fuse_maps(
        self, outputs: ViewOutputs, image_scores: Tensor, logit_difference: Tensor, valid_mask: Tensor | None, size: int
    ) -> ScoreBatch:
        """Return the final scores, and maps of `size` from the pixel logits' difference."""

    def apply_prompt(self, outputs: ViewOutputs, prompt: Tensor) -> PromptLogits:
        return PromptLogits(self.compute_image_logits(outputs, prompt), self.compute_pixel_logits(outputs, prompt))

    def score_views(
        self,
        outputs: ViewOutputs,
        normal: PromptLogits,
        abnormal: PromptLogits,
        valid_mask: Tensor | None = None,
        map_size: int | None = None,
    ) -> ScoreBatch:
        pooled_logits = self.pool_patches(outputs, valid_mask)
        image_scores = self.compute_image_scores(pooled_logits, abnormal.image_logits - normal.image_logits)
        logit_difference = abnormal.pixel_logits - normal.pixel_logits
        return self.fuse_maps(outputs, image_scores, logit_difference, valid_mask, map_size or self.map_size)

    def embed_prompt(self, text_encoder: CachedTextEncoder, phrases: Sequence[str], role: Role) -> Tensor:
        """Return the (slots, C) prompt, not normalized. Each of several `phrases` has the same weight."""
        slots = torch.stack([text_encoder(phrases, prefix) for prefix in self.get_prompt_prefixes(role)])
        return (slots if len(phrases) == 1 else normalize(slots, dim=-1)).mean(1)

    def get_prompt_prefixes(self, role: Role) -> Sequence[Tensor | None]:
        """Return, for each slot, the learned token embeddings that precede a phrase."""
        return [None]

    def hold_out_category(self, category: str) -> Self:
        """Return a scorer that was not trained on this source category, if the weights include one."""
        return self

    def compute_descriptors(self, features: Features) -> Tensor:
        """Return (B, N, d) of unit length. Only a scorer whose configuration has `descriptors` implements it."""
        raise NotImplementedError

    def embed_image(self, outputs: ViewOutputs) -> Tensor:
        """Return the (C,) embedding by which the quality checks recognize the scene of one image's `outputs`."""
        return outputs.embedding.mean(0)

    def compute_patch_colors(self, pixels: Tensor, patch_count: int) -> Tensor | None:
        """Return (B, `patch_count`, 3), or None if the scorer compares no colors."""
        return None

    def needs_crops(self, outputs: ViewOutputs, valid_mask: Tensor | None) -> bool:
        """Return whether a crop can change the score of the image with these `outputs`."""
        return True

    def apply_few_shot_terms(
        self, outputs: ViewOutputs, descriptors: PatchDescriptors, state: FewShotState, valid_mask: Tensor | None
    ) -> ViewOutputs:
        """Return one image's `outputs` with what `state` adds. It needs `descriptors` in the configuration."""
        raise NotImplementedError

    def suppress_patches(self, outputs: ViewOutputs, patch_mask: Tensor) -> ViewOutputs:
        """Return `outputs` as if the (B, 1, h, w) `patch_mask` showed plain material. It needs `crops`."""
        raise NotImplementedError

    def render_maps(self, logits: Tensor, outputs: ViewOutputs, valid_mask: Tensor | None, size: int) -> Tensor:
        """Return (B, 1, size, size) maps from (B, 1, h, w) patch `logits`. It needs `crops`."""
        raise NotImplementedError
