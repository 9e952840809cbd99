"""Random shapes, as approximate signed distance fields: in pixels, positive inside the outline and negative outside.

Each shape is centered on the origin of `x` and `y`, and extends about `radius_x` and `radius_y` from it.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from coevoad.datasets.synthetic.fields import sample_log_uniform


def sample_box(rng: Generator, x: np.ndarray, y: np.ndarray, radius_x: float, radius_y: float) -> np.ndarray:
    corner_radius = min(radius_x, radius_y) * float(rng.choice([0.05, 0.2, 0.5, 1]))
    offset_x, offset_y = np.abs(x) - radius_x + corner_radius, np.abs(y) - radius_y + corner_radius
    outer_distance = np.hypot(np.maximum(offset_x, 0), np.maximum(offset_y, 0))
    return corner_radius - outer_distance - np.minimum(np.maximum(offset_x, offset_y), 0)


def _sample_ellipse(rng: Generator, x: np.ndarray, y: np.ndarray, radius_x: float, radius_y: float) -> np.ndarray:
    return (1 - np.hypot(x / radius_x, y / radius_y)) * min(radius_x, radius_y)


def _sample_polygon(rng: Generator, x: np.ndarray, y: np.ndarray, radius_x: float, radius_y: float) -> np.ndarray:
    sector = 2 * np.pi / int(rng.choice([3, 5, 6, 8]))
    x, y = x / radius_x, y / radius_y
    return (0.85 - np.hypot(x, y) * np.cos(np.arctan2(y, x) % sector - sector / 2)) * min(radius_x, radius_y)


def _sample_gear(rng: Generator, x: np.ndarray, y: np.ndarray, radius_x: float, radius_y: float) -> np.ndarray:
    tooth_count = int(sample_log_uniform(rng, 3, 40))
    wave = np.clip(rng.uniform(1, 3) * np.sin(tooth_count * np.arctan2(y, x)), -1, 1)
    modulation = wave * min(0.18, 1.2 / tooth_count)
    return (0.92 - np.hypot(x / radius_x, y / radius_y) * (1 + modulation)) * min(radius_x, radius_y)


def _sample_lobed_shape(rng: Generator, x: np.ndarray, y: np.ndarray, radius_x: float, radius_y: float) -> np.ndarray:
    angle = np.arctan2(y / radius_y, x / radius_x)
    modulation = sum(rng.uniform(0, 0.22) / order * np.sin(order * angle + rng.uniform(0, 7)) for order in (2, 3, 4))
    return (1 - np.hypot(x / radius_x, y / radius_y) * (1 + modulation)) * min(radius_x, radius_y)


def _sample_tapered_bar(rng: Generator, x: np.ndarray, y: np.ndarray, radius_x: float, radius_y: float) -> np.ndarray:
    profile = np.interp(x, np.linspace(-radius_x, radius_x, 5), rng.uniform(0.35, 1.1, 5)).astype(np.float32)
    return np.minimum(radius_y * profile - np.abs(y), 2 * (radius_x - np.abs(x)))


# Entries are chosen uniformly, so a repeated one is more likely.
HOLE_SHAPES: tuple[Callable[..., np.ndarray], ...] = (
    *[sample_box] * 3,
    *[_sample_ellipse] * 2,
    _sample_polygon,
    _sample_gear,
)
SHAPES = (*HOLE_SHAPES, _sample_lobed_shape, _sample_tapered_bar)


def compute_bevel_height(distance: np.ndarray, bevel_radius: float) -> np.ndarray:
    """Return the height map of a shape whose edge is a quarter circle of `bevel_radius` pixels."""
    return bevel_radius * np.sqrt(1 - (1 - np.clip(distance / bevel_radius, 0, 1)) ** 2)
