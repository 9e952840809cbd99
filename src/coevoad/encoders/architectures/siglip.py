"""SigLIP, and the fixed-resolution models of SigLIP 2."""

from typing import Any

from torch import nn

from coevoad.encoders.architecture import Architecture, ImageEncoderModules, TextEncoderModules


def _get_image_modules(model: Any) -> ImageEncoderModules:
    return ImageEncoderModules(
        model.embeddings,
        model.encoder.layers,
        prefix_token_count=0,
        pooling=nn.Sequential(model.post_layernorm, model.head),
        pools_class_token=False,
        embedding_options={"interpolate_pos_encoding": True},
    )


def _get_text_modules(model: Any) -> TextEncoderModules:
    return TextEncoderModules(model, model.head, start_token_count=0, is_causal=False, expects_lowercase=True)


FAMILY = Architecture(
    class_names={"image": "SiglipVisionModel", "text": "SiglipTextModel"},
    mean=(0.5, 0.5, 0.5),
    std=(0.5, 0.5, 0.5),
    get_image_modules=_get_image_modules,
    get_text_modules=_get_text_modules,
)
