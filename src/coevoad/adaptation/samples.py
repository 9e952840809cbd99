"""The samples that a model is adapted to."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from coevoad.inference.encoded_image import EncodedImage
from coevoad.io.reading import ImageInput
from coevoad.model.config import Label, SampleRecord
from coevoad.preprocessing.batching import TensorBatch
from coevoad.scorers.few_shot import get_patch_grid_size
from coevoad.scorers.map_ops import apply_valid_mask, resize_maps


@dataclass(frozen=True)
class Defect:
    """A defective example, for `Detector.adapt`.

    Attributes:
        image: As for `detect`.
        kind: The name for regions that resemble its defect.
        mask: White on the defect. Without one, the most anomalous region is used.

    Example:
        >>> detector.adapt("good-photos", bad=[coevoad.Defect("cracked.png", "crack", "cracked_mask.png")])
    """

    image: ImageInput
    kind: str | None = None
    mask: ImageInput | None = None


@dataclass(frozen=True)
class PatchRows(TensorBatch):
    """n normal patches: (n, d) `embeddings`, (n,) zero-shot `logits` and (n, 3) `colors`. NaN stands for unknown."""

    embeddings: Tensor
    logits: Tensor
    colors: Tensor

    @classmethod
    def from_image(cls, image: EncodedImage) -> PatchRows:
        """Select the patches that are not ignored."""
        descriptors, is_valid = image.get_descriptors(), mask_valid_patches(image)
        logits = resize_maps(image.outputs.patch_logits, get_patch_grid_size(descriptors)).flatten(1)
        colors = torch.full((*logits.shape, 3), torch.nan) if descriptors.colors is None else descriptors.colors
        return cls(descriptors.embeddings[is_valid].float(), logits[is_valid], colors[is_valid])


@dataclass(frozen=True, eq=False)
class SupportSample:
    """A new sample, or one that a model stores. A model stores the features of only some.

    Attributes:
        record: Its entry in model.json.
        display_name: Its name in messages.
        fingerprints: (V, P), of its views.
        encoded_image: None if its features were not stored, so that it can't be scored again.
        perturbed_image: A reference's perturbed copy, if it has one.
        rows: A stored reference's rows of the memory bank.
        layout_cells: (n, cells, d), a stored reference's entries in the layout bank.
        defect_descriptor: (d,), the mean descriptor of an anomalous sample's defect.
        mark_residuals: (n, d), the residuals of the patches of an acceptable mark.
        score: Its held-out score.
        gt_mask: A new anomalous sample's mask.
        zero_shot_score: An unlabeled sample's, if the model that is being adapted is zero-shot.
    """

    record: SampleRecord
    display_name: str
    fingerprints: Tensor
    encoded_image: EncodedImage | None = None
    perturbed_image: EncodedImage | None = None
    rows: PatchRows | None = None
    layout_cells: Tensor | None = None
    defect_descriptor: Tensor | None = None
    mark_residuals: Tensor | None = None
    score: float | None = None
    gt_mask: ImageInput | None = None
    zero_shot_score: float | None = None

    @classmethod
    def from_image(
        cls, record: SampleRecord, display_name: str, image: EncodedImage, gt_mask: ImageInput | None = None
    ) -> SupportSample:
        return cls(record, display_name, image.get_descriptors().fingerprints, image, gt_mask=gt_mask)

    def get_image(self) -> EncodedImage:
        assert self.encoded_image is not None
        return self.encoded_image

    def list_images(self) -> list[EncodedImage]:
        """Return the image and its perturbed copy, as far as they have features."""
        return [image for image in (self.encoded_image, self.perturbed_image) if image]

    def get_embeddings(self) -> Tensor:
        """Return the (V, N, d) patch descriptors."""
        return self.get_image().get_descriptors().embeddings


def mask_valid_patches(image: EncodedImage) -> Tensor:
    """Return (V, N) bool, False where the image is ignored."""
    grid_size = get_patch_grid_size(image.get_descriptors())
    ones = torch.ones(len(image.get_descriptors().embeddings), 1, grid_size, grid_size)
    return apply_valid_mask(ones, image.valid_mask).flatten(1) > 0


def filter_by_label(samples: Iterable[SupportSample], label: Label) -> list[SupportSample]:
    return [sample for sample in samples if sample.record.label == label]


def filter_encoded(samples: Iterable[SupportSample]) -> list[SupportSample]:
    """Return the samples that have features."""
    return [sample for sample in samples if sample.encoded_image]
