"""Trains a model on a source data set, with a preset's encoders and trainer."""

import os
from collections.abc import Sequence
from pathlib import Path

from coevoad.encoders.features import FeatureExtractor
from coevoad.hashing import hash_values
from coevoad.model.config import ModelConfig, Provenance
from coevoad.model.model import Model
from coevoad.preprocessing.config import ImagingConfig
from coevoad.rules.routing import PromptRegistry
from coevoad.training.calibration import calibrate_model
from coevoad.training.checkpoint import open_checkpoint
from coevoad.training.config import ConfigSource, apply_overrides, apply_search_table
from coevoad.training.fitness import SourceFitnessEvaluator
from coevoad.training.presets import DEFAULT_SEED, find_preset, with_activation
from coevoad.training.source import SourceDataset, reserve_feature_cache
from coevoad.training.trainer import TrainingInputs

_CHECKPOINT_VERSION = "2"  # Increment it when a trainer changes the keys of its checkpoint steps.


def train(
    source: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    preset: str = "default",
    backbone: str | Sequence[str] = (),
    epochs: int | None = None,
    seed: int = DEFAULT_SEED,
    config: ConfigSource = None,
    overwrite: bool = False,
    ray: str | None = None,
) -> Model:
    """Train a scorer on labeled parts, and return the model. It uses the control rules until `evolve` has run.

    Args:
        source: Labeled images: one part's directory, or a directory of parts.
        out: The directory in which to save the model. With it, an interrupted run resumes.
        preset: "default", "fast" or "paper".
        backbone: Hub names or directories. One with a text encoder replaces the preset's last backbone, and one
            without replaces its first.
        epochs: Overrides the preset's epoch count.
        seed: The same seed gives the same model.
        config: A TOML file or a mapping that overrides the preset's settings. Its [search] table is stored in the
            model, and `evolve` starts from it.
        overwrite: Replace an existing model in `out`.
        ray: The address of a Ray cluster on which to extract features.

    Example:
        >>> coevoad.train("my-parts", out="trained", preset="fast")
    """
    preset_config, dataset = find_preset(preset), SourceDataset(source)
    settings = apply_overrides(preset_config.training, config, "train")
    if epochs is not None:
        settings = apply_overrides(settings, {"epochs": epochs}, "train")
    search_settings = apply_search_table(preset_config.search.replace_fields(precision=settings.precision), config)
    encoders = preset_config.resolve_encoders([backbone] if isinstance(backbone, str) else backbone)
    settings_hash = hash_values(preset, [encoder.model_dump() for encoder in encoders], settings.model_dump(), seed)
    input_hashes = {
        "settings or seed": settings_hash,
        "source": dataset.content_hash,
        "checkpoint version": _CHECKPOINT_VERSION,
    }
    with open_checkpoint(None if out is None else Path(out), input_hashes, overwrite) as checkpoint:
        extractor = FeatureExtractor(encoders, settings.precision, cache=True)
        text_backbone = with_activation(encoders[-1].backbone, "text")
        trainer = preset_config.create_trainer(TrainingInputs(dataset, extractor, text_backbone, seed), settings)
        with reserve_feature_cache(extractor, trainer.list_cached_samples(), ray):
            result = trainer.fit_scorer(checkpoint)
            model_config = ModelConfig(
                preset=preset,
                imaging=ImagingConfig(
                    view_size=extractor.image_size, roi=preset_config.roi, tiling=preset_config.tiling
                ),
                encoders=encoders,
                text=text_backbone,
                scorer=result.scorer_config,
                search=search_settings,
                provenance=Provenance(
                    seed=seed,
                    categories=list(dataset.class_names),
                    held_out_categories=result.held_out_categories,
                    training=settings.model_dump(),
                    source_images=sorted(set(dataset.image_hashes)),
                ),
            )
            model = Model(model_config, PromptRegistry(), result.scorer_weights, result.int8_ranges)
            evaluator = SourceFitnessEvaluator(model, dataset, search_settings)
            return checkpoint.save_model(calibrate_model(model, evaluator))
