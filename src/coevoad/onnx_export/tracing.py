"""Traces a torch module to ONNX."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

_MIN_HALVED_SIZE = 100_000  # The number of elements from which a tensor is stored in float16.


def trace_module(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    prefix: str = "",
    use_float16_weights: bool = False,
    dynamic_shapes: Any = None,
) -> Any:
    """Return an ONNX model. Names other than inputs and outputs get `prefix`, so that graphs can be joined."""
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_shapes=dynamic_shapes,
            opset_version=18,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _simplify_graph(program.model)
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the exporting machine's paths.
    if use_float16_weights:
        _store_weights_in_float16(model.graph)
    compose.add_prefix_graph(model.graph, prefix, rename_inputs=False, rename_outputs=False, inplace=True)
    return model


def _simplify_graph(model: Any) -> None:
    """Run the exporter's optimization without its pattern rewriting, which is slow and which runtimes repeat."""
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    for graph_pass in (
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    ):
        graph_pass(model)


def _store_weights_in_float16(graph: Any) -> None:
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > _MIN_HALVED_SIZE:
            name = tensor.name
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), f"{name}_half"))
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
