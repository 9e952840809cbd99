"""The source data set of training and the search, and the extraction of its features."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from coevoad.cluster import distribute_work, get_worker_device
from coevoad.datasets.dataset import read_dataset
from coevoad.datasets.training_samples import ASSORTED_CATEGORY, TrainingSample
from coevoad.encoders.config import EncoderConfig
from coevoad.encoders.features import FeatureExtractor, Features
from coevoad.encoders.hardware import Precision, get_device
from coevoad.errors import CoevoadError
from coevoad.hashing import hash_file, hash_values
from coevoad.io.cache import reserve_cache_space
from coevoad.preprocessing.batching import list_chunks
from coevoad.progress import track_progress
from coevoad.rules.rule import DEFAULT_NAME, compute_name_key, normalize_name


class SourceDataset:
    """`class_names` maps each category's name to the name that is inserted into its rules."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.categories = read_dataset(Path(path).resolve()).validate().parts
        self.class_names = {
            category.name: DEFAULT_NAME if category.name == ASSORTED_CATEGORY else normalize_name(category.class_name)
            for category in self.categories
        }
        key_counts = Counter(map(compute_name_key, self.class_names))
        if duplicates := [name for name in self.class_names if key_counts[compute_name_key(name)] > 1]:
            raise CoevoadError(f"{' and '.join(duplicates)} would get the same rules: give the parts different names")

    @cached_property
    def image_hashes(self) -> list[str]:
        return [
            hash_file(path)
            for category in self.categories
            for path in (*category.reference_paths, *(sample.path for sample in category.test_samples))
        ]

    @cached_property
    def content_hash(self) -> str:
        """It changes with any image, mask, label or name."""
        samples = [sample for category in self.categories for sample in category.test_samples]
        labels = [(sample.is_anomalous, sample.mask_path and hash_file(sample.mask_path)) for sample in samples]
        image_counts = [(len(category.reference_paths), len(category.test_samples)) for category in self.categories]
        return hash_values(self.image_hashes, labels, self.class_names, image_counts)


def iterate_features(
    extractor: FeatureExtractor, samples: Sequence[TrainingSample]
) -> Iterator[tuple[np.ndarray, Features, np.ndarray]]:
    """Yield each sample's image, its features as a batch of one on the compute device, and its ground-truth mask."""
    for rows in list_chunks(len(samples), extractor.batch_size):
        images, gt_masks = zip(*(sample.load() for sample in samples[rows]), strict=True)
        features = extractor.extract_features(torch.from_numpy(np.stack(images)))
        for index, (image, gt_mask) in enumerate(zip(images, gt_masks, strict=True)):
            yield image, features.select_image(index), gt_mask


@contextmanager
def reserve_feature_cache(
    extractor: FeatureExtractor, samples: Sequence[TrainingSample], ray: str | None
) -> Iterator[None]:
    """Reserve cache space for the features of `samples` during the block. With `ray`, that cluster fills it first."""
    first_sample = iterate_features(extractor, samples[:1])
    bytes_per_sample = sum(extractor.count_cache_bytes(features) for _, features, _ in first_sample)
    with reserve_cache_space(bytes_per_sample * len(samples)):
        if ray and get_worker_device() == get_device().type:  # Features from another device type would not be used.
            task = _ExtractionTask(extractor.configs, extractor.precision)
            for _ in track_progress(distribute_work(task, samples, ray), "Extracting features", len(samples)):
                pass
        yield


@dataclass
class _ExtractionTask:
    """Adds one sample's features to the cache per call. It can be pickled until its `extractor` is first used."""

    configs: tuple[EncoderConfig, ...]
    precision: Precision

    @cached_property
    def extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.configs, self.precision, cache=True)

    def __call__(self, sample: TrainingSample) -> None:
        image, _ = sample.load()
        if not self.extractor.is_cached(image):
            self.extractor.extract_features(torch.tensor(image)[None])
