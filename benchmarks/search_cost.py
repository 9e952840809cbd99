"""Compares the cached, separable search with a baseline that runs a forward pass for each rule and image.

python benchmarks/search_cost.py SOURCE MODEL [CONFIG.toml] [OUTPUT_DIRECTORY]

The whole search is timed, with an empty phrase cache. The baseline is timed on one image and scaled by the number of
forward passes that it would need. Both start from cached encoder features, as the paper's implementation does.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
from harness import measure_interleaved, measure_seconds

import coevoad
from coevoad.encoders.hardware import get_device
from coevoad.encoders.text import TextEncoder
from coevoad.io.paths import get_cache_root
from coevoad.model.serialization import read_model
from coevoad.rules.rule import CONTROL_PAIR, ROLES
from coevoad.training.config import apply_overrides
from coevoad.training.fitness import SourceFitnessEvaluator
from coevoad.training.source import SourceDataset, iterate_features

source, model = sys.argv[1], read_model(sys.argv[2])
config, output_directory = [*sys.argv[3:], None, None][:2]
settings = apply_overrides(model.config.search, config, "search")
scorer, text_encoder = model.create_scorer().to(get_device()), TextEncoder(model.config.text).to(get_device())
evaluator = SourceFitnessEvaluator(model, SourceDataset(source), settings)
for _ in iterate_features(evaluator.extractor, evaluator.all_samples):  # This fills the feature cache.
    pass
name = evaluator.categories[0]
image, features, _ = next(iterate_features(evaluator.extractor, evaluator.samples[name][:1]))
pixels = torch.tensor(image)[None].to(get_device())
prefixes = {role: scorer.get_prompt_prefixes(role) for role in ROLES}
partner_prompt = text_encoder.encode_phrases([name] * len(prefixes["normal"]), prefixes["normal"])


@torch.no_grad()
def run_baseline_pass():
    """As in the paper's implementation, only the partner is cached: the rule and the patches are encoded again."""
    phrases = [CONTROL_PAIR.abnormal.render_sentence(name)] * len(prefixes["abnormal"])
    prompt = text_encoder.encode_phrases(phrases, prefixes["abnormal"])
    outputs = scorer.encode_views(features, pixels, model.config.imaging.edges)
    scorer.score_views(outputs, scorer.apply_prompt(outputs, partner_prompt), scorer.apply_prompt(outputs, prompt))


def count_baseline_passes(sample_counts):
    """Each rule of a generation runs on the in-category and cross-category subsets, and each finalist on all images."""
    population_evaluations = 2 * settings.population * (settings.generations + 1)
    finalist_evaluations = settings.count_evaluations(1) - population_evaluations
    pass_count = 0
    for category, sample_count in sample_counts.items():
        cross_count = sum(min(settings.cross_images, count) for key, count in sample_counts.items() if key != category)
        pass_count += population_evaluations * (min(settings.own_images, sample_count) + cross_count)
        pass_count += finalist_evaluations * sample_count
    return pass_count


pass_seconds = measure_interleaved({"baseline": run_baseline_pass}, 8)["baseline"]
pass_count = count_baseline_passes({category: len(samples) for category, samples in evaluator.samples.items()})
with tempfile.TemporaryDirectory() as cache_directory:
    for section in ("features", "drawings", "graphs"):
        (Path(cache_directory) / section).symlink_to(get_cache_root() / section)
    os.environ["COEVOAD_CACHE"] = cache_directory
    search_seconds = measure_seconds(lambda: coevoad.evolve(source, model, config=config, out=output_directory))
evaluation_count, baseline_seconds = settings.count_evaluations(len(evaluator.samples)), pass_count * pass_seconds
print(f"{evaluation_count} rule evaluations")
print(f"baseline: {pass_count} forward passes of {1000 * pass_seconds:.0f} ms: {baseline_seconds:.0f} s")
print(f"cached and separable: {search_seconds:.0f} s, {baseline_seconds / search_seconds:.0f} x")
