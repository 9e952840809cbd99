"""Proposes each view's most anomalous region, whose crop is compared with the prompts."""

from dataclasses import dataclass

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from coevoad.frozen_config import FrozenConfig
from coevoad.scorers.map_ops import apply_valid_mask

MASKED_LOGIT = -1e4  # The logit of a patch that must not be proposed.


class CropConfig(FrozenConfig):
    size_fraction: float = Field(0.25, gt=0, le=1)  # Of the view's size.
    min_size: PositiveInt = 8  # In pixels of the image.
    # Crops are centered on a grid of this size, so that peaks on neighboring patches share one.
    grid_size: PositiveInt = 16
    max_views: PositiveInt = 4  # Only this many views of a tiled image get a crop.


@dataclass(frozen=True)
class RegionProposals:
    """K regions of one image.

    Attributes:
        view_indices: (K,).
        centers: (K, 2), x and y as fractions of the view.
        size_fraction: The crops' size, as a fraction of the view's.
        patch_masks: (K, h, w) bool, the patches that each region stands for.
    """

    view_indices: Tensor
    centers: Tensor
    size_fraction: float
    patch_masks: Tensor


def mask_proposal_logits(patch_logits: Tensor, valid_mask: Tensor | None) -> Tensor:
    """Return (V, h, w) logits from (V, 1, h, w), with `MASKED_LOGIT` on ignored patches."""
    return apply_valid_mask(patch_logits, valid_mask, MASKED_LOGIT).squeeze(1)


def propose_regions(logits: Tensor, config: CropConfig) -> RegionProposals:
    """Return a region around the highest of the (V, h, w) `logits`, for up to `config.max_views` views."""
    size, device = int(logits.shape[-1]), logits.device
    view_indices = torch.arange(len(logits), device=device)
    if len(logits) > config.max_views:
        view_indices = logits.flatten(1).amax(1).topk(config.max_views).indices
        logits = logits.index_select(0, view_indices)
    positions = (torch.arange(size, device=device) + 0.5) / size
    coordinates = torch.stack([positions[None].expand(size, size), positions[:, None].expand(size, size)])
    is_peak = torch.arange(size * size, device=device) == logits.flatten(1).argmax(1, keepdim=True)
    is_peak = is_peak.view(-1, size, size)
    centers = (((coordinates * is_peak[:, None]).sum((2, 3)) * config.grid_size).floor() + 0.5) / config.grid_size
    is_in_crop = (coordinates - centers[..., None, None]).abs().amax(1) < config.size_fraction / 2
    return RegionProposals(
        view_indices, centers, config.size_fraction, (is_in_crop | is_peak) & (logits > MASKED_LOGIT)
    )
