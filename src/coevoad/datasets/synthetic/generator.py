"""Generates synthetic images with their ground-truth masks.

Each public function returns an (S, S, 3) uint8 image and an (S, S) uint8 mask, which is 0 on normal pixels and
elsewhere 1 + the defect's index in `DEFECT_TYPES`. An invisible defect is discarded, so an image may have fewer than
`defect_count`.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from coevoad.datasets.synthetic.defects import DEFECT_FUNCTIONS, add_defect
from coevoad.datasets.synthetic.renderer import Renderer
from coevoad.datasets.synthetic.scene import Scene
from coevoad.datasets.synthetic.scene_sampling import create_photograph_scene, sample_object_scene, sample_sheet_scene

DEFECT_TYPES = tuple(DEFECT_FUNCTIONS)
_MIN_VISIBLE_DIFFERENCE = 0.035  # Of intensities from 0 to 1.
_MIN_DEFECT_PIXEL_COUNT = 9


def generate_object_image(rng: Generator, image_size: int, defect_count: int) -> tuple[np.ndarray, np.ndarray]:
    return _render_with_defects(rng, sample_object_scene(rng, image_size), defect_count)


def generate_sheet_image(rng: Generator, image_size: int, defect_count: int) -> tuple[np.ndarray, np.ndarray]:
    return _render_with_defects(rng, sample_sheet_scene(rng, image_size), defect_count)


def add_synthetic_defects(rng: Generator, image: np.ndarray, defect_count: int) -> tuple[np.ndarray, np.ndarray]:
    """`image` is a real, square photograph of a normal part. It is not modified."""
    return _render_with_defects(rng, create_photograph_scene(image), defect_count)


def _render_with_defects(rng: Generator, scene: Scene, defect_count: int) -> tuple[np.ndarray, np.ndarray]:
    renderer = Renderer(rng, scene.image_size)
    image, remaining_count = renderer.render_scene(scene), defect_count
    gt_mask = np.zeros(image.shape[:2], np.uint8)
    for _ in range(3 * defect_count + 2):
        if not remaining_count:
            break
        type_index = int(rng.integers(len(DEFECT_TYPES)))
        candidate_scene = replace(scene, part=scene.part.copy())
        mask = add_defect(rng, candidate_scene, DEFECT_TYPES[type_index])
        if mask is None or (gt_mask[mask] > 0).any():
            continue
        candidate_image = renderer.render_scene(candidate_scene)
        difference = np.abs(candidate_image - image).max(2)
        mask &= ndimage.maximum_filter(difference > _MIN_VISIBLE_DIFFERENCE, 5)
        if _is_visible(image, difference, mask):
            scene, image, remaining_count = candidate_scene, candidate_image, remaining_count - 1
            gt_mask[mask] = type_index + 1
    return renderer.simulate_sensor(scene, image), gt_mask


def _is_visible(image: np.ndarray, difference: np.ndarray, mask: np.ndarray) -> bool:
    """Return True if the `difference` within `mask` exceeds the contrast of the texture that `image` has there."""
    if mask.sum() < _MIN_DEFECT_PIXEL_COUNT:
        return False
    gray = image.mean(2)
    texture_contrast = float(np.median(np.abs(gray - ndimage.uniform_filter(gray, 7))[mask]))
    return bool(np.percentile(difference[mask], 85) > max(2 * _MIN_VISIBLE_DIFFERENCE, 1.5 * texture_contrast))
