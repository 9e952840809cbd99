"""Trains the linear probe in two passes over the source's samples and the synthetic ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from coevoad.datasets.patch_labels import find_anomalous_patches
from coevoad.datasets.synthetic.generator import DEFECT_TYPES
from coevoad.datasets.training_samples import (
    ASSORTED_CATEGORY,
    SYNTHETIC_CATEGORY,
    UNKNOWN_DEFECT_TYPE,
    SquareResize,
    TrainingSample,
    create_category_samples,
    create_synthetic_samples,
)
from coevoad.encoders.config import EncoderConfig
from coevoad.encoders.text import CachedTextEncoder
from coevoad.errors import CoevoadError
from coevoad.scorers.descriptors import DescriptorConfig
from coevoad.scorers.linear_probe import LinearProbeConfig, LinearProbeScorer
from coevoad.seeding import create_rng
from coevoad.training.checkpoint import Checkpoint
from coevoad.training.class_heads import fit_class_heads, fit_text_to_class_projection
from coevoad.training.int8_calibration import calibrate_int8_ranges
from coevoad.training.lda import NORMAL, Moments, fit_discriminant
from coevoad.training.patch_features import PatchFeatures, iterate_patch_features
from coevoad.training.patch_sampling import WeightedPatches, find_hard_negatives, sample_patches
from coevoad.training.settings import LinearProbeSettings
from coevoad.training.source import SourceDataset
from coevoad.training.trainer import Trainer, TrainingInputs, TrainingResult

MomentsByCategory = dict[str, list[Moments]]  # Each list has one element for each layer.
# The patches for the class heads: of one defect type in one sample, and in total.
_CLASS_PATCHES_PER_SAMPLE, _MAX_CLASS_PATCH_COUNT = 8, 60_000
_FIRST_ENCODER_WEIGHT = 0.8


def create_training_samples(
    source: SourceDataset, image_size: int, settings: LinearProbeSettings, seed: int
) -> list[TrainingSample]:
    """Anomalous images without a mask are excluded, because their patches have no labels."""
    samples, resize = [], SquareResize(image_size, keep_thin_defects=True)
    for category in source.categories:
        samples_per_label = settings.assorted if category.name == ASSORTED_CATEGORY else settings.images_per_label
        samples += create_category_samples(category, resize, samples_per_label, seed, settings.painted)
    synthetic_samples = create_synthetic_samples(min(settings.drawn, len(samples)), image_size, seed)
    return [sample for sample in samples if sample.has_mask] + synthetic_samples


@dataclass
class _SourceStatistics:
    """What the first pass accumulates. `class_tokens` has a row for each of `class_labels`, in chunks."""

    moments: MomentsByCategory = field(default_factory=dict)
    normal_embedding_sum: Tensor = field(default_factory=lambda: torch.zeros(()))
    class_tokens: list[Tensor] = field(default_factory=list)
    class_labels: list[int] = field(default_factory=list)
    embed_dims: tuple[int, ...] = ()
    projection_dim: int = 0


class LinearProbeTrainer(Trainer):
    """Only the encoders run on the compute device. The heads are fitted on the CPU."""

    def __init__(self, inputs: TrainingInputs, settings: LinearProbeSettings) -> None:
        self._extractor, self._settings, self._seed = inputs.extractor, settings, inputs.seed
        self._text_backbone = inputs.text_backbone
        self._samples = create_training_samples(inputs.source, inputs.extractor.image_size, settings, inputs.seed)

    def list_cached_samples(self) -> list[TrainingSample]:
        return self._samples

    def fit_scorer(self, checkpoint: Checkpoint) -> TrainingResult:
        scorer, settings = self._fit_weights(), self._settings
        indices = create_rng(self._seed, "int8").permutation(len(self._samples))[: settings.int8_images]
        int8_samples = [self._samples[index] for index in indices]
        ranges = calibrate_int8_ranges(self._extractor.configs, int8_samples, settings.int8_spared_blocks, checkpoint)
        return TrainingResult(scorer.config, dict(scorer.state_dict()), list(scorer.config.held_out_categories), ranges)

    def _fit_weights(self) -> LinearProbeScorer:
        statistics = self._collect_statistics()
        if not statistics.moments or (initial_head := self._fit_head(statistics.moments, {}, None)) is None:
            raise CoevoadError(
                "the source needs both defective and good patches to train on: add masks, or good images"
            )
        hard_negatives = self._collect_hard_negatives(initial_head)
        categories = tuple(category for category in statistics.moments if category != SYNTHETIC_CATEGORY)
        config = LinearProbeConfig(
            embed_dims=statistics.embed_dims,
            # A middle block's tokens are more discriminative than the last block's.
            descriptors=DescriptorConfig(layer_index=len(self._extractor.configs[0].layers) // 2),
            projection_dim=statistics.projection_dim,
            held_out_categories=categories,
            defect_classes=DEFECT_TYPES,
        )
        scorer = config.create_scorer()
        heads = [self._fit_head(statistics.moments, hard_negatives, category) for category in (None, *categories)]
        scorer.heads = torch.stack([initial_head if head is None else head for head in heads])
        normal_count = sum(not sample.is_anomalous for sample in self._samples)
        scorer.mean_embedding += statistics.normal_embedding_sum / max(normal_count, 1)
        if statistics.class_labels:
            tokens, labels = torch.cat(statistics.class_tokens), torch.tensor(statistics.class_labels)
            scorer.class_heads = fit_class_heads(tokens, labels, self._settings.epochs, self._seed)
            text_encoder = CachedTextEncoder(self._text_backbone, self._settings.precision)
            scorer.text_to_class_projection = fit_text_to_class_projection(text_encoder, self._seed)
        return scorer

    def _collect_statistics(self) -> _SourceStatistics:
        statistics, rng = _SourceStatistics(), create_rng(self._seed, "patches")
        for features in iterate_patch_features(self._extractor, self._samples, "Reading features"):
            statistics.embed_dims = tuple(layer.shape[1] for layer in features.layers)
            statistics.projection_dim = features.embedding.shape[1]
            if not features.sample.is_anomalous:
                embedding = normalize(features.embedding).flatten()
                statistics.normal_embedding_sum = statistics.normal_embedding_sum + embedding
            for label, patches in enumerate(sample_patches(rng, features.compute_coverage(), features.layers[0])):
                _accumulate_moments(statistics.moments, features, label, patches)
            if len(statistics.class_labels) >= _MAX_CLASS_PATCH_COUNT:
                continue
            for mask_value in np.setdiff1d(features.gt_mask, [0, UNKNOWN_DEFECT_TYPE]):
                indices = rng.permutation(find_anomalous_patches(features.compute_coverage(mask_value)))
                indices = indices[:_CLASS_PATCHES_PER_SAMPLE]
                statistics.class_tokens.append(torch.cat([layer[indices] for layer in features.layers], 1).half())
                statistics.class_labels += [int(mask_value) - 1] * len(indices)
        return statistics

    def _collect_hard_negatives(self, head: Tensor) -> MomentsByCategory:
        moments: MomentsByCategory = {}
        for features in iterate_patch_features(self._extractor, self._samples, "Finding hard negatives"):
            indices = find_hard_negatives(features.compute_coverage(), torch.cat(features.layers, 1) @ head[:-1])
            _accumulate_moments(moments, features, NORMAL, WeightedPatches(indices, torch.ones(len(indices))))
        return moments

    def _fit_head(
        self, moments: MomentsByCategory, hard_negatives: MomentsByCategory, held_out_category: str | None
    ) -> Tensor | None:
        """Return a weighted mean of per-layer discriminants, which transfers better than one over all layers.

        The result is (sum(embed_dims) + 1,), with the bias last. It is None unless both labels occur.
        """
        category_weights = _compute_category_weights(list(moments), held_out_category).items()
        weights, bias = [], torch.zeros(1)
        for layer_index, layer_weight in enumerate(_compute_layer_weights(self._extractor.configs)):
            layer_moments = [(weight, moments[category][layer_index]) for category, weight in category_weights]
            layer_negatives = [
                (self._settings.hard_weight * weight, hard_negatives[category][layer_index])
                for category, weight in category_weights
                if hard_negatives
            ]
            if not (discriminant := fit_discriminant(layer_moments, layer_negatives, self._settings.shrinkage)):
                return None
            weights.append(layer_weight * discriminant.weights)
            bias += layer_weight * discriminant.bias
        return torch.cat([*weights, bias])


def _accumulate_moments(
    moments: MomentsByCategory, features: PatchFeatures, label: int, patches: WeightedPatches
) -> None:
    if (category := features.sample.category_name) not in moments:
        moments[category] = [Moments(layer.shape[1]) for layer in features.layers]
    for layer, layer_moments in zip(features.layers, moments[category], strict=True):
        layer_moments.add_tokens(label, layer[patches.indices], patches.weights)


def _compute_category_weights(categories: Sequence[str], held_out_category: str | None) -> dict[str, float]:
    """The synthetic and the assorted category each have the weight of all single-part categories together."""
    mixed_categories = (SYNTHETIC_CATEGORY, ASSORTED_CATEGORY)
    mixed_weight = max(sum(name not in mixed_categories for name in categories), 1)
    return {name: mixed_weight if name in mixed_categories else 1.0 for name in categories if name != held_out_category}


def _compute_layer_weights(configs: Sequence[EncoderConfig]) -> list[float]:
    """The first encoder has `_FIRST_ENCODER_WEIGHT` in total, and each encoder's last layer counts twice."""
    weights = []
    for index, config in enumerate(configs):
        encoder_weight = _FIRST_ENCODER_WEIGHT if index == 0 else (1 - _FIRST_ENCODER_WEIGHT) / (len(configs) - 1)
        layer_weight = encoder_weight / (len(config.layers) + 1)
        weights += [layer_weight] * (len(config.layers) - 1) + [2 * layer_weight]
    return weights
