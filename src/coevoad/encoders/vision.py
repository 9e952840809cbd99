"""The torch definition of an image encoder. Every runtime and the ONNX export are traced from it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from coevoad.encoders.config import EncoderConfig
from coevoad.encoders.loading import load_encoder
from coevoad.errors import CoevoadError


class ImageEncoder(nn.Module):
    """Keeps only the blocks that its outputs need. Stored int8 keys contain the attribute name `blocks`."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        architecture, model = load_encoder(config.backbone, "image")
        modules = architecture.get_image_modules(model)
        if config.pooled and modules.pooling is None:
            raise CoevoadError(f"{config.backbone.name} gives no embedding that can be compared with text")
        self.config, self._embedding_options = config, modules.embedding_options
        self._prefix_token_count, self._pools_class_token = modules.prefix_token_count, modules.pools_class_token
        self.register_buffer("mean", 255 * torch.tensor(architecture.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(architecture.std).view(1, 3, 1, 1))
        self.embeddings, self.input_norm = modules.embeddings, modules.input_norm
        self.blocks = modules.blocks if config.pooled else modules.blocks[: max(config.layers)]
        self.pooling = modules.pooling if config.pooled else None

    def forward(self, images: Tensor) -> list[Tensor]:
        """Encode (B, S, S, 3) uint8 `images`.

        Return the unnormalized (B, N, C) patch tokens of each of `config.layers`, followed by the (B, D) embedding if
        `config.pooled`.
        """
        pixels = images.permute(0, 3, 1, 2).float()
        if pixels.shape[-1] != self.config.size:
            pixels = functional.interpolate(pixels, self.config.size, mode="bilinear")
        tokens = self.input_norm(self.embeddings((pixels - self.mean) / self.std, **self._embedding_options))
        outputs = []
        for layer_number, block in enumerate(self.blocks, 1):
            tokens = block(tokens, None)
            if layer_number in self.config.layers:
                outputs.append(tokens[:, self._prefix_token_count :])
        if self.pooling is not None:
            outputs.append(self.pooling(tokens[:, 0] if self._pools_class_token else tokens))
        return [output.float() for output in outputs]
