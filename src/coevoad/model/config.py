"""The contents of model.json: every constant that a score depends on, and the conditions of the thresholds."""

from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from coevoad.encoders.config import Backbone, EncoderConfig
from coevoad.frozen_config import FrozenConfig
from coevoad.model.region_config import RegionConfig
from coevoad.preprocessing.config import ImagingConfig
from coevoad.rules.settings import SearchSettings
from coevoad.scorers.registry import AnyScorerConfig

FORMAT_VERSION = 3
Verdict = Literal["pass", "review", "fail"]
Label = Literal["good", "bad"]


class Thresholds(FrozenConfig):
    """A score at or above `review` does not pass, and at or above `fail` it fails. `region` is a level of the map."""

    review: float = Field(0.5, ge=0, le=1)
    fail: float = Field(0.5, ge=0, le=1)
    region: float = Field(0.5, gt=0, le=1)

    @model_validator(mode="after")
    def _validate_order(self) -> Thresholds:
        if self.review > self.fail:
            raise ValueError(
                f"the review threshold ({self.review:g}) must not be above the fail threshold ({self.fail:g})"
            )
        return self

    def classify_score(self, score: float) -> Verdict:
        if score < self.review:
            return "pass"
        return "review" if score < self.fail else "fail"

    def combine_scores(self, raw_score: float, discounted_score: float) -> float:
        """Return the reported score: a user's phrases lower `raw_score` to the review threshold at most.

        `discounted_score` is the score with the defect and accept lists applied.
        """
        return max(discounted_score, min(raw_score, self.review))


class Conditions(FrozenConfig):
    """What shifts all of a part's scores, and so what a threshold depends on. Without `name`, any name matches."""

    name: str | None
    rules: str  # A hash.
    imaging: ImagingConfig
    ignore_mask: str | None  # A hash.

    def list_changes(self, current: Conditions) -> list[str]:
        changes = {"the part's name": self.name not in (None, current.name), "the rules": self.rules != current.rules}
        return [name for name, has_changed in changes.items() if has_changed] + self.list_feature_changes(current)

    def list_feature_changes(self, current: Conditions) -> list[str]:
        """Return only the changes that give an image other features."""
        changes = {
            "the tile size": self.imaging.tiling != current.imaging.tiling,
            "the depth or range": self.imaging.intensity_range not in (None, current.imaging.intensity_range),
            "the ignore mask": self.ignore_mask != current.ignore_mask,
        }
        return [name for name, has_changed in changes.items() if has_changed]


class Provenance(FrozenConfig):
    seed: int
    categories: list[str]
    held_out_categories: list[str]  # Those for which the model holds, or is, a scorer that was not trained on them.
    training: dict[str, float | int | str | None]
    source_images: list[str]  # Hashes.


class ImageLimits(FrozenConfig):
    """The limits within which an image shows the part as its normal images did. The defaults reject nothing."""

    size: tuple[PositiveInt, PositiveInt] | None = None
    min_edge_density: float = 0.0
    min_sharpness: float = 0.0
    min_similarity: float = -1.0  # The cosine similarity with the mean normal embedding.
    max_contrast: float = 0.0
    # If the normal images are blank, as in a dark field, blank images of about this brightness are inspected.
    blank_brightness: float | None = None
    medians: dict[str, float] = Field(default_factory=dict)  # The normal images' drift measures.


class SampleRecord(FrozenConfig):
    """`name` is the file's, without its directory. A normal sample with `force_include` is never an outlier.

    A normal sample with a `defect_class` is an example of the acceptable mark of that name.
    """

    name: str
    label: Label
    defect_class: str | None = None
    force_include: bool = False


class Adaptation(FrozenConfig):
    image_count: int = Field(ge=1)  # Of normal or unlabeled images.
    is_unlabeled: bool
    false_reject: float = Field(gt=0, lt=1)
    missed: float = Field(0.1, gt=0, lt=1)
    # Each image's held-out score, from which thresholds can be set again without the images.
    normal_scores: list[float]
    anomalous_scores: list[float] = Field(default_factory=list)
    perturbed_scores: list[float] = Field(default_factory=list)  # Of the normal images' perturbed copies.
    samples: list[SampleRecord] = Field(default_factory=list)  # The references come first.
    scored_under: Conditions | None = None

    @property
    def defect_classes(self) -> list[str | None]:
        """One for each anomalous sample."""
        return [sample.defect_class for sample in self.samples if sample.label == "bad"]

    @property
    def accepted_classes(self) -> list[str]:
        """One for each example of an acceptable mark."""
        return [sample.defect_class for sample in self.samples if sample.label == "good" and sample.defect_class]


class ModelConfig(FrozenConfig):
    format_version: Literal[3] = 3
    preset: str
    name: str | None = None
    thresholds: Thresholds = Field(default_factory=Thresholds)
    thresholds_set_under: Conditions | None = None
    imaging: ImagingConfig
    encoders: tuple[EncoderConfig, ...] = Field(min_length=1)
    text: Backbone
    scorer: AnyScorerConfig
    regions: RegionConfig = Field(default_factory=RegionConfig)
    # The standard deviation of normal images' score logits within a source category. It bounds the correction for
    # the number of tiles, which an adapted model does not need.
    normal_logit_std: float = Field(0.0, ge=0)
    search: SearchSettings
    adaptation: Adaptation | None = None
    image_limits: ImageLimits | None = None
    provenance: Provenance

    @model_validator(mode="after")
    def _validate_encoders(self) -> ModelConfig:
        if self.imaging.view_size != (size := max(encoder.size for encoder in self.encoders)):
            raise ValueError(f"imaging.view_size is {self.imaging.view_size}, not the largest encoder's size, {size}")
        if [encoder for encoder in self.encoders if encoder.pooled] != [self.encoders[-1]]:
            raise ValueError("the last encoder, and no other, must be pooled")
        return self

    def compute_region_threshold(self, map_peak: float) -> float:
        return min(self.thresholds.region, self.regions.weak_peak_fraction * map_peak)

    @property
    def setting(self) -> str:
        if self.adaptation is None:
            return "zero-shot"
        if self.adaptation.is_unlabeled:
            return f"unlabelled, {self.adaptation.image_count} images"
        adaptation = self.adaptation
        counts = len(adaptation.defect_classes), len(adaptation.accepted_classes)
        return describe_sample_counts(adaptation.image_count, *counts)


def describe_sample_counts(normal_count: int, anomalous_count: int, accepted_count: int = 0) -> str:
    text = "1 good image" if normal_count == 1 else f"{normal_count} good images"
    text += f", {accepted_count} acceptable" if accepted_count else ""
    return f"{text} and {anomalous_count} defective" if anomalous_count else text
