"""Upsamples patch logits to a map. No score depends on these filters."""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from coevoad.frozen_config import FrozenConfig
from coevoad.preprocessing.edges import EdgeConfig, compute_edge_strength, compute_root_intensities
from coevoad.scorers.map_ops import blur_maps, resize_maps

_EDGE_BLUR_SIGMA = 1.0  # In cells. Stored examples hold guidance images that were made with it.


class GaussianFilter(FrozenConfig):
    kind: Literal["gaussian"] = "gaussian"
    sigma: PositiveFloat = 0.5  # In patches.

    def upsample_logits(self, logits: Tensor, guidance_image: Tensor, size: int) -> Tensor:
        return resize_maps(blur_maps(logits, self.sigma), size)


class GuidedFilter(FrozenConfig):
    """A guided filter (He, Sun and Tang, 2010), after which logits fall on blank areas and rise on edges.

    Brightness and edge strengths are in square roots of 8-bit levels.
    """

    kind: Literal["guided"] = "guided"
    sigma_fraction: PositiveFloat = 1.5 / 112  # Of the map's size.
    epsilon: PositiveFloat = 0.05
    edge_weight: float = 0.8
    min_edge_strength: PositiveFloat = 0.05
    baseline_edge_strength: PositiveFloat = 0.4

    def upsample_logits(self, logits: Tensor, guidance_image: Tensor, size: int) -> Tensor:
        """Return (B, 1, size, size) from (B, 1, h, w) `logits` and a (B, 2, s, s) `guidance_image`."""
        logits, (brightness, edges) = resize_maps(logits, size), resize_maps(guidance_image, size).split(1, 1)

        def average_locally(planes: Tensor) -> Tensor:
            return blur_maps(planes, self.sigma_fraction * size)

        mean_brightness, mean_logits = average_locally(brightness), average_locally(logits)
        covariance = average_locally(brightness * logits) - mean_brightness * mean_logits
        slope = covariance / (average_locally(brightness**2) - mean_brightness**2 + self.epsilon)
        filtered = average_locally(slope) * brightness + average_locally(mean_logits - slope * mean_brightness)
        return filtered + self.edge_weight * ((edges + self.min_edge_strength) / self.baseline_edge_strength).log()


MapFilter = Annotated[GaussianFilter | GuidedFilter, Field(discriminator="kind")]


def compute_guidance_image(pixels: Tensor, config: EdgeConfig) -> Tensor:
    """Return (B, 2, s, s), brightness and local edge strength, from (B, S, S, 3) uint8 `pixels`."""
    cells = compute_root_intensities(pixels, config)
    return torch.cat([cells.mean(1, keepdim=True), blur_maps(compute_edge_strength(cells), _EDGE_BLUR_SIGMA)], 1)
