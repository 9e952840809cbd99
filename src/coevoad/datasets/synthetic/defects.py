"""Synthetic defects, one function for each defect type.

Each modifies `scene.part` in place, near `center` (x, y) and at a scale of `size` pixels. It returns the defect's
(S, S) bool mask, or None if the scene has no suitable location.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from coevoad.datasets.synthetic.fields import (
    create_coordinates,
    draw_strokes,
    sample_blob,
    sample_color,
    sample_fractal_noise,
    sample_log_uniform,
    sample_noise,
    sample_path,
)
from coevoad.datasets.synthetic.scene import Scene


def _sample_point(rng: Generator, mask: np.ndarray) -> np.ndarray | None:
    """Return the (x, y) of a random nonzero pixel of `mask`, or None if it has none."""
    rows, columns = np.nonzero(mask)
    if not len(rows):
        return None
    index = rng.integers(len(rows))
    return np.array([columns[index], rows[index]], float)


def _compute_edge_mask(scene: Scene) -> np.ndarray:
    foreground = scene.part.alpha > 0.5
    return foreground & ~ndimage.minimum_filter(foreground, 3)


def _sample_contrasting_color(rng: Generator, scene: Scene, point: np.ndarray) -> np.ndarray:
    """Return the part's color at `point`, blended toward white or black."""
    color = scene.part.albedo[int(point[1]), int(point[0])]
    is_lighter = rng.random() > color.mean()
    return color + rng.uniform(0.2, 0.8) * (float(is_lighter) - color)


def _apply_smoothstep(values: np.ndarray) -> np.ndarray:
    return values**2 * (3 - 2 * values)


