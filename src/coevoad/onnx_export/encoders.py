"""The encoders' backend in an exported file. Several views pass an encoder in a `Loop`, which bounds the memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.onnx.ops import symbolic_multi_out

from coevoad.encoders.features import Features
from coevoad.encoders.quantization import get_encoder_ranges, quantize_encoder
from coevoad.encoders.vision import ImageEncoder
from coevoad.model.model import Model
from coevoad.onnx_export.int8 import OnnxInt8Linear
from coevoad.onnx_export.tracing import trace_module

_PLACEHOLDER_DOMAIN = "coevoad"


class InlineEncoders(nn.Module):
    """For a file with one view, in which the encoders are traced with everything else."""

    batch_size = 1

    def __init__(self, model: Model, use_int8: bool) -> None:
        super().__init__()
        self._configs = model.config.encoders
        self.image_encoders = nn.ModuleList(map(ImageEncoder, self._configs))
        for index, encoder in enumerate(self.image_encoders if use_int8 else []):
            quantize_encoder(encoder, get_encoder_ranges(model.int8_ranges, index), OnnxInt8Linear)

    def extract_features(self, pixels: Tensor) -> Features:
        return Features.collect_outputs(self._configs, lambda index: self.image_encoders[index](pixels))

    def embed_images(self, pixels: Tensor) -> Tensor:
        return self.image_encoders[-1](pixels)[-1]


class LoopedEncoders:
    """Each encoder is traced once, for one view. A call leaves a placeholder node, which `insert_loops` replaces."""

    batch_size = 1

    def __init__(self, model: Model, use_int8: bool) -> None:
        self._configs = model.config.encoders
        view, self._graphs = torch.zeros((model.config.imaging.view_size,) * 2 + (3,), dtype=torch.uint8), []
        for index, encoder in enumerate(InlineEncoders(model, use_int8).image_encoders):
            config, prefix = model.config.encoders[index], f"encoder_{index}/"
            output_names = [f"{prefix}output_{number}" for number in range(len(config.layers) + config.pooled)]
            module = _SingleViewEncoder(encoder)
            self._graphs.append(trace_module(module, {f"{prefix}view": view}, output_names, prefix, use_int8).graph)

    def extract_features(self, pixels: Tensor) -> Features:
        return Features.collect_outputs(self._configs, lambda index: self._add_node(index, pixels))

    def embed_images(self, pixels: Tensor) -> Tensor:
        return self._add_node(len(self._graphs) - 1, pixels)[-1]

    def insert_loops(self, onnx_model: Any) -> None:
        """The weights go to the outer graph, so that the loops over views and over crops share them."""
        graph = onnx_model.graph
        for position, node in enumerate(graph.node):
            if node.domain == _PLACEHOLDER_DOMAIN:
                attributes = {attribute.name: attribute.i for attribute in node.attribute}
                count_name, body = f"loop_{position}/count", self._graphs[attributes["encoder_index"]]
                graph.initializer.append(numpy_helper.from_array(np.array(attributes["view_count"]), count_name))
                body = _create_loop_body(body, node.input[0], f"loop_{position}/")
                node.CopyFrom(helper.make_node("Loop", [count_name, "loop_condition"], list(node.output), body=body))
        graph.initializer.append(numpy_helper.from_array(np.array(True), "loop_condition"))
        for encoder_graph in self._graphs:
            graph.initializer.extend(encoder_graph.initializer)
        imports = [entry for entry in onnx_model.opset_import if entry.domain != _PLACEHOLDER_DOMAIN]
        del onnx_model.opset_import[:]
        onnx_model.opset_import.extend(imports)

    def _add_node(self, index: int, pixels: Tensor) -> Sequence[Tensor]:
        shapes = [[dim.dim_value for dim in output.type.tensor_type.shape.dim] for output in self._graphs[index].output]
        return symbolic_multi_out(
            f"{_PLACEHOLDER_DOMAIN}::Encoder",
            [pixels],
            {"encoder_index": index, "view_count": len(pixels)},
            dtypes=[torch.float32] * len(shapes),
            shapes=[(len(pixels), *shape) for shape in shapes],
            version=1,
        )


class _SingleViewEncoder(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, view: Tensor) -> list[Tensor]:
        return [output[0] for output in self.encoder(view[None])]


def _create_loop_body(encoder_graph: Any, pixels_name: str, prefix: str) -> Any:
    """Each iteration selects one view from the outer graph's `pixels_name`. The loop stacks the outputs."""
    iteration = helper.make_tensor_value_info(f"{prefix}iteration", TensorProto.INT64, [])
    condition, next_condition = (
        helper.make_tensor_value_info(prefix + name, TensorProto.BOOL, []) for name in ("condition", "next_condition")
    )
    nodes = [
        helper.make_node("Identity", [condition.name], [next_condition.name]),
        helper.make_node("Gather", [pixels_name, iteration.name], [encoder_graph.input[0].name], axis=0),
        *encoder_graph.node,
    ]
    return helper.make_graph(nodes, f"{prefix}body", [iteration, condition], [next_condition, *encoder_graph.output])
