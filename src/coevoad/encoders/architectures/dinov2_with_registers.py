"""DINOv2 with register tokens, which are between the class token and the patch tokens."""

from dataclasses import replace

from coevoad.encoders.architecture import ImageEncoderModules
from coevoad.encoders.architectures import dinov2

FAMILY = replace(
    dinov2.FAMILY,
    class_names={"image": "Dinov2WithRegistersModel"},
    get_image_modules=lambda model: ImageEncoderModules(
        model.embeddings, model.encoder.layer, prefix_token_count=1 + model.config.num_register_tokens
    ),
)
