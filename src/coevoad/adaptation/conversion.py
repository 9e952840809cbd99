"""Converts a linear-probe model to the encoders and the scorer of an adapted one."""

from dataclasses import replace

import torch

from coevoad.encoders.quantization import format_range_key
from coevoad.model.model import Model
from coevoad.scorers.few_shot import FewShotConfig

_MAX_VIEW_SIZE = 336  # A larger view ranks parts no better once there are references.


def convert_model(model: Model, keep_features: bool) -> Model:
    """With `keep_features`, the encoders stay as they are, so that the model's stored samples remain comparable."""
    stored, terms = dict(model.config.scorer), FewShotConfig.model_fields["terms"].default
    config = FewShotConfig.model_validate(stored | {"kind": "few_shot", "terms": terms, "prompt_gate": None})
    if not keep_features:
        config = config.replace_fields(color={})
    model = model.with_config(scorer=config, normal_logit_std=0)
    if not keep_features and len(model.config.encoders) > 1 and model.config.encoders[-1].layers:
        model, config = _truncate_encoders(model, config)
    mean_embedding = torch.zeros(config.embed_dims[config.descriptors.layer_index])
    return replace(model, scorer_weights=model.scorer_weights | {"mean_embedding": mean_embedding})


def _truncate_encoders(model: Model, config: FewShotConfig) -> tuple[Model, FewShotConfig]:
    """The first encoder ends at its middle layer, and the last one encodes only crops. Heads keep those layers."""
    first, *_, last = model.config.encoders
    head_layers, embed_dim = first.layers[: len(first.layers) // 2 + 1], config.embed_dims[0]
    layers = tuple(range(head_layers[0], head_layers[-1] + 1))
    encoders = (
        first.replace_fields(layers=layers, size=min(first.size, _MAX_VIEW_SIZE)),
        last.replace_fields(layers=()),
    )
    weights = {"descriptor_norm": torch.arange(2.0)[:, None].repeat(1, embed_dim)}
    for name in ("heads", "class_heads"):
        *blocks, bias = model.scorer_weights[name].split([*config.embed_dims, 1], 1)
        by_layer = dict(zip(head_layers, blocks, strict=False))
        weights[name] = torch.cat([*(by_layer.get(layer, 0 * blocks[0]) for layer in layers), bias], 1)
    config = config.replace_fields(
        embed_dims=(embed_dim,) * len(layers),
        descriptor_layer_count=len(layers),
        descriptors=config.descriptors.replace_fields(layer_index=len(layers) - 1),
    )
    prefixes = (*(format_range_key(0, f"blocks.{index}.") for index in range(layers[-1])), format_range_key(1, ""))
    int8_ranges = {key: ranges for key, ranges in model.int8_ranges.items() if key.startswith(prefixes)}
    imaging = model.config.imaging.replace_fields(view_size=max(encoder.size for encoder in encoders))
    model = model.with_config(encoders=encoders, imaging=imaging, scorer=config)
    return replace(model, scorer_weights=model.scorer_weights | weights, int8_ranges=int8_ranges), config
