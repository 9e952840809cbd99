"""Checks that reject an image in which the part can't be seen."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from coevoad.errors import ImageError
from coevoad.inference.encoded_image import EncodedImage
from coevoad.model.model import Model
from coevoad.preprocessing.config import ImagingConfig
from coevoad.preprocessing.image_stats import QualityConfig

_LIGHT_ADVICE = "check the light, the exposure and the lens"
# In the order in which they are reported, and in which an exported file numbers them.
_MESSAGES = {
    "black": "camera fault: the frame is all black (brightness={brightness:.0f}); " + _LIGHT_ADVICE,
    "overexposed": "camera fault: the frame is blown out (brightness={brightness:.0f}); " + _LIGHT_ADVICE,
    "blank": "camera fault: the frame is blank, as with no part in view (contrast={contrast:.1f}); "
    + _LIGHT_ADVICE
    + ", or adapt to such frames",
    "lost_rows": "camera fault: rows of the frame are lost; check the camera's connection",
    "wrong_size": "the image is {size[0]} x {size[1]}, not of the good images' size, "
    "{limits.size[0]} x {limits.size[1]}: adapt to this camera",
    "low_detail": "the frame shows far less than the good images: edge_density={edge_density:.2f} is below "
    "min_edge_density={limits.min_edge_density:.2f}; the part is missing, partly out of view, unlit or blurred",
    "blurred": "the frame is blurred: sharpness={sharpness:.2f} is below min_sharpness={limits.min_sharpness:.2f}; "
    "check the focus",
    "wrong_part": "the frame does not show the part that the model was adapted to: its similarity is below "
    "min_similarity={limits.min_similarity:.2f}",
}
QUALITY_CHECKS = tuple(_MESSAGES)


def run_quality_checks(model: Model, image: EncodedImage) -> dict[str, Tensor]:
    """Return, for each of `QUALITY_CHECKS` that applies to `model`, a scalar that is True if `image` fails it."""
    stats, limits, config = image.stats, model.config.image_limits, model.config.imaging.quality
    is_blank = detect_blank_image(image, model.config.imaging)
    if limits and limits.blank_brightness is not None:
        tolerance = config.blank_brightness_tolerance * limits.blank_brightness + config.blank_brightness_margin
        is_blank = is_blank & (
            ((stats.brightness - limits.blank_brightness).abs() > tolerance) | (stats.intensity_span == 0)
        )
    failures = {
        "black": is_blank & (stats.brightness < config.dark_brightness),
        "overexposed": is_blank & (stats.brightness > config.bright_brightness),
        "blank": is_blank,
        "lost_rows": stats.has_lost_rows > 0,
    }
    if limits is None:
        return failures
    if limits.size:
        failures["wrong_size"] = detect_size_mismatch(image.size, limits.size, config)
    # An edge that is stronger than any normal image's is a defect's, which can also lower sharpness and similarity.
    has_no_strong_edge = stats.contrast < limits.max_contrast
    return failures | {
        "low_detail": stats.edge_density < limits.min_edge_density,
        "blurred": has_no_strong_edge & (stats.sharpness < limits.min_sharpness),
        "wrong_part": has_no_strong_edge & (compute_mean_similarity(model, image) < limits.min_similarity),
    }


def find_quality_error(model: Model, image: EncodedImage) -> ImageError | None:
    """Return the error for the first check that `image` fails."""
    name = next((name for name, has_failed in run_quality_checks(model, image).items() if has_failed), None)
    if name is None:
        return None
    values = {key: float(value) for key, value in image.stats.get_tensors().items()}
    return ImageError(_MESSAGES[name].format(size=image.grid.size, limits=model.config.image_limits, **values))


def detect_blank_image(image: EncodedImage, imaging: ImagingConfig) -> Tensor:
    stats, config = image.stats, imaging.quality
    is_clipped = (stats.brightness < config.dark_brightness) | (stats.brightness > config.bright_brightness)
    # An image that is smaller than a view is soft because it was upsampled.
    is_soft = (stats.sharpness < config.soft_sharpness) & (image.size.min() >= imaging.view_size)
    min_contrast = torch.where(is_clipped, config.clipped_contrast, config.noise_contrast)
    return stats.contrast < torch.where(is_soft, config.soft_contrast, min_contrast)


def detect_size_mismatch(size: Tensor, expected_size: tuple[int, int], config: QualityConfig) -> Tensor:
    return (size / size.new_tensor(expected_size) - 1).abs().max() > config.size_tolerance


def compute_mean_similarity(model: Model, image: EncodedImage) -> Tensor:
    """Return the cosine similarity between the image's embedding and the mean of the model's normal images."""
    embedding = model.scorer.embed_image(image.outputs)
    return cosine_similarity(embedding, model.scorer_weights["mean_embedding"].to(embedding.device), 0)
