"""Builds the ONNX model of a predictor."""

from typing import Any

import torch

from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.inference.predictor import Predictor
from coevoad.onnx_export.encoders import InlineEncoders, LoopedEncoders
from coevoad.onnx_export.exported_model import OUTPUT_NAMES, ExportedModel
from coevoad.onnx_export.tracing import trace_module
from coevoad.preprocessing.tiling import TileGrid

_EXAMPLE_SIZE = (131, 97)  # Unlike every other size in the trace, so that neither dimension is taken for a constant.


def build_onnx_model(predictor: Predictor, name: str | None, grid: TileGrid | None, use_int8: bool) -> Any:
    """With a `grid` of tiles, the model takes images of that size. Without it, any image that needs no tiles."""
    encoders = (LoopedEncoders if grid else InlineEncoders)(predictor.model, use_int8)
    prompts = predictor.embed_prompts(predictor.route_rules(name).pair, name)
    module = ExportedModel(AnomalyModel(predictor.model, encoders, torch.device("cpu")), prompts, grid)
    width, height = grid.size if grid else _EXAMPLE_SIZE
    inputs = {"image": torch.zeros(height, width, 3, dtype=torch.uint8)}
    dynamic_shapes = None if grid else ({0: "height", 1: "width"},)
    onnx_model = trace_module(module, inputs, OUTPUT_NAMES, "", use_int8, dynamic_shapes)
    if isinstance(encoders, LoopedEncoders):
        encoders.insert_loops(onnx_model)
    return onnx_model
