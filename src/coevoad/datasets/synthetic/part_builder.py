"""Composes a part from random solids, with holes, ribs, repeated elements and text as its normal features."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from coevoad.datasets.synthetic.fields import Coordinates, sample_color, sample_log_uniform, sample_noise
from coevoad.datasets.synthetic.materials import sample_material
from coevoad.datasets.synthetic.scene import Layer
from coevoad.datasets.synthetic.shapes import HOLE_SHAPES, SHAPES, compute_bevel_height

_CHARACTERS = list("ABCDEFGHKLMNPRSTUVXZ0123456789+-")


class PartBuilder:
    """Modifies `part` in place. `distance` is a signed distance field, and radii are as in the `shapes` module."""

    def __init__(self, rng: Generator, image_size: int) -> None:
        self._rng, self._image_size = rng, image_size
        self.part = Layer.create_transparent(image_size)
        self.repeated_elements: list[tuple[Layer, np.ndarray]] = []
        self._materials = [sample_material(rng, image_size) for _ in range(rng.integers(1, 4))]

    def add_shape(
        self, distance: np.ndarray, bevel_radius: float, material: Layer | None = None, height_scale: float = 1
    ) -> None:
        """Stack a shape on the part. Without `material`, it gets one of the part's own."""
        material = material or self._materials[self._rng.integers(len(self._materials))]
        alpha, part = np.clip(distance + 0.5, 0, 1), self.part
        # The color extends 3 pixels past the outline, so that the antialiased edge doesn't blend with black.
        opacity = np.maximum(alpha, (part.alpha == 0) & (distance > -3))
        part.blend_material(opacity, material.albedo, float(material.metalness[0, 0]), float(material.gloss[0, 0]))
        base_height = ndimage.uniform_filter(part.height, 25) if part.alpha.any() else 0
        height = base_height + height_scale * compute_bevel_height(distance, bevel_radius) + material.height
        part.height += alpha * (height - part.height)
        part.alpha = np.maximum(part.alpha, alpha)

    def add_solid(self, coordinates: Coordinates, radius_x: float, radius_y: float) -> None:
        """Stack a random shape on the part, with optional ribs and grooves."""
        rng, (x, y), min_radius = self._rng, coordinates, min(radius_x, radius_y)
        distance = self._sample_shape(coordinates, radius_x, radius_y)
        if rng.random() < 0.3:  # Add ribs, which also displace the outline.
            rib_axis = x + y * rng.normal(0, 0.25) if rng.random() < 0.7 else distance
            pitch = sample_log_uniform(rng, 1.2, 5)
            ribs = np.sin(rib_axis / pitch) * (x < radius_x * rng.uniform(-0.2, 2))
            distance = distance + ribs * pitch * rng.uniform(0.3, 1.3)
        else:
            ribs, pitch = 0 * distance, 0
        bevel_radius = max(min_radius if rng.random() < 0.5 else rng.uniform(2, 9), 1)
        self.add_shape(distance, bevel_radius, height_scale=rng.uniform(0.5, 1))
        self.part.height += np.clip(distance, 0, 1) * ribs * pitch * 0.7
        if rng.random() < 0.35:  # Add ridges and grooves that are parallel to the outline.
            for _ in range(rng.integers(1, 5)):
                band = np.exp(-(((distance - min_radius * rng.uniform(0.1, 0.7)) / rng.uniform(1.5, 7)) ** 2))
                self.part.height += band * rng.uniform(-5, 5)
                self.part.albedo *= 1 + band[..., None] * rng.uniform(-0.4, 0.2)

    def add_repeated_elements(self, coordinates: Coordinates, radius_x: float, radius_y: float) -> None:
        """Add a row, a grid or a ring of identical holes, pins or studs."""
        rng, (x, y) = self._rng, coordinates
        if abs(radius_x - radius_y) < 0.2 * radius_x and rng.random() < 0.6:
            count, ring_radius = int(rng.integers(3, 18)), radius_y * rng.uniform(0.4, 0.95)
            position = (np.arctan2(y, x) / (2 * np.pi) + 0.5) * count
            pitch, element_index = min(2 * np.pi * ring_radius / count, radius_y * 0.6), np.floor(position) % count
            local_x, local_y = (position % 1 - 0.5) * 2 * np.pi / count * np.hypot(x, y), np.hypot(x, y) - ring_radius
        else:
            column_count, row_count = int(rng.integers(2, 14)), int(rng.choice([1, 2, 2, 3, 5, 7]))
            step_x = 2 * radius_x * rng.uniform(0.6, 0.9) / column_count
            step_y = 2 * radius_y * (rng.uniform(0.9, 1.1) if row_count == 2 else 0.8 / row_count)
            column = np.clip(np.floor(x / step_x + column_count / 2), 0, column_count - 1)
            row = np.clip(np.floor(y / step_y + row_count / 2), 0, row_count - 1)
            pitch, element_index = min(step_x, step_y), column + column_count * row
            local_x, local_y = x - (column + 0.5 - column_count / 2) * step_x, y - (row + 0.5 - row_count / 2) * step_y
        radius = max(pitch * rng.uniform(0.18, 0.42), 2)
        distance = self._sample_shape((local_x, local_y), radius, radius * float(rng.choice([1, 1, 0.6, 2])))
        roughness = rng.uniform(0, 0.12) * (rng.random() < 0.4) * radius
        distance = distance + roughness * sample_noise(rng, self._image_size, 4)
        element_map = np.where(distance > -3, element_index + 1, 0).astype(np.int16)
        self.repeated_elements.append((self.part.copy(), element_map))
        if rng.random() < 0.35:
            self._cut_hole(distance)
        else:
            bevel_radius = radius * rng.uniform(0.3, 1)
            material = sample_material(rng, self._image_size) if rng.random() < 0.6 else None
            self.add_shape(distance, bevel_radius, material)

    def add_details(self, coordinates: Coordinates, radius_x: float, radius_y: float) -> None:
        """Add a random selection of a central hole, repeated elements and text."""
        rng = self._rng
        if rng.random() < 0.25:
            radius = min(radius_x, radius_y) * rng.uniform(0.2, 0.6)
            self._cut_hole(HOLE_SHAPES[rng.integers(len(HOLE_SHAPES))](rng, *coordinates, radius, radius))
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            self.add_repeated_elements(coordinates, radius_x, radius_y)
        if rng.random() < 0.3:
            self._add_text(coordinates, radius_x, radius_y)

    def _sample_shape(self, coordinates: Coordinates, radius_x: float, radius_y: float) -> np.ndarray:
        return SHAPES[self._rng.integers(len(SHAPES))](self._rng, *coordinates, radius_x, radius_y)

    def _cut_hole(self, distance: np.ndarray) -> None:
        """Cut a through hole, which shows the background, or a dark blind hole."""
        self.part.height -= 3 * np.clip(distance / 3 + 1, 0, 1) ** 2
        if self._rng.random() < 0.6:
            self.part.alpha *= np.clip(0.5 - distance, 0, 1)
        else:
            self.part.albedo *= 1 - self._rng.uniform(0.3, 0.9) * np.clip(distance / 2, 0, 1)[..., None]

    def _add_text(self, coordinates: Coordinates, radius_x: float, radius_y: float) -> None:
        """Add printed or embossed characters."""
        rng, (x, y) = self._rng, coordinates
        font = ImageFont.load_default(int(np.clip(radius_y * rng.uniform(0.2, 0.8), 9, 70)))
        lines = ["".join(rng.choice(_CHARACTERS, rng.integers(1, 7))) for _ in range(rng.integers(1, 3))]
        canvas = Image.new("L", (320, 320))
        ImageDraw.Draw(canvas).text((160, 160), "\n".join(lines), 255, font, "mm", stroke_width=int(rng.integers(2)))
        rows, columns = y + 160 + radius_y * rng.uniform(-0.3, 0.3), x + 160 + radius_x * rng.uniform(-0.4, 0.4)
        coverage = ndimage.map_coordinates(np.asarray(canvas, np.float32) / 255, [rows, columns], order=1)
        if rng.random() < 0.6:
            self.part.blend_material(coverage * rng.uniform(0.5, 1), sample_color(rng))
        else:
            self.part.height += ndimage.uniform_filter(coverage, 3) * rng.uniform(-2.5, 2.5)
