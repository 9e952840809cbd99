"""Training samples as the linear heads see them: normalized patch tokens on one grid, on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coevoad.datasets.training_samples import TrainingSample
from coevoad.encoders.features import FeatureExtractor, Features
from coevoad.io.masks import compute_mask_coverage
from coevoad.progress import track_progress
from coevoad.scorers.map_ops import normalize_tokens, reshape_to_grid, resize_maps
from coevoad.training.source import iterate_features


@dataclass(frozen=True)
class PatchFeatures:
    """One sample's `layers`, each (grid_size ** 2, C), its (1, C) `embedding`, and its (S, S) `gt_mask` of types."""

    sample: TrainingSample
    layers: list[Tensor]
    grid_size: int
    embedding: Tensor
    gt_mask: np.ndarray

    def compute_coverage(self, mask_value: int | None = None) -> np.ndarray:
        """Return the fraction of each patch that is anomalous, or whose `gt_mask` equals `mask_value`."""
        mask = self.gt_mask > 0 if mask_value is None else self.gt_mask == mask_value
        return compute_mask_coverage(mask, self.grid_size, self.grid_size)


def iterate_patch_features(
    extractor: FeatureExtractor, samples: Sequence[TrainingSample], description: str
) -> Iterator[PatchFeatures]:
    """`description` labels the progress bar."""
    results = track_progress(iterate_features(extractor, samples), description, len(samples))
    for sample, (_, device_features, gt_mask) in zip(samples, results, strict=True):
        features = device_features.to(torch.device("cpu"))  # The heads are solved on the CPU, partly in float64.
        grid_size = get_max_grid_size(features)
        yield PatchFeatures(sample, resample_layers(features, grid_size), grid_size, features.embedding, gt_mask)


def get_max_grid_size(features: Features) -> int:
    return max(reshape_to_grid(tokens).shape[-1] for tokens in features.layers)


def resample_layers(features: Features, grid_size: int) -> list[Tensor]:
    """Return the normalized layers of a batch of one image, each as (grid_size ** 2, C)."""
    grids = (reshape_to_grid(normalize_tokens(tokens)) for tokens in features.layers)
    return [resize_maps(grid, grid_size)[0].flatten(1).T for grid in grids]
