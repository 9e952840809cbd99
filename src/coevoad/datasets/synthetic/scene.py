"""A scene: a height map with a material at each pixel, in front of a background."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Layer:
    """`albedo` is (S, S, 3), and the others are (S, S). `height` is in pixels, and the others are from 0 to 1."""

    albedo: np.ndarray
    height: np.ndarray
    metalness: np.ndarray
    gloss: np.ndarray
    alpha: np.ndarray

    @classmethod
    def from_albedo(cls, albedo: np.ndarray, alpha: np.ndarray) -> Layer:
        """Return a flat, matte layer."""
        return cls(albedo, np.zeros_like(alpha), np.zeros_like(alpha), np.zeros_like(alpha), alpha)

    @classmethod
    def create_transparent(cls, image_size: int) -> Layer:
        shape = (image_size, image_size)
        return cls.from_albedo(np.zeros((*shape, 3), np.float32), np.zeros(shape, np.float32))

    def get_channels(self) -> list[np.ndarray]:
        return [self.albedo, self.height, self.metalness, self.gloss, self.alpha]

    def copy(self) -> Layer:
        return Layer(*(channel.copy() for channel in self.get_channels()))

    def blend_material(self, opacity: np.ndarray, albedo: np.ndarray, metalness: float = 0, gloss: float = 0) -> None:
        """Interpolate in place toward the given material, by the (S, S) `opacity`."""
        self.albedo += opacity[..., None] * (albedo - self.albedo)
        self.metalness += opacity * (metalness - self.metalness)
        self.gloss += opacity * (gloss - self.gloss)


@dataclass
class Scene:
    """The input of `Renderer`.

    Attributes:
        background: (S, S, 3), from 0 to 1.
        repeated_elements: For each set of identical elements, the part before they were added, and an (S, S) map that
            is positive where they are.
        is_photograph: True if the albedo is a real image, which already includes lighting and sensor noise.
    """

    part: Layer
    background: np.ndarray
    repeated_elements: list[tuple[Layer, np.ndarray]] = field(default_factory=list)
    is_photograph: bool = False

    @property
    def image_size(self) -> int:
        return len(self.background)
