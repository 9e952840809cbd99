"""Patch descriptors, which are compared with those of a part's normal images."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from coevoad.frozen_config import FrozenConfig


class DescriptorConfig(FrozenConfig):
    layer_index: NonNegativeInt  # Among the layers that the scorer reads.
    # A view's fingerprint is a grid of about this many pixels a side.
    fingerprint_size: PositiveInt = 24
    # Below this mean difference between fingerprints, in 8-bit levels, an image is one of the references. It is far
    # below any sensor's noise, and above the rounding differences between resizing kernels.
    duplicate_tolerance: PositiveFloat = 0.06


@dataclass(frozen=True, eq=False)
class PatchDescriptors:
    """One image's: `embeddings` is (V, N, d) of unit length, `fingerprints` (V, P) uint8 and `colors` (V, N, 3)."""

    embeddings: Tensor
    fingerprints: Tensor
    colors: Tensor | None = None
    skipped_views: frozenset[int] = frozenset()  # Their embeddings are placeholders, and need no search.
    _comparisons: WeakKeyDictionary[object, Any] = field(default_factory=WeakKeyDictionary, repr=False)

    def get_comparison[T](self, reference: object, compute: Callable[[], T]) -> T:
        """Call `compute` once for each `reference`. Comparisons are slow to compute, and don't depend on prompts."""
        if reference not in self._comparisons:
            self._comparisons[reference] = compute()
        return self._comparisons[reference]

    def to(self, device: torch.device | str) -> PatchDescriptors:
        """The copy shares the cached comparisons."""
        colors = None if self.colors is None else self.colors.to(device)
        return replace(
            self, embeddings=self.embeddings.to(device), fingerprints=self.fingerprints.to(device), colors=colors
        )


def compute_fingerprints(pixels: Tensor, config: DescriptorConfig) -> Tensor:
    """Sample the green channel of (B, S, S, 3) `pixels`, so that a reference is recognized when it is inspected."""
    step = max(int(pixels.shape[1]) // config.fingerprint_size, 1)
    return pixels[:, step // 2 :: step, step // 2 :: step, 1].flatten(1).clone()
