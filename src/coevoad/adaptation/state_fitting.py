"""Fits a `FewShotState` to a part's references."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import normalize

from coevoad.adaptation.coreset import build_memory_bank, sample_coreset
from coevoad.adaptation.samples import PatchRows, SupportSample, filter_encoded, mask_valid_patches
from coevoad.inference.encoded_image import EncodedImage
from coevoad.scorers.few_shot import FewShotScorer
from coevoad.scorers.few_shot_state import NORMAL_PEAK_LOGIT, FewShotState, LayoutBank
from coevoad.scorers.layout_cells import pool_layout_cells
from coevoad.scorers.memory_bank import MemoryBank
from coevoad.scorers.reconstruction import EXCLUDED_OFFSET, reconstruct_patches
from coevoad.scorers.terms.reconstruction_error import ReconstructionErrorTerm
from coevoad.scorers.terms.registered_layout import RegisteredLayoutTerm

_MAX_LAYOUT_COUNT = 48
_HIGH_QUANTILE = 0.9  # Of the references' layout and color distances. One misfiled image doesn't raise it.
_COLOR_MARGIN, _MIN_COLOR_LIMIT = 1.75, 0.15  # The limit is that quantile times the margin.


def fit_few_shot_state(samples: Sequence[SupportSample], scorer: FewShotScorer) -> FewShotState:
    """A single reference is compared with its perturbed copy, which therefore stays out of the memory bank."""
    is_single, config = len(samples) == 1, scorer.config
    rows_by_sample = (
        sample.rows or PatchRows.concatenate([*map(PatchRows.from_image, sample.list_images()[: 2 - is_single])])
        for sample in samples
    )
    bank, rows = build_memory_bank(rows_by_sample, [sample.fingerprints for sample in samples])
    weight = config.get_term(ReconstructionErrorTerm).weight
    row_logits = torch.where(rows.logits.isnan(), rows.logits.nanmedian().nan_to_num(), rows.logits)
    state = FewShotState(
        bank, 0.0, row_logits=row_logits, row_baselines=row_logits + weight * _compute_row_errors(bank, scorer)
    )
    images = [image for sample in filter_encoded(samples) for image in sample.list_images()]
    if config.color and not rows.colors.isnan().any():
        state = _fit_color_limit(replace(state, row_colors=rows.colors), images, scorer)
    logits = [
        scorer.pool_patches(
            scorer.apply_few_shot_terms(image.outputs, image.get_descriptors(), state, image.valid_mask),
            image.valid_mask,
        ).max()
        for image in images[-1 if is_single else 0 :]
    ]
    baseline_distance = float((torch.stack(logits).median() - NORMAL_PEAK_LOGIT) / weight)
    return _fit_layout(replace(state, baseline_distance=baseline_distance), samples, images, scorer)


def _compute_row_errors(bank: MemoryBank, scorer: FewShotScorer) -> torch.Tensor:
    """Return (M,): each row's error when it is reconstructed from the rows of other images."""
    errors = torch.zeros(len(bank.embeddings))
    for image_index in bank.image_indices.unique():
        is_own = bank.image_indices == image_index
        errors[is_own] = torch.cat(
            [
                reconstruct_patches(block, bank, is_own * EXCLUDED_OFFSET, scorer.config.reconstruction).errors[0]
                for block in bank.embeddings[is_own].split(1024)
            ]
        )
    return errors


def _fit_color_limit(state: FewShotState, images: Sequence[EncodedImage], scorer: FewShotScorer) -> FewShotState:
    assert scorer.config.color is not None
    peaks = []
    for image in images:
        distances = scorer.compute_color_distances(image.get_descriptors(), state).flatten(1)
        peaks.append(scorer.config.color.pool_distances(distances * mask_valid_patches(image)).max())
    limit = _COLOR_MARGIN * torch.stack(peaks).quantile(_HIGH_QUANTILE)
    return replace(state, color_limit=limit.clamp(min=_MIN_COLOR_LIMIT))


def _fit_layout(
    state: FewShotState, samples: Sequence[SupportSample], images: Sequence[EncodedImage], scorer: FewShotScorer
) -> FewShotState:
    """Select the layouts that differ most, so that each variant of the part has some."""
    term, cells, image_indices = scorer.config.get_term(RegisteredLayoutTerm), [], []
    for index, sample in enumerate(samples):
        embeddings = [image.get_descriptors().embeddings[0] for image in sample.list_images()]
        sample_cells = [pool_layout_cells(view, term.grid_size)[:, 0].half().float() for view in embeddings]
        if not sample_cells and sample.layout_cells is not None:
            sample_cells = list(sample.layout_cells)
        cells += sample_cells
        image_indices += [index] * len(sample_cells)
    if len(set(image_indices)) < 2:
        return state
    selected = sample_coreset(normalize((stacked := torch.stack(cells)).flatten(1)), _MAX_LAYOUT_COUNT)
    bank = LayoutBank(stacked[selected].permute(1, 2, 0).contiguous(), torch.tensor(image_indices)[selected])
    state, descriptor_config = replace(state, layout_bank=bank), scorer.config.descriptors
    peaks = [term.compute_cell_distances(image.get_descriptors(), state, descriptor_config).max() for image in images]
    return replace(state, layout_distances=torch.stack(peaks).quantile(_HIGH_QUANTILE)[None])
