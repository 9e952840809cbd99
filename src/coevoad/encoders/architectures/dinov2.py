"""DINOv2, which has no text encoder."""

from coevoad.encoders.architecture import Architecture, ImageEncoderModules

FAMILY = Architecture(
    class_names={"image": "Dinov2Model"},
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    get_image_modules=lambda model: ImageEncoderModules(model.embeddings, model.encoder.layer, prefix_token_count=1),
)
