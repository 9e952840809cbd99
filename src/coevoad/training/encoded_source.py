"""Runs the prompt-independent steps of `AnomalyModel` on source categories, and caches their outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from coevoad.datasets.training_samples import SquareResize, TrainingSample, create_category_samples
from coevoad.encoders.features import FeatureExtractor
from coevoad.encoders.hardware import get_device
from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.io.masks import compute_mask_coverage
from coevoad.model.model import Model
from coevoad.preprocessing.batching import list_chunks
from coevoad.preprocessing.tiling import TileGrid
from coevoad.rules.settings import SearchSettings
from coevoad.scorers.outputs import ViewOutputs
from coevoad.scorers.scorer import Scorer
from coevoad.training.source import SourceDataset

_MAX_CACHED_BYTES = 1_500_000_000


@dataclass(frozen=True)
class EncodedCategory:
    """The small results for a category's N samples, which are never evicted. Tensors are on the compute device.

    Attributes:
        scorer: One that was not trained on this category, if the model has one.
        labels: (N,) bool, True for anomalous samples.
        gt_masks: (N, map_side, map_side) bool.
        image_outputs: The outputs without their maps.
        pooled_logits: (N,), the result of `Scorer.pool_patches`.
    """

    scorer: Scorer
    labels: np.ndarray
    gt_masks: np.ndarray
    image_outputs: ViewOutputs
    pooled_logits: Tensor


class EncodedSource:
    """Encodes each category on first use. The full outputs are evicted when they exceed `_MAX_CACHED_BYTES`."""

    def __init__(self, model: Model, source: SourceDataset, settings: SearchSettings) -> None:
        self._model, self._source, self._settings = model, source, settings
        self._categories: dict[str, EncodedCategory] = {}
        self._outputs: dict[str, ViewOutputs] = {}

    @cached_property
    def extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self._model.config.encoders, self._settings.precision, cache=True)

    @cached_property
    def samples(self) -> dict[str, list[TrainingSample]]:
        """Each category's samples, ordered so that every prefix is a stratified subset."""
        settings, seed, samples_by_category = self._settings, self._model.config.provenance.seed, {}
        resize = SquareResize(self.extractor.image_size, settings.keep_thin_defects)
        for category in self._source.categories:
            samples = create_category_samples(category, resize, settings.images_per_label, seed)
            samples_by_category[category.name] = _interleave_labels([s for s in samples if s.use_for_evaluation])
        return samples_by_category

    def get_category(self, name: str) -> EncodedCategory:
        if name not in self._categories:
            self._encode_category(name)
        return self._categories[name]

    def get_outputs(self, name: str) -> ViewOutputs:
        """Return the category's outputs with their maps. They are computed again if they were evicted."""
        if name not in self._outputs:
            self._encode_category(name)
        return self._outputs[name]

    def update_mean_weights(self, model: Model) -> None:
        """Switch to a `model` with the same `feature_config_hash`, for which the cached outputs remain valid."""
        self._model = model
        for name, category in list(self._categories.items()):
            scorer = self._create_anomaly_model(name).scorer
            pooled_logits = scorer.pool_patches(self.get_outputs(name), None)
            self._categories[name] = replace(category, scorer=scorer, pooled_logits=pooled_logits)

    def _encode_category(self, name: str) -> None:
        if sum(outputs.nbytes for outputs in self._outputs.values()) > _MAX_CACHED_BYTES:
            self._outputs.clear()
        samples, model, batches, gt_masks = self.samples[name], self._create_anomaly_model(name), [], []
        grid = TileGrid((self.extractor.image_size, self.extractor.image_size))
        for rows in list_chunks(len(samples), self.extractor.batch_size):
            images, masks = zip(*(sample.load() for sample in samples[rows]), strict=True)
            encoded_images = model.encode_views([model.preprocess_image(torch.tensor(image), grid) for image in images])
            batches += model.add_crops(encoded_images, [image.outputs for image in encoded_images])
            gt_masks += [_downsample_mask(mask > 0, self._settings) for mask in masks]
        outputs = self._outputs[name] = ViewOutputs.concatenate(batches)
        self._categories[name] = EncodedCategory(
            scorer=model.scorer,
            labels=np.array([sample.is_anomalous for sample in samples]),
            gt_masks=np.stack(gt_masks),
            image_outputs=outputs.drop_maps(),
            pooled_logits=model.scorer.pool_patches(outputs, None),
        )

    def _create_anomaly_model(self, held_out_category: str) -> AnomalyModel:
        """Source samples are already square, and are scored with no region of interest and no ignore mask."""
        imaging = self._model.config.imaging.replace_fields(roi=None)
        model = replace(self._model, ignore_mask=None).with_config(imaging=imaging)
        return AnomalyModel(model, self.extractor, get_device(), held_out_category)


def _downsample_mask(gt_mask: np.ndarray, settings: SearchSettings) -> np.ndarray:
    """Resize a square `gt_mask` to `settings.map_side`: by coverage, or as in the paper by the nearest neighbor."""
    size = settings.map_side
    if settings.keep_thin_defects:
        coverage = compute_mask_coverage(gt_mask, size, size)
        return coverage > min(0.5, coverage.max() / 2)
    indices = np.arange(size) * len(gt_mask) // size
    return gt_mask[np.ix_(indices, indices)]


def _interleave_labels(samples: Sequence[TrainingSample]) -> list[TrainingSample]:
    """Alternate normal and anomalous samples, each in their given order."""
    groups = [[sample for sample in samples if sample.is_anomalous == label] for label in (False, True)]
    return [sample for pair in zip_longest(*groups) for sample in pair if sample is not None]
