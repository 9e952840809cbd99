"""Renders a scene with random lighting and a random camera."""

import io

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from coevoad.datasets.synthetic.fields import sample_color, sample_log_uniform, sample_noise
from coevoad.datasets.synthetic.scene import Layer, Scene


class Renderer:
    """All random values are sampled at construction, so two renderings differ only where their scenes do."""

    def __init__(self, rng: Generator, image_size: int) -> None:
        azimuth, tilt = rng.uniform(0, 2 * np.pi), rng.uniform(0.15, 1.1)
        self._light_direction = (float(tilt * np.cos(azimuth)), float(tilt * np.sin(azimuth)))
        self._ambient = rng.uniform(0.2, 0.6)
        self._shininess = sample_log_uniform(rng, 8, 90)
        self._ring_light_radius = rng.uniform(0.2, 0.7) if rng.random() < 0.4 else None
        self._environment_map = np.clip(0.8 + rng.uniform(0.2, 0.55) * _sample_environment_map(rng), 0.05, 2)
        self._shadow_strength, self._shadow_radius = rng.uniform(0, 0.6), rng.uniform(2, 12)
        log_exposure = rng.uniform(0.02, 0.16) * sample_noise(rng, image_size, image_size / rng.uniform(0.7, 2.5))
        exposure = np.exp(log_exposure)[..., None] * rng.uniform(0.8, 1.25)
        self._exposure = exposure * (1 + 0.05 * (sample_color(rng) - 0.5))
        self._blur_sigma = rng.uniform(0.3, 0.9)
        noise_std = sample_log_uniform(rng, 0.002, 0.02)
        self._sensor_noise = noise_std * rng.standard_normal((image_size, image_size, 1), np.float32)
        self._is_grayscale = rng.random() < 0.3
        self._jpeg_quality = int(rng.integers(75, 98))

    def render_scene(self, scene: Scene) -> np.ndarray:
        """Return (S, S, 3) intensities from 0 to 1, without sensor noise."""
        foreground, alpha = self._shade_layer(scene.part, scene.is_photograph), scene.part.alpha[..., None]
        if scene.is_photograph:
            return np.clip(foreground * alpha + scene.background * (1 - alpha), 0, 1)
        background = scene.background * (1 - self._shadow_strength * self._compute_shadow(scene.part)[..., None])
        image = (foreground * alpha + background * (1 - alpha)) * self._exposure
        if self._is_grayscale:
            image = image.mean(2, keepdims=True).repeat(3, 2)
        return np.clip(ndimage.gaussian_filter(image, (self._blur_sigma, self._blur_sigma, 0), truncate=2.5), 0, 1)

    def simulate_sensor(self, scene: Scene, image: np.ndarray) -> np.ndarray:
        """Return `image` as uint8. Unless `scene` is a photograph, add sensor noise and JPEG artifacts."""
        intensities = image if scene.is_photograph else image + self._sensor_noise
        pixels = np.clip(255 * intensities + 0.5, 0, 255).astype(np.uint8)
        if scene.is_photograph:
            return pixels
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=self._jpeg_quality)
        return np.asarray(Image.open(buffer))

    def _compute_shadow(self, part: Layer) -> np.ndarray:
        (light_x, light_y), radius = self._light_direction, self._shadow_radius
        blurred = ndimage.uniform_filter(ndimage.uniform_filter(part.alpha, int(radius) + 2), int(radius) + 2)
        return ndimage.shift(blurred, (-round(light_y * radius), -round(light_x * radius)), order=0, mode="nearest")

    def _shade_layer(self, part: Layer, diffuse_only: bool) -> np.ndarray:
        """With `diffuse_only`, flat areas keep their albedo exactly, which a photograph needs as it is already lit."""
        slope_y, slope_x = np.gradient(part.height)
        normal_z = 1 / np.sqrt(1 + slope_x**2 + slope_y**2)
        normal_x, normal_y = -slope_x * normal_z, -slope_y * normal_z
        light_x, light_y = self._light_direction
        lambertian = np.clip(normal_x * light_x + normal_y * light_y + normal_z, 0, None)
        diffuse = self._ambient + (1 - self._ambient) * lambertian
        if diffuse_only:
            return part.albedo * diffuse[..., None]
        center = len(self._environment_map) / 2 - 0.5
        reflection = ndimage.map_coordinates(
            self._environment_map, [(normal_y + 1) * center, (normal_x + 1) * center], order=1
        )
        if self._ring_light_radius is None:
            squared_highlight_distance = (normal_x - light_x / 2) ** 2 + (normal_y - light_y / 2) ** 2
        else:
            squared_highlight_distance = 4 * (np.hypot(normal_x, normal_y) - self._ring_light_radius) ** 2
        specular = part.gloss * np.exp(-self._shininess * squared_highlight_distance)
        occlusion = np.clip((ndimage.uniform_filter(part.height, 11) - part.height) / 7, 0, 0.6)
        shading = (diffuse + part.metalness * (reflection * (0.4 + 0.6 * normal_z) - diffuse)) * (1 - occlusion)
        return part.albedo * shading[..., None] + specular[..., None]


def _sample_environment_map(rng: Generator) -> np.ndarray:
    """Return the (64, 64) brightness that polished metal reflects, indexed by the y and x of its surface normal."""
    return sample_noise(rng, 64, rng.uniform(10, 28)) + 0.3 * sample_noise(rng, 64, 6)
