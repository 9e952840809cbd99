"""Static int8 quantization of the image encoders' linear layers, from activation ranges measured on the source data."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from coevoad.encoders.hardware import has_vnni
from coevoad.errors import CoevoadError

_MAX_RELATIVE_ERROR = 0.05  # A layer whose median output error would reach this is not quantized.
# The error is measured on about this many tokens from each of the first few batches.
_VALIDATION_TOKEN_COUNT, _VALIDATION_BATCH_COUNT = 96, 4


class Int8Linear(nn.Module):
    """A fake-quantized linear layer. OpenVINO recognizes the pattern and runs it in integer arithmetic.

    A few input channels have far wider ranges than the rest. `smoothing_scale` moves half of that difference into the
    weights, as in SmoothQuant (Xiao et al., arXiv:2211.10438).

    Args:
        layer: The float layer.
        ranges: (3, in_features): the minimum, maximum and mean of each input channel.
        is_portable: Scale the weights so that no sum overflows on any CPU, rather than only on this one.
    """

    smoothing_scale: Tensor  # (in_features,)
    quantized_weight: Tensor  # (out_features, in_features) int8
    weight_scale: Tensor  # (out_features, 1)
    bias: Tensor  # (out_features,)

    def __init__(self, layer: nn.Linear, ranges: Tensor, is_portable: bool = False) -> None:
        super().__init__()
        minima, maxima, means = ranges.float()
        magnitudes = torch.maximum(minima.abs(), maxima.abs())
        smoothing_scale = magnitudes.clamp(min=float(magnitudes.median()) / 4 + 1e-6).rsqrt()
        input_min = min(float((minima * smoothing_scale).min()), 0)
        input_max = max(float((maxima * smoothing_scale).max()), 1e-6)
        self.input_scale = (input_max - input_min) / 255
        self.input_zero_point = round(-input_min / self.input_scale)
        weight = layer.weight / smoothing_scale
        weight_bounds = _compute_weight_bounds(weight, assume_vnni=has_vnni() and not is_portable)
        weight_scale = weight_bounds.clamp(min=1e-12)[:, None] / 127
        quantized_weight = (weight / weight_scale).round()
        # This cancels the weights' rounding error at the mean input.
        bias_correction = (weight - quantized_weight * weight_scale) @ (means * smoothing_scale)
        self.register_buffer("smoothing_scale", smoothing_scale)
        self.register_buffer("quantized_weight", quantized_weight.char())
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("bias", bias_correction + (0 if layer.bias is None else layer.bias))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = torch.fake_quantize_per_tensor_affine(
            inputs * self.smoothing_scale, self.input_scale, self.input_zero_point, 0, 255
        )
        if has_vnni():
            return functional.linear(inputs, self.quantized_weight.float() * self.weight_scale, self.bias)
        # Without VNNI, OpenVINO's int8 matrix product is no faster than float, but its 1 x 1 convolution is 2x faster.
        feature_map = inputs.reshape(1, 1, -1, inputs.shape[-1]).permute(0, 3, 1, 2)
        kernel = self.quantized_weight[..., None, None].float() * self.weight_scale[..., None, None]
        return functional.conv2d(feature_map, kernel, self.bias).permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def _compute_weight_bounds(weight: Tensor, assume_vnni: bool) -> Tensor:
    """Return, for each output channel, the magnitude that is quantized to 127."""
    if not assume_vnni:
        # A CPU without VNNI adds each pair of adjacent products in 16 bits, where at most 128 x 255 fits.
        weight = torch.cat([weight, weight[:, :-1:2] + weight[:, 1::2]], 1)
    return weight.abs().amax(1)


def get_encoder_ranges(ranges: Mapping[str, Tensor], encoder_index: int) -> dict[str, Tensor]:
    """Select one encoder's entries from a model's `ranges`, and key them by layer name."""
    prefix = format_range_key(encoder_index, "")
    return {key.removeprefix(prefix): layer_ranges for key, layer_ranges in ranges.items() if key.startswith(prefix)}


def format_range_key(encoder_index: int, layer_name: str) -> str:
    return f"encoders.{encoder_index}.{layer_name}"


def quantize_encoder(
    encoder: nn.Module, ranges: Mapping[str, Tensor], layer_class: type[Int8Linear] = Int8Linear
) -> None:
    """Replace each linear layer that `ranges` names. Raise if a key matches no layer with that `in_features`."""
    layers = dict(_iterate_linear_layers(encoder))
    _reject_unmatched_keys(
        [name for name in ranges if name not in layers or ranges[name].shape != (3, layers[name].in_features)]
    )
    for name, layer_ranges in ranges.items():
        encoder.set_submodule(name, layer_class(layers[name], layer_ranges))


def validate_encoder_indices(ranges: Mapping[str, Tensor], encoder_count: int) -> None:
    """Raise if a key of a model's `ranges` belongs to none of its encoders, since `quantize_encoder` never sees it."""
    prefixes = tuple(format_range_key(index, "") for index in range(encoder_count))
    _reject_unmatched_keys([key for key in ranges if not key.startswith(prefixes)])


def _reject_unmatched_keys(keys: list[str]) -> None:
    if keys:
        raise CoevoadError(
            f"the model's int8 range {min(keys)!r} matches no linear layer of its image encoders "
            f"({len(keys)} unmatched in total): the model is damaged, or transformers has renamed the layers"
        )


@torch.no_grad()
def measure_activation_ranges(encoder: nn.Module, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the float16 `ranges` of `Int8Linear` by layer name, for the layers that stay accurate in int8."""
    batch_ranges: dict[str, list[Tensor]] = {}
    validation_tokens: dict[str, list[Tensor]] = {}

    def record_inputs(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        tokens = inputs[0].flatten(0, 1).float()
        batch_ranges.setdefault(name, []).append(torch.stack([tokens.amin(0), tokens.amax(0), tokens.mean(0)]))
        if len(validation_tokens.setdefault(name, [])) < _VALIDATION_BATCH_COUNT:
            validation_tokens[name].append(tokens[:: len(tokens) // _VALIDATION_TOKEN_COUNT + 1].clone())

    layers = dict(_iterate_linear_layers(encoder))
    hooks = [layer.register_forward_pre_hook(partial(record_inputs, name)) for name, layer in layers.items()]
    for batch in batches:
        encoder(batch)
    for hook in hooks:
        hook.remove()
    ranges = {}
    for name, layer in layers.items():
        minima, maxima, means = torch.stack(batch_ranges[name]).unbind(1)
        layer_ranges = torch.stack([minima.amin(0), maxima.amax(0), means.mean(0)]).half()
        tokens = torch.cat(validation_tokens[name])
        expected, actual = layer(tokens), Int8Linear(layer, layer_ranges)(tokens)
        relative_errors = (actual - expected).norm(dim=1) / (expected - expected.mean(0)).norm(dim=1)
        if relative_errors.median() < _MAX_RELATIVE_ERROR:
            ranges[name] = layer_ranges
    return ranges


def _iterate_linear_layers(encoder: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    for name, layer in encoder.named_modules():
        if isinstance(layer, nn.Linear) and name.startswith("blocks."):
            yield name, layer
