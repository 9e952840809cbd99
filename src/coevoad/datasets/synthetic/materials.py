"""Random materials and backgrounds. Their textures are normal features, not defects."""

import numpy as np
from numpy.random import Generator

from coevoad.datasets.synthetic.fields import (
    create_coordinates,
    rotate_coordinates,
    sample_color,
    sample_fractal_noise,
    sample_log_uniform,
    sample_noise,
)
from coevoad.datasets.synthetic.scene import Layer


def _sample_plain_texture(rng: Generator, size: int) -> np.ndarray:
    return 0.15 * sample_fractal_noise(rng, size, sample_log_uniform(rng, 2, 90))


def _sample_grainy_texture(rng: Generator, size: int) -> np.ndarray:
    return 0.6 * sample_fractal_noise(rng, size, sample_log_uniform(rng, 1.5, 9), sample_log_uniform(rng, 1, 2.5))


def _sample_brushed_texture(rng: Generator, size: int) -> np.ndarray:
    lines = sample_fractal_noise(rng, size, sample_log_uniform(rng, 1.2, 7), sample_log_uniform(rng, 4, 150))
    bands = sample_noise(rng, size, sample_log_uniform(rng, 20, 90), 6)
    texture = 0.55 * lines + 0.4 * bands + 0.25 * sample_noise(rng, size, 1.3)
    return texture.T if rng.random() < 0.5 else texture


def _sample_mottled_texture(rng: Generator, size: int) -> np.ndarray:
    return 0.6 * sample_fractal_noise(rng, size, sample_log_uniform(rng, 10, 70)) + 0.3 * sample_noise(rng, size, 1.5)


def _sample_speckled_texture(rng: Generator, size: int) -> np.ndarray:
    noise = sample_noise(rng, size, sample_log_uniform(rng, 2, 7), sample_log_uniform(rng, 1, 3))
    speckles = np.clip(3 * (noise - rng.uniform(0.6, 1.2)), 0, 2)
    return float(rng.choice([-1, 1])) * speckles + 0.3 * sample_noise(rng, size, 2)


def _sample_veined_texture(rng: Generator, size: int) -> np.ndarray:
    x, _ = rotate_coordinates(*create_coordinates(size), rng.uniform(0, np.pi))
    phase = x / sample_log_uniform(rng, 1.5, 8)
    distortion = rng.uniform(1, 5) * sample_fractal_noise(rng, size, rng.uniform(80, 220), 2)
    return 0.6 * np.sin(phase + distortion) + 0.3 * sample_noise(rng, size, 1.5, 5)


def _sample_cellular_texture(rng: Generator, size: int) -> np.ndarray:
    return 2.2 * np.sqrt(np.abs(sample_noise(rng, size, sample_log_uniform(rng, 4, 16)))) - 1.7


def _sample_woven_texture(rng: Generator, size: int) -> np.ndarray:
    x, y = rotate_coordinates(*create_coordinates(size), rng.uniform(0, np.pi) * (rng.random() < 0.6))
    pitch, distortion = sample_log_uniform(rng, 0.9, 7), rng.uniform(0, 0.5)
    warp = np.sin(x / pitch + distortion * sample_noise(rng, size, 50))
    weft = np.sin(y / (pitch * rng.uniform(0.8, 1.25)) + distortion * sample_noise(rng, size, 50))
    patterns = (warp * weft, np.maximum(warp, weft), np.clip(4 * (1 - warp - weft), -1, 1), warp)
    return 1.4 * patterns[rng.integers(4)] + 0.35 * sample_noise(rng, size, 1.5)


# Each texture's sampler, its probability on an object, and its probability on a sheet.
_TEXTURE_SAMPLERS, _OBJECT_PROBABILITIES, _SHEET_PROBABILITIES = zip(
    (_sample_plain_texture, 0.38, 0.05),
    (_sample_grainy_texture, 0.2, 0.15),
    (_sample_brushed_texture, 0.17, 0.22),
    (_sample_mottled_texture, 0.1, 0.1),
    (_sample_speckled_texture, 0.04, 0.1),
    (_sample_veined_texture, 0.03, 0.1),
    (_sample_cellular_texture, 0.04, 0.08),
    (_sample_woven_texture, 0.04, 0.2),
    strict=True,
)


def sample_material(rng: Generator, image_size: int, is_sheet: bool = False) -> Layer:
    """Return an opaque layer that fills the image. With `is_sheet`, its texture has more contrast."""
    probabilities = _SHEET_PROBABILITIES if is_sheet else _OBJECT_PROBABILITIES
    texture = _TEXTURE_SAMPLERS[rng.choice(len(_TEXTURE_SAMPLERS), p=probabilities)](rng, image_size)
    metalness = rng.uniform(0.6, 1) * (rng.random() < (0.25 if is_sheet else 0.45))
    base_color = np.clip(sample_color(rng, 0.35) + 0.15, 0, 0.9) if metalness else sample_color(rng, 0.85)
    contrast = sample_log_uniform(rng, 0.04, 0.3 if is_sheet else 0.2) * rng.uniform(0.85, 1.15, 3).astype(np.float32)
    wear = 1 + rng.uniform(0, 0.06) * sample_fractal_noise(rng, image_size, rng.uniform(40, 160))
    albedo = base_color * np.exp(contrast * texture[..., None]) * wear[..., None]
    ones = np.ones((image_size, image_size), np.float32)
    gloss = rng.uniform(0.1, 0.9) * (rng.random() < 0.65) * (0.3 if is_sheet else 1)
    return Layer(albedo, texture * sample_log_uniform(rng, 0.05, 0.7), ones * metalness, ones * gloss, ones)


def sample_background(rng: Generator, image_size: int) -> np.ndarray:
    """Return an (S, S, 3) albedo, plain or textured. Half of them have dust, which is not a defect of the part."""
    if rng.random() < 0.3:
        albedo = sample_material(rng, image_size).albedo
    else:
        colors = (sample_color(rng, 0.8), np.full(3, rng.uniform(0.01, 0.15)), np.full(3, rng.uniform(0.65, 1.2)))
        color = colors[rng.integers(3)].astype(np.float32)
        albedo = color * (1 + 0.1 * _sample_plain_texture(rng, image_size)[..., None])
    if rng.random() < 0.5:
        dust = np.clip(sample_noise(rng, image_size, rng.uniform(1.5, 4)) - rng.uniform(2.7, 3.3), 0, 1)
        albedo = albedo + dust[..., None] * (0.45 - albedo) * rng.uniform(0.5, 2)
    return albedo