def _add_scratch(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    path = sample_path(rng, center, size * rng.uniform(3, 8), 0.02, 0.02)
    parallel_paths = [
        path[rng.integers(8) : -rng.integers(1, 8)] + rng.normal(0, 3, 2) for _ in range(rng.choice([0, 0, 2, 5]))
    ]
    strokes = draw_strokes(rng, scene.image_size, [path, *parallel_paths], sample_log_uniform(rng, 0.8, 3.5))
    coverage = strokes * np.clip(0.9 + 0.4 * sample_noise(rng, scene.image_size, 3), 0, 1)
    scene.part.blend_material(coverage, _sample_contrasting_color(rng, scene, center))
    scene.part.height -= coverage * rng.uniform(0, 1.5)
    return ndimage.maximum_filter(coverage > 0.15, 3)


def _add_crack(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    paths = [sample_path(rng, center, size * rng.uniform(4, 12), rng.uniform(0.25, 0.6), 0.06)]
    for _ in range(rng.choice([0, 0, 1, 2])):  # Add branches.
        paths.append(sample_path(rng, paths[0][rng.integers(4, 20)], size * 4, 0.5, 0.1)[12:])
    coverage = draw_strokes(rng, scene.image_size, paths, sample_log_uniform(rng, 0.8, 2 + size / 8))
    scene.part.albedo *= 1 - coverage[..., None] * rng.uniform(0.35, 0.95)
    scene.part.height -= ndimage.uniform_filter(coverage, 3) * rng.uniform(0.3, 3)
    return ndimage.maximum_filter(coverage > 0.15, 3)


def _add_stain(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    part, blob = scene.part, sample_blob(rng, scene.image_size, center, size * 1.3, rng.uniform(0.1, 0.45))
    coverage = np.clip(blob * sample_log_uniform(rng, 1.2, 8), 0, 1)
    opacity = coverage * np.clip(0.9 + 0.2 * sample_fractal_noise(rng, scene.image_size, 8), 0, 1)
    if rng.random() < 0.55:
        part.albedo *= 1 - opacity[..., None] * rng.uniform(0.3, 0.9) * (1 - sample_color(rng, 0.9))
    else:
        part.albedo += opacity[..., None] * rng.uniform(0.3, 0.9) * (sample_color(rng, 0.9) - part.albedo)
    return coverage > 0.2


def _add_hole(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    radius = max(size * 0.55, 2)
    blob = sample_blob(rng, scene.image_size, center, radius, rng.uniform(0.08, 0.3))
    distance = blob * radius
    scene.part.albedo *= 1 - np.clip(distance / 1.5, 0, 1)[..., None] * rng.uniform(0.55, 0.97)
    scene.part.gloss *= blob < 0
    scene.part.height += rng.uniform(0, 2) * np.exp(-((distance / 2) ** 2)) - np.clip(distance, 0, 4)
    return distance > -1.5


def _add_dent(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    blob = np.clip(sample_blob(rng, scene.image_size, center, size * 1.2, rng.uniform(0, 0.12)), 0, 1)
    scene.part.height += _apply_smoothstep(blob) * size * rng.uniform(0.25, 0.8) * float(rng.choice([-1, -1, 1]))
    return blob > 0.08


def _add_chip(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    """Remove material, which leaves a rough fracture surface and, at an edge, a notch in the outline."""
    part, image_size = scene.part, scene.image_size
    edge_point = _sample_point(rng, _compute_edge_mask(scene)) if rng.random() < 0.75 else None
    blob_center = center if edge_point is None else edge_point
    blob = sample_blob(rng, image_size, blob_center, size * 1.2, rng.uniform(0.15, 0.35))
    coverage, original_foreground = np.clip(blob * size, 0, 1), part.alpha > 0.3
    texture = sample_fractal_noise(rng, image_size, sample_log_uniform(rng, 2.5, 12))
    part.blend_material(
        coverage * rng.uniform(0.2, 1),
        _sample_contrasting_color(rng, scene, center) * (1 + 0.15 * texture[..., None]),
        gloss=rng.uniform(0, 0.7),
    )
    part.height += coverage * (texture * rng.uniform(0.4, 2) - rng.uniform(1, 4))
    if edge_point is not None and rng.random() < 0.75:
        part.alpha *= 1 - np.clip((blob - rng.uniform(0, 0.4)) * size, 0, 1)
    return (blob > 0) & original_foreground


def _add_contamination(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    """Add a fiber, a particle or a droplet on top of the part, with its shadow."""
    part, image_size = scene.part, scene.image_size
    if rng.random() < 0.3:
        path = sample_path(rng, center, size * rng.uniform(4, 9), 0, 0.2)
        coverage = draw_strokes(rng, image_size, [path], rng.uniform(1.2, 3.5))
        height = 2 * ndimage.uniform_filter(coverage, 3)
    else:
        blob = sample_blob(rng, image_size, center, size * 0.7, rng.uniform(0.15, 0.6))
        coverage = np.clip(blob * size, 0, 1)
        texture = coverage * sample_noise(rng, image_size, 3) * rng.uniform(0, 1)
        height = np.sqrt(np.clip(blob, 0, 1)) * size * 0.35 + texture
    shadow = ndimage.uniform_filter(np.roll(coverage, rng.integers(-2, 3, 2), (0, 1)), 4)
    part.albedo *= 1 - 0.35 * shadow[..., None]
    albedo = sample_color(rng, 0.8) * (1 + 0.15 * sample_noise(rng, image_size, 3)[..., None])
    part.blend_material(coverage, albedo, gloss=rng.uniform(0, 0.7))
    part.height += height
    part.alpha = np.maximum(part.alpha, coverage)
    return ndimage.maximum_filter(coverage > 0.2, 2)


def _add_deformation(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray:
    """Warp the part locally, at an edge or a slope if it has one, since a warp of a flat area is invisible."""
    part, image_size = scene.part, scene.image_size
    is_sloped = np.hypot(*np.gradient(ndimage.uniform_filter(part.height * part.alpha, 3))) > 0.7
    point = _sample_point(rng, (is_sloped & (part.alpha > 0.5)) | _compute_edge_mask(scene))
    size = max(size, 8)
    blob = np.clip(sample_blob(rng, image_size, center if point is None else point, size * 1.6, 0.05), 0, 1)
    displacement = _apply_smoothstep(blob) * size
    x, y = create_coordinates(image_size)
    angle, noise_weight = rng.uniform(0, 7), rng.uniform(0, 0.35)
    source_coordinates = [
        axis + displacement * (0.8 * float(direction) + noise_weight * sample_noise(rng, image_size, size * 0.6))
        for axis, direction in ((y, np.sin(angle)), (x, np.cos(angle)))
    ]
    is_displaced = blob > 0
    source_points = [axis[is_displaced] for axis in source_coordinates]
    for channel in part.get_channels():
        for plane in np.moveaxis(np.atleast_3d(channel), 2, 0):
            plane[is_displaced] = ndimage.map_coordinates(plane, source_points, order=1, mode="nearest")
    return blob > 0.2


def _remove_element(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray | None:
    """Remove one of at least four repeated elements, if it covers at most 3% of the image."""
    if not scene.repeated_elements:
        return None
    part_without_elements, element_map = scene.repeated_elements[-1]
    labels, element_count = ndimage.label(element_map > 0)
    if element_count < 4:
        return None
    mask = labels == rng.integers(1, element_count + 1)
    if mask.mean() > 0.03:
        return None
    for channel, original in zip(scene.part.get_channels(), part_without_elements.get_channels(), strict=True):
        channel[mask] = original[mask]
    return mask


def _add_burr(rng: Generator, scene: Scene, center: np.ndarray, size: float) -> np.ndarray | None:
    """Add a protrusion of the part's own material at its outline."""
    part, image_size = scene.part, scene.image_size
    edge_point = _sample_point(rng, _compute_edge_mask(scene))
    if edge_point is None:
        return None
    if rng.random() < 0.4:
        paths = [
            sample_path(rng, edge_point + rng.normal(0, 2, 2), size * 4, 0.05, 0.05)[10:]
            for _ in range(rng.integers(1, 5))
        ]
        coverage = draw_strokes(rng, image_size, paths, rng.uniform(1.2, 4))
    else:
        coverage = np.clip(sample_blob(rng, image_size, edge_point, size * 0.8, 0.45) * size, 0, 1)
    pixel = (int(edge_point[1]), int(edge_point[0]))
    part.blend_material(coverage, part.albedo[pixel].copy(), float(part.metalness[pixel]), float(part.gloss[pixel]))
    part.height += 3 * ndimage.uniform_filter(coverage, 4) + coverage * sample_noise(rng, image_size, 4)
    part.alpha = np.maximum(part.alpha, coverage)
    return ndimage.maximum_filter(coverage > 0.2, 2)


DEFECT_FUNCTIONS: dict[str, Callable[[Generator, Scene, np.ndarray, float], np.ndarray | None]] = {
    "scratch": _add_scratch,
    "crack": _add_crack,
    "stain": _add_stain,
    "hole": _add_hole,
    "dent": _add_dent,
    "chip": _add_chip,
    "contamination": _add_contamination,
    "deformation": _add_deformation,
    "gap": _remove_element,
    "burr": _add_burr,
}


def add_defect(rng: Generator, scene: Scene, defect_type: str) -> np.ndarray | None:
    """Add a defect of `defect_type` at a random position and size. Return its mask, or None if none was added."""
    center = _sample_point(rng, ndimage.minimum_filter(scene.part.alpha > 0.5, 5))
    size = sample_log_uniform(rng, 3.5, 32) * scene.image_size / 448
    return None if center is None else DEFECT_FUNCTIONS[defect_type](rng, scene, center, max(size, 2))
