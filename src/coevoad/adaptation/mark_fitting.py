"""Locates the acceptable marks in their examples."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import normalize

from coevoad.adaptation.samples import SupportSample, mask_valid_patches
from coevoad.scorers.few_shot import FewShotScorer
from coevoad.scorers.few_shot_state import NORMAL_PEAK_LOGIT, FewShotState

_MAX_MARK_PATCHES = 128


def locate_mark(sample: SupportSample, scorer: FewShotScorer, state: FewShotState) -> SupportSample:
    """Return `sample` with the residuals of its mark, or as a plain reference if it shows no mark."""
    if sample.mark_residuals is not None:
        return sample
    image = sample.get_image()
    descriptors, is_valid = image.get_descriptors(), mask_valid_patches(image)
    outputs = scorer.apply_few_shot_terms(image.outputs, descriptors, state, image.valid_mask)
    logits = outputs.patch_logits.flatten(1)
    weights, peak = (
        scorer.config.marks.compute_weights(logits) * is_valid,
        scorer.pool_patches(outputs, image.valid_mask).max(),
    )
    # If most patches are nearer to the peak than to a normal image's, the image shows a variant and not a mark.
    if peak <= NORMAL_PEAK_LOGIT or 2 * logits[is_valid].median() > peak + NORMAL_PEAK_LOGIT or not weights.any():
        return replace(sample, record=sample.record.replace_fields(defect_class=None, force_include=True))
    residuals = scorer.reconstruct_image(descriptors, state).compute_residuals(
        descriptors.embeddings, state.memory_bank
    )
    weights, rows = weights.flatten().topk(min(_MAX_MARK_PATCHES, int(weights.count_nonzero())))
    return replace(sample, mark_residuals=(residuals.flatten(0, 1)[rows] * (weights / weights.max())[:, None]).half())


def add_marks(state: FewShotState, samples: Sequence[SupportSample]) -> FewShotState:
    if not (residuals := [sample.mark_residuals for sample in samples if sample.mark_residuals is not None]):
        return state
    return replace(
        state,
        mark_residuals=torch.cat(residuals),
        mark_example_indices=torch.repeat_interleave(torch.tensor([*map(len, residuals)])),
        mark_prototypes=normalize(torch.stack([rows.float().mean(0) for rows in residuals])),
    )
