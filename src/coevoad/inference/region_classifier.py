"""Classifies an image's anomalous regions by their crops: which are accepted, and what the others are called."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.inference.class_prompts import ClassPrompts
from coevoad.inference.encoded_image import EncodedImage
from coevoad.inference.peak_regions import PatchRegion, outline_peak, split_region
from coevoad.preprocessing.tiling import Box
from coevoad.scorers.outputs import ViewOutputs
from coevoad.scorers.proposals import MASKED_LOGIT, RegionProposals, mask_proposal_logits


@dataclass(frozen=True)
class RegionClassification:
    """`crop_box` is in the image's pixels. `class_name` and `sentence` are None if no class stands out."""

    region: PatchRegion
    crop_box: Box
    class_name: str | None = None
    sentence: str | None = None
    is_accepted: bool = False


class RegionClassifier:
    """`outputs` are those of `image` after the few-shot terms."""

    def __init__(self, model: AnomalyModel, prompts: ClassPrompts, image: EncodedImage, outputs: ViewOutputs) -> None:
        self._model, self._prompts, self._image, self._outputs = model, prompts, image, outputs
        self._config, self._mean_crop = model.config.regions, model.model.scorer_weights["mean_crop_embedding"]

    def classify_proposals(self) -> list[RegionClassification]:
        """Classify the crops that the score has already taken."""
        proposals = self._model.propose_regions(self._image, self._outputs)
        columns = proposals.view_indices.tolist(), proposals.centers.cpu().numpy(), proposals.patch_masks.cpu().numpy()
        regions = [
            PatchRegion(view_index, center, proposals.size_fraction, mask)
            for view_index, center, mask in zip(*columns, strict=True)
        ]
        return [self._classify_region(region, self._encode_crop(region)) for region in regions]

    def classify_peaks(self) -> list[RegionClassification]:
        """Classify each peak, highest first. Peaks past `max_classified` are not classified, and so they count."""
        config, valid_mask = self._config, self._image.valid_mask
        logits = mask_proposal_logits(
            self._outputs.patch_logits.cpu(), None if valid_mask is None else valid_mask.cpu()
        )
        remaining = logits.numpy().copy()
        classifications: list[RegionClassification] = []
        while len(classifications) < config.max_classified and remaining.max() >= config.min_logit:
            view_index = int(remaining.max((1, 2)).argmax())
            median_logit = float(logits[view_index][logits[view_index] > MASKED_LOGIT].median())
            region = outline_peak(remaining[view_index], view_index, median_logit, config)
            context_fraction = max(config.context_scale * region.size_fraction, config.min_context_fraction)
            context = replace(region, size_fraction=context_fraction)
            classification = self._classify_region(region, (self._encode_crop(region) + self._encode_crop(context)) / 2)
            if classification.is_accepted:
                pieces = list(split_region(remaining[view_index], region, median_logit, config))
                classifications += self._separate_defects(classification, pieces)
            else:
                classifications.append(classification)
            remaining[view_index][region.patch_mask] = MASKED_LOGIT
        return classifications

    def _classify_region(self, region: PatchRegion, difference: Tensor) -> RegionClassification:
        """`difference` is from the mean normal crop, which a class must beat: else the least unlike would win."""
        box = self._model.locate_crops(self._image, self._convert_to_proposals(region))[0].int().tolist()
        result, defects = RegionClassification(region, tuple(box)), self._prompts.defects
        similarities = defects.directions @ difference
        if accepted := self._prompts.accepted:
            similarity, index = (accepted.directions @ difference).max(0)
            if similarity > similarities.max().clamp(min=0) + self._config.accept_margin:
                return replace(
                    result,
                    class_name=accepted.names[int(index)],
                    sentence=accepted.sentences[int(index)],
                    is_accepted=True,
                )
        best, *others = similarities.argsort(descending=True).tolist()
        if similarities[best] < max([0, *similarities[others]]) + self._config.class_margin:
            return result
        return replace(result, class_name=defects.names[best], sentence=defects.sentences[best])

    def _separate_defects(
        self, accepted: RegionClassification, pieces: Sequence[PatchRegion]
    ) -> list[RegionClassification]:
        """Return an accepted region, less each piece that is closer to a defect class, such as a touching crack."""
        assert self._prompts.accepted is not None
        mask, defects = accepted.region.patch_mask, []
        for index, piece in enumerate(pieces if len(pieces) > 1 else []):
            if index < self._config.max_classified:
                difference = self._encode_crop(piece)
                best_accepted, best_defect = (
                    (classes.directions @ difference).max()
                    for classes in (self._prompts.accepted, self._prompts.defects)
                )
                if best_accepted >= best_defect:
                    continue
                defects.append(self._classify_region(piece, difference))
            mask = mask & ~piece.patch_mask
        return [replace(accepted, region=replace(accepted.region, patch_mask=mask)), *defects]

    def _encode_crop(self, region: PatchRegion) -> Tensor:
        """Return the (C,) difference between the crop's embedding and the mean normal one, on the CPU."""
        return (
            self._model.encode_crops([self._image], [self._convert_to_proposals(region)])[0][0].cpu() - self._mean_crop
        )

    def _convert_to_proposals(self, region: PatchRegion) -> RegionProposals:
        device = self._model.device
        return RegionProposals(
            torch.tensor([region.view_index], device=device),
            torch.tensor(region.center[None], dtype=torch.float32, device=device),
            region.size_fraction,
            torch.tensor(region.patch_mask[None], device=device),
        )


def mask_accepted_patches(classifications: Sequence[RegionClassification], outputs: ViewOutputs) -> Tensor:
    """Return (V, 1, h, w) bool, True on the patches of accepted regions."""
    mask = np.zeros(outputs.patch_logits.shape, bool)
    for classification in classifications:
        if classification.is_accepted:
            mask[classification.region.view_index] |= classification.region.patch_mask
    return torch.from_numpy(mask).to(outputs.patch_logits.device)
