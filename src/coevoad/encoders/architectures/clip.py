"""OpenAI's CLIP."""

from typing import Any

from torch import nn

from coevoad.encoders.architecture import Architecture, ImageEncoderModules, TextEncoderModules


def _get_image_modules(model: Any) -> ImageEncoderModules:
    transformer = model.vision_model
    return ImageEncoderModules(
        transformer.embeddings,
        transformer.encoder.layers,
        prefix_token_count=1,
        input_norm=transformer.pre_layrnorm,
        pooling=nn.Sequential(transformer.post_layernorm, model.visual_projection),
        embedding_options={"interpolate_pos_encoding": True},
    )


def _get_text_modules(model: Any) -> TextEncoderModules:
    return TextEncoderModules(
        model.text_model, model.text_projection, start_token_count=1, is_causal=True, expects_lowercase=False
    )


FAMILY = Architecture(
    class_names={"image": "CLIPVisionModelWithProjection", "text": "CLIPTextModelWithProjection"},
    mean=(0.48145466, 0.4578275, 0.40821073),
    std=(0.26862954, 0.26130258, 0.27577711),
    get_image_modules=_get_image_modules,
    get_text_modules=_get_text_modules,
)
