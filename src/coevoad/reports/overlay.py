"""Renders anomaly maps over images. The color scale is fixed, not normalized per image, so low scores stay clear."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from coevoad.inference.results import Result
from coevoad.model.config import Thresholds
from coevoad.model.model import Model
from coevoad.preprocessing.ignore_mask import IgnoreMask
from coevoad.preprocessing.resize import resize_map_array

MAX_OVERLAY_SIZE = 2048
# RGBA color stops: transparent (twice), blue, yellow at the model's region threshold, and red at 1.
_COLORS = np.array([(40, 90, 255, 0), (40, 90, 255, 0), (40, 170, 255, 70), (255, 220, 40, 140), (255, 30, 30, 170)])


def colorize_anomaly_map(anomaly_map: np.ndarray, thresholds: Thresholds) -> Image.Image:
    """Convert `anomaly_map`, (H, W) in [0, 1], to an image with an RGBA palette."""
    region_threshold = min(thresholds.region, 0.99)
    stops = [0, 0.45 * region_threshold, 0.75 * region_threshold, region_threshold, 1]
    palette = np.stack([np.interp(np.linspace(0, 1, 256), stops, channel) for channel in _COLORS.T], 1)
    layer = Image.fromarray((anomaly_map * 255 + 0.5).astype(np.uint8))
    layer.putpalette(palette.astype(np.uint8).tobytes(), "RGBA")
    return layer


def render_color_legend(thresholds: Thresholds) -> str:
    """Return the color scale from 0 to 1, as a data URL."""
    return to_data_url(colorize_anomaly_map(np.linspace(0, 1, 160)[None], thresholds), "png")


def create_thumbnail(image: Image.Image, max_size: int) -> Image.Image:
    """Return a copy of `image` with the same aspect ratio, and with a width and height of at most `max_size`."""
    scale = min(max_size / max(image.size), 1)
    width, height = (max(round(length * scale), 1) for length in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)


def blend_anomaly_map(
    image: Image.Image, anomaly_map: np.ndarray, thresholds: Thresholds, max_size: int = MAX_OVERLAY_SIZE
) -> Image.Image:
    """Return a thumbnail of `image` with the colorized `anomaly_map` composited over it."""
    overlay = create_thumbnail(image, max_size)
    layer = colorize_anomaly_map(resize_map_array(anomaly_map, *overlay.size), thresholds).convert("RGBA")
    overlay.paste(layer, mask=layer)
    return overlay


def render_overlay(image: Image.Image, result: Result, model: Model) -> Image.Image:
    """Draw the anomaly map, the ignore mask and the regions' boxes: green if accepted, otherwise white."""
    overlay = blend_anomaly_map(image, result.coarse_map, model.config.thresholds)
    if model.ignore_mask:
        _draw_ignore_mask(overlay, model.ignore_mask)
    scale, stroke = overlay.width / image.width, max(round(max(overlay.size) / 350), 1)
    draw = ImageDraw.Draw(overlay)
    for region in result.regions:
        left, top, right, bottom = (coordinate * scale for coordinate in region.box)
        color = "lime" if region.accepted else "white"
        draw.rectangle((left - stroke, top - stroke, right + stroke, bottom + stroke), outline=color, width=stroke)
    return overlay


def _draw_ignore_mask(overlay: Image.Image, ignore_mask: IgnoreMask) -> None:
    """Hatch the ignored pixels in place, and write the masked fraction in the bottom left corner."""
    is_ignored = np.asarray(Image.fromarray(ignore_mask.mask).resize(overlay.size, Image.Resampling.NEAREST))
    stroke = max(max(overlay.size) // 200, 1)
    is_stripe = np.add.outer(np.arange(overlay.height), np.arange(overlay.width)) // stroke % 4 == 0
    overlay.paste("magenta", mask=Image.fromarray(is_ignored & is_stripe))
    label, font_size = f"{ignore_mask.masked_fraction:.1%} ignored", max(max(overlay.size) // 30, 10)
    ImageDraw.Draw(overlay).text(
        (2, overlay.height - 2), label, "white", anchor="lb", font_size=font_size, stroke_width=2, stroke_fill="black"
    )


def compress_image(image: Image.Image, image_format: str, quality: int = 82) -> bytes:
    """Return the bytes of a "jpeg" or "png" file. `quality` applies only to JPEG."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **({"quality": quality} if image_format == "jpeg" else {"compress_level": 1}))
    return buffer.getvalue()


def to_data_url(image: Image.Image, image_format: str = "jpeg") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(compress_image(image, image_format)).decode()}"
