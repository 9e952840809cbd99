"""The prompt bank's training and validation samples, and their augmentation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from coevoad.datasets.augmentation import augment_sample, create_mosaic
from coevoad.datasets.training_samples import ImageMaskPair, SquareResize, TrainingSample, create_category_samples
from coevoad.encoders.hardware import get_device
from coevoad.seeding import create_rng
from coevoad.training.settings import PromptBankSettings
from coevoad.training.source import SourceDataset

_MVTEC_VALIDATION = {"bottle", "hazelnut", "leather", "wood", "zipper"}
_VISA_VALIDATION = {"candle", "capsules", "cashew", "chewinggum", "pipe_fryum"}


class PromptBankData:
    """Splits `source` by category.

    Attributes:
        validation_samples: By held-out category.
        training_samples: Before augmentation.
        cached_variant_count: The augmented variants of a sample that epochs cycle through. With 0, none repeats.
    """

    def __init__(self, source: SourceDataset, image_size: int, settings: PromptBankSettings, seed: int) -> None:
        self._resize, self._seed = SquareResize(image_size, keep_thin_defects=False), seed
        samples = {
            category.name: create_category_samples(category, self._resize, settings.images_per_label, seed)
            for category in source.categories
        }
        self.validation_samples = {
            name: [sample for sample in samples[name] if sample.use_for_evaluation]
            for name in select_validation_categories(list(samples), seed)
        }
        # A source with a single category must also train on it.
        training_categories = [name for name in samples if name not in self.validation_samples or len(samples) == 1]
        self.training_samples = [sample for name in training_categories for sample in samples[name]]
        default_variant_count = 0 if get_device().type == "cuda" else 2
        default_mosaic_rate = 0.4 if set(self.validation_samples) == _MVTEC_VALIDATION else 0
        self.cached_variant_count = default_variant_count if settings.cached_views is None else settings.cached_views
        self._mosaic_rate = default_mosaic_rate if settings.mosaic_rate is None else settings.mosaic_rate

    def list_cached_samples(self, epoch_count: int) -> list[TrainingSample]:
        """Return the samples whose features are read more than once."""
        epochs, indices = range(min(self.cached_variant_count, epoch_count)), range(len(self.training_samples))
        augmented_samples = [self.create_augmented_sample(index, epoch) for epoch in epochs for index in indices]
        return [*augmented_samples, *(sample for samples in self.validation_samples.values() for sample in samples)]

    def create_augmented_sample(self, index: int, epoch: int) -> TrainingSample:
        """Augment `training_samples[index]` or, with `mosaic_rate`, a mosaic of its category's anomalous samples."""
        variant = epoch % self.cached_variant_count if self.cached_variant_count else epoch
        sample, seed_values = self.training_samples[index], (self._seed, "augment", index, variant)
        rng, tiles = create_rng(*seed_values, "mosaic"), [sample]
        if rng.random() < self._mosaic_rate:
            candidates = [
                other
                for other in self.training_samples
                if other.category_name == sample.category_name and other.is_anomalous
            ]
            tiles = [candidates[choice] for choice in rng.integers(len(candidates), size=4)] if candidates else tiles
        return replace(tiles[0], load=partial(_load_augmented, tiles, self._resize, seed_values))


def select_validation_categories(names: Sequence[str], seed: int) -> list[str]:
    """Return the paper's five categories on MVTec AD and VisA, and otherwise a random third of `names`."""
    for paper_categories in (_MVTEC_VALIDATION, _VISA_VALIDATION):
        if paper_categories < set(names):
            return sorted(paper_categories)
    indices = create_rng(seed, "validation").permutation(len(names))[: max(len(names) // 3, 1)]
    return sorted(names[index] for index in indices)


def _load_augmented(
    tiles: Sequence[TrainingSample], resize: SquareResize, seed_values: tuple[object, ...]
) -> ImageMaskPair:
    originals = [(image, gt_mask > 0) for image, gt_mask in (tile.load_original() for tile in tiles)]
    image, gt_mask = create_mosaic(originals) if len(tiles) > 1 else originals[0]
    return resize(*augment_sample(create_rng(*seed_values), image, gt_mask))
