"""Fits heads to a part's anomalous samples."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from coevoad.adaptation.samples import PatchRows, SupportSample, filter_encoded, mask_valid_patches
from coevoad.datasets.patch_labels import find_anomalous_patches
from coevoad.errors import CoevoadError, ImageError
from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.io.masks import compute_mask_coverage, read_gt_mask
from coevoad.preprocessing.tiling import TileGrid
from coevoad.scorers.few_shot import get_patch_grid_size
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.map_ops import apply_linear_heads

_SHRINKAGE = 2.0  # The ridge, in multiples of the normal descriptors' mean variance.
_MAX_PATCH_COUNT = 16_384
_WEIGHT = 12.0  # Logits from the mean normal patch to the mean defect.
_MAX_NORMAL_SAMPLES, _FLOOR_QUANTILE = 16, 0.9
_MAX_MASKED_PATCHES, _MAX_UNMASKED_PATCHES = 16, 8
_PEAK_DEPTH = 0.3  # Without a mask, a defect reaches down by this fraction of its height above the median.
_MASK_PIXELS_PER_PATCH = 14


def locate_defect(model: AnomalyModel, sample: SupportSample) -> SupportSample:
    """Return `sample` with the mean descriptor of its most anomalous patches, within its mask if it has one."""
    if sample.defect_descriptor is not None:
        return sample
    image = sample.get_image()
    grid_size, is_valid = get_patch_grid_size(image.get_descriptors()), mask_valid_patches(image).flatten()
    logits = model.apply_few_shot_terms(image).patch_logits.cpu().flatten()
    if sample.gt_mask is None:
        peak = logits[is_valid].max()
        is_defect, max_count = logits >= peak - _PEAK_DEPTH * (peak - logits[is_valid].median()), _MAX_UNMASKED_PATCHES
    else:
        is_defect, max_count = torch.zeros_like(is_valid), _MAX_MASKED_PATCHES
        is_defect[find_anomalous_patches(_compute_coverage(_read_gt_mask(sample), image.grid, grid_size))] = True
    if not len(rows := (is_defect & is_valid).nonzero().flatten()):
        raise CoevoadError(f"{sample.display_name}: its mask marks nothing that is inspected")
    top_rows = rows[logits[rows].argsort(descending=True)[:max_count]]
    return replace(sample, defect_descriptor=sample.get_embeddings().flatten(0, 1)[top_rows].float().mean(0))


class DefectHeadFitter:
    """Holds the direction from normal patches to each anomalous sample's defect."""

    def __init__(self, anomalous_samples: Sequence[SupportSample], references: Sequence[SupportSample]) -> None:
        encoded = filter_encoded(references)
        normal_samples = encoded[:: math.ceil(len(encoded) / _MAX_NORMAL_SAMPLES)]
        patches = torch.cat([PatchRows.from_image(sample.get_image()).embeddings for sample in normal_samples])
        patches = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))[:_MAX_PATCH_COUNT]]
        mean, covariance = patches.mean(0), patches.T.cov(correction=0)
        defects = [sample.defect_descriptor for sample in anomalous_samples if sample.defect_descriptor is not None]
        self._differences = torch.stack(defects) - mean
        ridge = torch.eye(len(covariance)) * (_SHRINKAGE * covariance.diag().mean() + 1e-6)
        weights = torch.linalg.solve(covariance + ridge, self._differences.T).T
        self._heads = torch.cat([weights, -weights @ mean[:, None]], 1)  # Each is 0 at the mean normal descriptor.
        self._normal_responses = [
            apply_linear_heads(sample.get_embeddings(), self._heads).transpose(0, 1).flatten(1)
            for sample in normal_samples
        ]

    def add_heads(self, state: FewShotState, held_out_index: int | None = None) -> FewShotState:
        """The sample at `held_out_index` is left out of the defect head, so that it is scored as a new one would be."""
        is_used = torch.tensor([index != held_out_index for index in range(len(self._differences))])
        if not is_used.any():
            return state
        weights = is_used / is_used.sum()
        weights /= _compute_responses(weights @ self._heads, weights @ self._differences)
        # What normal images reach too counts for nothing: it would only blur the scores of other classes.
        floor = torch.stack([(weights @ responses).max() for responses in self._normal_responses]).quantile(
            _FLOOR_QUANTILE
        )
        defect_head = _WEIGHT * (weights @ self._heads - pad(floor[None], (self._differences.shape[1], 0)))
        # With the square root, classes compete by direction: else a faint class's head would claim every strong defect.
        norms = _compute_responses(self._heads, self._differences).sqrt()
        return replace(state, defect_head=defect_head, defect_class_heads=self._heads / norms / norms.mean())


def _compute_responses(heads: Tensor, differences: Tensor) -> Tensor:
    return (heads[..., :-1] * differences).sum(-1, keepdim=True).clamp(min=1e-6)


def _read_gt_mask(sample: SupportSample) -> np.ndarray:
    assert sample.gt_mask is not None
    try:
        mask = read_gt_mask(sample.gt_mask)
    except ImageError as error:
        raise CoevoadError(f"the mask of {sample.display_name}: {error}") from error
    if mask.shape[::-1] != (size := sample.get_image().grid.size):
        sizes = "{} x {}, and the image {} x {}".format(*mask.shape[::-1], *size)
        raise CoevoadError(f"the mask of {sample.display_name} is {sizes}")
    return mask


def _compute_coverage(mask: np.ndarray, grid: TileGrid, grid_size: int) -> np.ndarray:
    """Return (V * N,): the masked fraction of each patch."""
    if grid.roi:
        image = 255 * torch.tensor(mask)[..., None].to(torch.uint8)
        views = [grid.roi.extract_view(image, _MASK_PIXELS_PER_PATCH * grid_size)[..., 0].numpy() / 255]
    else:
        views = [mask[top:bottom, left:right] for left, top, right, bottom in grid.boxes]
    return np.stack([compute_mask_coverage(view, grid_size, grid_size) for view in views]).ravel()
