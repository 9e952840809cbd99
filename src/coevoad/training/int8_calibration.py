"""Measures the activation ranges with which a model's image encoders are quantized to int8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coevoad.datasets.training_samples import TrainingSample
from coevoad.encoders.config import EncoderConfig
from coevoad.encoders.quantization import format_range_key, measure_activation_ranges
from coevoad.encoders.vision import ImageEncoder
from coevoad.progress import track_progress
from coevoad.training.checkpoint import Checkpoint


def calibrate_int8_ranges(
    configs: Sequence[EncoderConfig],
    samples: Sequence[TrainingSample],
    ignored_block_count: int,
    checkpoint: Checkpoint,
) -> dict[str, Tensor]:
    """Return the ranges on `samples`, except for the first `ignored_block_count` blocks of the last encoder.

    The encoders run on the CPU, which is the only device that uses int8.
    """
    if not samples:
        return {}
    if step := checkpoint.read_step("int8"):
        return step.tensors
    images = [torch.tensor(image)[None] for image, _ in (sample.load() for sample in samples)]
    ranges: dict[str, Tensor] = {}
    for index, config in enumerate(configs):
        measured = measure_activation_ranges(ImageEncoder(config), track_progress(images, "Measuring ranges for int8"))
        ranges |= {format_range_key(index, layer): layer_ranges for layer, layer_ranges in measured.items()}
    ignored_scope = tuple(
        format_range_key(len(configs) - 1, f"blocks.{block}.") for block in range(ignored_block_count)
    )
    ranges = {key: layer_ranges for key, layer_ranges in ranges.items() if not key.startswith(ignored_scope)}
    checkpoint.write_step("int8", None, ranges)
    return ranges
