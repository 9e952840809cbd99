"""An int8 linear layer in ONNX's quantization operators."""

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from coevoad.encoders.quantization import Int8Linear


class OnnxInt8Linear(Int8Linear):
    """It can be traced, but not run."""

    def __init__(self, layer: nn.Linear, ranges: Tensor) -> None:
        super().__init__(layer, ranges, is_portable=True)  # The file may run on a processor without VNNI.
        self.quantized_weight, self.weight_scale = self.quantized_weight.T.contiguous(), self.weight_scale.flatten()

    def forward(self, inputs: Tensor) -> Tensor:
        parameters = [torch.tensor(self.input_scale), torch.tensor(self.input_zero_point, dtype=torch.uint8)]
        smoothed, shape = inputs * self.smoothing_scale, inputs.shape
        quantized = symbolic("QuantizeLinear", [smoothed, *parameters], dtype=torch.uint8, shape=shape)
        dequantized = symbolic("DequantizeLinear", [quantized, *parameters], dtype=torch.float32, shape=shape)
        stored = [self.quantized_weight, self.weight_scale, torch.zeros_like(self.weight_scale, dtype=torch.int8)]
        weight = symbolic(
            "DequantizeLinear", stored, {"axis": 1}, dtype=torch.float32, shape=self.quantized_weight.shape
        )
        return dequantized @ weight + self.bias
