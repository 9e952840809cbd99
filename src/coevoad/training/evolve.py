"""Runs the rule search on every category of a source data set."""

import json
import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from coevoad.cluster import distribute_work
from coevoad.errors import CoevoadError
from coevoad.hashing import hash_values
from coevoad.model.model import Model
from coevoad.model.serialization import ModelSource, read_model
from coevoad.progress import track_progress
from coevoad.rules.search import SearchResult, search_category
from coevoad.rules.settings import SearchSettings
from coevoad.rules.transfer import build_registry
from coevoad.seeding import create_rng
from coevoad.training.calibration import calibrate_model
from coevoad.training.checkpoint import Checkpoint, open_checkpoint
from coevoad.training.config import ConfigSource, apply_overrides
from coevoad.training.fitness import SourceFitnessEvaluator
from coevoad.training.presets import DEFAULT_SEED
from coevoad.training.source import SourceDataset, reserve_feature_cache

logger = logging.getLogger(__name__)


def evolve(
    source: str | os.PathLike[str],
    model: ModelSource = "default",
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int = DEFAULT_SEED,
    config: ConfigSource = None,
    overwrite: bool = False,
    ray: str | None = None,
) -> Model:
    """Search for the rules that transfer best, and return the model with these rules and recalibrated thresholds.

    Args:
        source: Labeled images: one part's directory, or a directory of parts.
        model: The model whose scorer is used, as for `load`.
        out: The directory in which to save the model. With it, an interrupted run resumes.
        seed: The same seed gives the same rules.
        config: A TOML file or a mapping that overrides the model's search settings.
        overwrite: Replace an existing model in `out`.
        ray: The address of a Ray cluster on which to run the search.

    Example:
        >>> coevoad.evolve("my-parts", "trained", out="evolved")
    """
    initial_model = read_model(model)
    if initial_model.config.adaptation:
        raise CoevoadError(
            "this model is adapted to one part: evolve the model that it was made from, then adapt again"
        )
    settings, dataset = apply_overrides(initial_model.config.search, config, "search"), SourceDataset(source)
    input_hashes = {
        "model": initial_model.model_hash,
        "settings or seed": hash_values(settings.model_dump(), seed),
        "source": dataset.content_hash,
    }
    with open_checkpoint(None if out is None else Path(out), input_hashes, overwrite) as checkpoint:
        task = _SearchTask(initial_model, dataset, settings, seed)
        # The task that is sent to Ray workers must not hold loaded encoders, so this process uses a copy.
        evaluator = replace(task).evaluator if ray else task.evaluator
        if not evaluator.all_samples:
            raise CoevoadError(f"{source} has no part with good images, or with masks from which to crop some")
        with reserve_feature_cache(evaluator.extractor, evaluator.all_samples, ray):
            categories = [name for name in evaluator.categories if evaluator.samples[name]]
            results = _search_categories(task, categories, checkpoint, ray)
            evolved_model = calibrate_model(_apply_search_results(evaluator, results, seed), evaluator)
        logger.info(
            "Rule evaluations: %d. Phrases encoded in this process: %d.",
            sum(result.slots for result in results),
            evaluator.text_encoder.encoded_phrase_count,
        )
        if initial_model.rules.edits:
            logger.info("The model's edited rules are kept, and take precedence over the evolved ones.")
        return checkpoint.save_model(evolved_model)


def _search_categories(
    task: _SearchTask, categories: list[str], checkpoint: Checkpoint, ray: str | None
) -> list[SearchResult]:
    """Return a result for each of `categories`. Those that are in `checkpoint` are not searched again."""
    steps = {category: checkpoint.read_step(hash_values(category)) for category in categories}
    results = {category: SearchResult.model_validate(step.metadata) for category, step in steps.items() if step}
    pending = [category for category in categories if category not in results]
    for result in track_progress(distribute_work(task, pending, ray), "Evolving rules", len(pending)):
        checkpoint.write_step(hash_values(result.category), result.model_dump())
        results[result.category] = result
    return [results[category] for category in categories]


def _apply_search_results(evaluator: SourceFitnessEvaluator, results: list[SearchResult], seed: int) -> Model:
    """Return the evaluator's model with the evolved rules, their history and the updated provenance."""
    model, source, settings = evaluator.model, evaluator.source, evaluator.settings
    embed = evaluator.text_encoder.embed_normalized
    registry, policy_gains = build_registry(evaluator, results, source.class_names, settings, embed)
    history = {
        "seed": seed,
        "held_out_by_policy": policy_gains,
        "categories": [result.model_dump() for result in results],
    }
    registry = registry.model_copy(update={"edits": model.rules.edits, "lists": model.rules.lists})
    image_hashes = sorted({*model.config.provenance.source_images, *source.image_hashes})
    provenance = model.config.provenance.replace_fields(source_images=image_hashes)
    model = replace(model, rules=registry, history=json.dumps(history))
    return model.with_config(search=settings, provenance=provenance)


@dataclass
class _SearchTask:
    """Searches one category per call. It can be pickled until its `evaluator` is first used."""

    model: Model
    source: SourceDataset
    settings: SearchSettings
    seed: int

    @cached_property
    def evaluator(self) -> SourceFitnessEvaluator:
        return SourceFitnessEvaluator(self.model, self.source, self.settings)

    def __call__(self, category: str) -> SearchResult:
        return search_category(self.evaluator, category, self.settings, create_rng(self.seed, category))
