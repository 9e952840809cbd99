"""The demo's four products, each of which renders any number of distinct instances. No model is trained on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from coevoad.datasets.synthetic.defects import add_defect
from coevoad.datasets.synthetic.fields import create_coordinates, rotate_coordinates, sample_fractal_noise, sample_noise
from coevoad.datasets.synthetic.renderer import Renderer
from coevoad.datasets.synthetic.scene import Layer, Scene
from coevoad.datasets.synthetic.shapes import compute_bevel_height
from coevoad.seeding import create_rng

Color = tuple[float, float, float]
_IMAGE_SIZE = 448
# A defect is sampled again until it changes this many pixels by this much, on a scale from 0 to 1.
_MIN_DEFECT_PIXEL_COUNT, _MIN_DEFECT_DIFFERENCE = 200, 0.15


class _InstanceBuilder:
    """Builds one instance, with a small random shift and rotation. Positions are in pixels from its center."""

    def __init__(self, rng: Generator) -> None:
        x, y = (axis - _IMAGE_SIZE / 2 - np.float32(rng.uniform(-4, 4)) for axis in create_coordinates(_IMAGE_SIZE))
        self.x, self.y = rotate_coordinates(x, y, rng.uniform(-0.03, 0.03))
        self._rng, self.radius = rng, np.hypot(x, y)
        self.part = Layer.create_transparent(_IMAGE_SIZE)

    def create_box(self, x: float, y: float, width: float, height: float) -> np.ndarray:
        return np.minimum(width / 2 - np.abs(self.x - x), height / 2 - np.abs(self.y - y))

    def create_disk(self, x: float, y: float, radius: float) -> np.ndarray:
        return radius - np.hypot(self.x - x, self.y - y)

    def draw_text(self, text: str, font_size: int, x: float, y: float) -> np.ndarray:
        """Return the coverage, from 0 to 1, of `text` centered on (`x`, `y`)."""
        canvas, center = Image.new("L", (_IMAGE_SIZE, _IMAGE_SIZE)), _IMAGE_SIZE / 2
        ImageDraw.Draw(canvas).text((center + x, center + y), text, 255, ImageFont.load_default(font_size), "mm")
        rows, columns = ((axis + center).round().clip(0, _IMAGE_SIZE - 1).astype(int) for axis in (self.y, self.x))
        return np.asarray(canvas, np.float32)[rows, columns] / 255

    def add_shape(
        self, distance: np.ndarray, color: Color, bevel_radius: float, metalness: float = 0, gloss: float = 0.1
    ) -> None:
        """`distance` is a signed distance field that is positive inside, as from `create_box` or `create_disk`."""
        alpha = np.clip(distance + 0.5, 0, 1)
        texture = 1 + 0.02 * sample_fractal_noise(self._rng, _IMAGE_SIZE, 3)[..., None]
        opacity = np.maximum(alpha, (self.part.alpha == 0) & (distance > -3))
        self.part.blend_material(opacity, np.array(color, np.float32) * texture, metalness, gloss)
        self.part.height += compute_bevel_height(distance, bevel_radius)
        self.part.alpha = np.maximum(self.part.alpha, alpha)


def _build_washer(builder: _InstanceBuilder) -> None:
    ring = np.minimum(175 - builder.radius, builder.radius - 78)
    builder.add_shape(ring, (0.72, 0.73, 0.76), 7, metalness=0.5, gloss=0.3)


def _build_gear(builder: _InstanceBuilder) -> None:
    outer_radius = 168 + 14 * np.clip(1.6 * np.sin(20 * np.arctan2(builder.y, builder.x)), -1, 1)
    bore = np.maximum(builder.create_disk(0, 0, 38), builder.create_box(0, -40, 20, 24))
    builder.add_shape(np.minimum(outer_radius - builder.radius, -bore), (0.8, 0.64, 0.3), 5, metalness=0.5, gloss=0.3)
    builder.part.height -= 5 * np.clip(np.minimum(128 - builder.radius, builder.radius - 72) / 5, 0, 1)


def _build_tablet(builder: _InstanceBuilder) -> None:
    builder.add_shape(165 - builder.radius, (0.8, 0.78, 0.74), 22)
    builder.part.height -= 0.7 * np.clip(7 - np.abs(builder.y), 0, None)


def _build_circuit_board(builder: _InstanceBuilder) -> None:
    holes = np.max([builder.create_disk(x, y, 10) for x in (-165, 165) for y in (-115, 115)], 0)
    builder.add_shape(np.minimum(builder.create_box(0, 0, 380, 280), -holes), (0.05, 0.4, 0.2), 2)
    for x in range(-102, -17, 14):  # Add a trace, a pair of pins and a pad.
        builder.add_shape(builder.create_box(x, 45, 4, 130), (0.12, 0.55, 0.28), 0.6)
        builder.add_shape(builder.create_box(x, -25, 6, 116), (0.8, 0.8, 0.8), 1.5, metalness=0.5)
        builder.add_shape(builder.create_box(x, 112, 9, 26), (0.85, 0.7, 0.25), 1, metalness=0.5)
    builder.add_shape(builder.create_box(-60, -25, 112, 84), (0.1, 0.1, 0.11), 3)
    for y in (-80, -40, 0):  # Add a capacitor's terminals and body.
        builder.add_shape(builder.create_box(90, y, 52, 18), (0.8, 0.8, 0.8), 2, metalness=0.5)
        builder.add_shape(builder.create_box(90, y, 34, 19), (0.6, 0.42, 0.25), 2)
    text = builder.draw_text("CTRL-7", 22, 90, 70) + 0.7 * builder.draw_text("MX240", 22, -60, -25)
    builder.part.blend_material(text, np.full(3, 0.9, np.float32))


@dataclass(frozen=True)
class Product:
    build_part: Callable[[_InstanceBuilder], None]
    background_color: Color
    defect_types: tuple[str, ...]

    def render_image(self, rng: Generator, defect_type: str | None = None, has_ink_dot: bool = False) -> np.ndarray:
        """Return a new instance as (448, 448, 3) uint8: normal, or with a clearly visible defect of `defect_type`."""
        builder, renderer = _InstanceBuilder(rng), Renderer(create_rng("demo studio", 0), _IMAGE_SIZE)
        self.build_part(builder)
        if has_ink_dot:
            dot = builder.create_disk(rng.uniform(-70, 70), rng.uniform(55, 95), 17)
            builder.part.blend_material(np.clip(dot, 0, 1), np.array((0.1, 0.2, 0.75), np.float32))
        texture = 1 + 0.03 * sample_noise(rng, _IMAGE_SIZE, 2)[..., None]
        scene = Scene(builder.part, np.array(self.background_color, np.float32) * texture)
        image = normal_image = renderer.render_scene(scene)
        while defect_type and not _has_visible_defect(image, normal_image):
            anomalous_scene = replace(scene, part=scene.part.copy())
            add_defect(rng, anomalous_scene, defect_type)
            image = renderer.render_scene(anomalous_scene)
        pixels = 255 * image * rng.uniform(0.96, 1.04) + rng.normal(0, 1.2, image.shape)
        return pixels.clip(0, 255).astype(np.uint8)


def _has_visible_defect(image: np.ndarray, normal_image: np.ndarray) -> bool:
    return bool((np.abs(image - normal_image).max(2) > _MIN_DEFECT_DIFFERENCE).sum() >= _MIN_DEFECT_PIXEL_COUNT)


PRODUCTS = {
    "washer": Product(_build_washer, (0.08, 0.09, 0.11), ("scratch", "chip", "stain")),
    "gear": Product(_build_gear, (0.1, 0.13, 0.2), ("chip", "crack", "hole")),
    "tablet": Product(_build_tablet, (0.12, 0.12, 0.13), ("crack", "chip", "hole")),
    "circuit board": Product(_build_circuit_board, (0.8, 0.8, 0.8), ("scratch", "contamination", "chip")),
}
