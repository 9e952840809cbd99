"""The images that `adapt` is given: validated, and turned into samples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from coevoad.adaptation.conversion import convert_model
from coevoad.adaptation.samples import Defect, SupportSample
from coevoad.errors import CoevoadError, ImageError
from coevoad.inference.encoded_image import EncodedImage
from coevoad.io.paths import escape_surrogates
from coevoad.io.reading import ImageInput, estimate_intensity_range
from coevoad.model.config import Adaptation, SampleRecord
from coevoad.model.model import Model

MAX_IMAGE_COUNT, MAX_VIEW_COUNT = 1000, 4000
_MIN_UNLABELED_COUNT = 4
_RESET_ADVICE = "add --afresh to learn from these images alone"


@dataclass(frozen=True)
class SupportSet:
    """The arguments of `Detector.adapt`. With `reset`, the model's earlier samples are discarded."""

    normal: Sequence[ImageInput]
    anomalous: Sequence[Defect] = ()
    is_unlabeled: bool = False
    keep_outliers: bool = False
    reset: bool = False
    accepted: Mapping[str, Sequence[ImageInput]] = field(default_factory=dict)

    @property
    def images(self) -> list[ImageInput]:
        return [*self.normal, *chain(*self.accepted.values()), *(defect.image for defect in self.anomalous)]

    def prepare_model(self, model: Model) -> Model:
        """Validate the request, and return the model to encode the images with.

        Its intensity range is fixed, so that no later image is scaled by a guess of its own.
        """
        if model.config.scorer.descriptors is None:
            raise CoevoadError("a model of the paper preset can't be adapted: use the default or the fast one")
        if self.is_unlabeled and (self.anomalous or self.accepted):
            raise CoevoadError("choose unlabelled images or bad and acceptable examples, not both")
        if not all(name.strip() for name in self.accepted):
            raise CoevoadError("each key of `acceptable` must name a mark, and one is empty")
        if earlier := None if self.reset else model.config.adaptation:
            self._validate_addition(model, earlier)
        action, min_count = ("adapting without labels", _MIN_UNLABELED_COUNT) if self.is_unlabeled else ("adapting", 1)
        if not min_count <= (count := len(self.images)) <= MAX_IMAGE_COUNT:
            raise CoevoadError(f"{action} takes {min_count} to {MAX_IMAGE_COUNT} images, not {count}")
        if not (self.normal or self.accepted or earlier):
            raise CoevoadError(f"these {count} are only defective images: adapting needs good ones too")
        model = convert_model(model, keep_features=bool(earlier))
        if model.config.imaging.intensity_range:
            return model
        return model.with_imaging(intensity_range=estimate_intensity_range(self.images))

    def create_samples(self, encoded_images: Iterable[EncodedImage | ImageError]) -> list[SupportSample]:
        """`encoded_images` has an item for each of `images`."""
        samples, view_count = [], 0
        marks = [None] * len(self.normal) + [name for name, images in self.accepted.items() for _ in images]
        annotations: list[str | Defect | None] = [*marks, *self.anomalous]
        for index, (source, annotation, image) in enumerate(
            zip(self.images, annotations, encoded_images, strict=True), 1
        ):
            defect = annotation if isinstance(annotation, Defect) else None
            display_name = str(source) if isinstance(source, str | os.PathLike) else f"image {index}"
            if isinstance(image, ImageError):
                raise CoevoadError(f"{display_name}: {image}") from image
            if (view_count := view_count + image.grid.view_count) > MAX_VIEW_COUNT:
                raise CoevoadError(f"the images make over {MAX_VIEW_COUNT} tiles: adapt to fewer, or use a larger tile")
            record = SampleRecord(
                name=escape_surrogates(Path(display_name).name), label="good", force_include=self.keep_outliers
            )
            if isinstance(annotation, str):
                record = record.replace_fields(defect_class=escape_surrogates(annotation))
            if defect:
                record = record.replace_fields(
                    label="bad", defect_class=defect.kind and escape_surrogates(defect.kind), force_include=False
                )
            samples.append(SupportSample.from_image(record, display_name, image, defect.mask if defect else None))
        return samples

    def _validate_addition(self, model: Model, earlier: Adaptation) -> None:
        if self.is_unlabeled or earlier.is_unlabeled:
            raise CoevoadError(f"the model has examples, and unlabelled images join no others: {_RESET_ADVICE}")
        if earlier.scored_under and (changes := earlier.scored_under.list_feature_changes(model.get_conditions())):
            raise CoevoadError(
                f"changed since the model's images were seen: {', '.join(changes)}. Undo that, or {_RESET_ADVICE}"
            )
