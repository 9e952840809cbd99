"""Random primitives: square float32 fields of noise, strokes and blobs, and paths and colors. Points are (x, y)."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

Coordinates = tuple[np.ndarray, np.ndarray]  # The x and the y of each pixel, each (S, S).
_PATH_POINT_COUNT = 24
_SUPERSAMPLING = 3


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def create_coordinates(image_size: int) -> Coordinates:
    y, x = np.mgrid[:image_size, :image_size].astype(np.float32)
    return x, y


def rotate_coordinates(x: np.ndarray, y: np.ndarray, angle: float) -> Coordinates:
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    return x * cos + y * sin, y * cos - x * sin


def sample_noise(rng: Generator, image_size: int, scale: float, aspect_ratio: float = 1.0) -> np.ndarray:
    """Return smooth noise of about unit variance. Features are `scale` pixels high, `aspect_ratio` times as wide."""
    shape = (int(image_size / scale) + 2, int(image_size / (scale * aspect_ratio)) + 2)
    cells = Image.fromarray(rng.standard_normal(shape, np.float32))
    return np.asarray(cells.resize((image_size, image_size), Image.Resampling.BICUBIC))


def sample_fractal_noise(rng: Generator, image_size: int, scale: float, aspect_ratio: float = 1.0) -> np.ndarray:
    """Return the sum of four octaves of `sample_noise`. `scale` is that of the coarsest."""
    finer_octaves = (
        0.6**octave * sample_noise(rng, image_size, max(scale / 2.3**octave, 1), aspect_ratio) for octave in range(1, 4)
    )
    return 0.85 * sum(finer_octaves, sample_noise(rng, image_size, scale, aspect_ratio))


def sample_path(rng: Generator, center: np.ndarray, length: float, jitter: float, curvature: float) -> np.ndarray:
    """Return the (24, 2) points of a random walk whose midpoint is `center`.

    `curvature` is the standard deviation of the heading's cumulative change per step, and `jitter` that of its
    independent noise. Both are in radians.
    """
    count = _PATH_POINT_COUNT
    heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(rng.normal(0, curvature), curvature, count))
    heading += rng.normal(0, jitter, count)
    points = np.cumsum(np.stack([np.cos(heading), np.sin(heading)], 1), 0) * length / count
    return points - points[count // 2] + center


def draw_strokes(rng: Generator, image_size: int, paths: list[np.ndarray], width: float) -> np.ndarray:
    """Return the coverage, from 0 to 1, of antialiased `paths` that taper at their ends."""
    canvas = Image.new("L", (_SUPERSAMPLING * image_size, _SUPERSAMPLING * image_size))
    draw = ImageDraw.Draw(canvas)
    for path in paths:
        widths = width * (0.4 + np.sin(np.linspace(0.2, 2.9, len(path)))) * rng.uniform(0.6, 1.1, len(path))
        points = _SUPERSAMPLING * path
        for start, end, segment_width in zip(points, points[1:], widths, strict=False):
            draw.line([*start, *end], fill=255, width=max(1, round(_SUPERSAMPLING * segment_width)))
    return np.asarray(canvas.reduce(_SUPERSAMPLING), np.float32) / 255


def sample_blob(rng: Generator, image_size: int, center: np.ndarray, radius: float, roughness: float) -> np.ndarray:
    """Return a field that is about 1 at `center`, 0 on an irregular outline and negative outside it."""
    x, y = create_coordinates(image_size)
    x, y = rotate_coordinates(x - float(center[0]), y - float(center[1]), rng.uniform(0, np.pi))
    elongation = sample_log_uniform(rng, 1, 1.7)
    ellipse = 1 - np.hypot(x / elongation, y * elongation) / radius
    return ellipse + roughness * np.clip(sample_fractal_noise(rng, image_size, max(radius * 0.8, 2)), -1.5, 1.5)


def sample_color(rng: Generator, max_saturation: float = 0.6) -> np.ndarray:
    """Return (3,) RGB values from 0 to 1."""
    tint = 1 - rng.uniform(0, max_saturation) * rng.permutation([0, rng.uniform(), 1])
    return (rng.uniform(0.1, 0.95) * tint).astype(np.float32)
