"""Creates normal scenes: of a random object, of a random sheet, or from a real photograph."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from coevoad.datasets.synthetic.fields import (
    Coordinates,
    create_coordinates,
    rotate_coordinates,
    sample_log_uniform,
    sample_noise,
)
from coevoad.datasets.synthetic.materials import sample_background, sample_material
from coevoad.datasets.synthetic.part_builder import PartBuilder
from coevoad.datasets.synthetic.scene import Layer, Scene
from coevoad.datasets.synthetic.shapes import sample_box


def sample_object_scene(rng: Generator, image_size: int) -> Scene:
    builder = PartBuilder(rng, image_size)
    (x, y), radius_x = _sample_pose(rng, image_size)
    radius_y = radius_x * (1 if rng.random() < 0.35 else sample_log_uniform(rng, 0.14, 0.9))
    if rng.random() < 0.25:  # Add leads that protrude from under the body.
        pitch, lead_count = radius_y * rng.uniform(0.4, 0.8), int(rng.integers(1, 5))
        lead_index = np.clip(np.floor(y / pitch + lead_count / 2), 0, lead_count - 1)
        lead_y, lead_radius = y - (lead_index + 0.5 - lead_count / 2) * pitch, max(pitch * 0.2, 2)
        distance = sample_box(rng, x - 0.5 * radius_x, lead_y, 0.6 * radius_x, lead_radius)
        element_map = np.where((distance > -3) & (x > 0.4 * radius_x), lead_index + 1, 0)
        builder.repeated_elements.append((builder.part.copy(), element_map))
        builder.add_shape(distance, lead_radius, sample_material(rng, image_size))
        x, radius_x = x + 0.3 * radius_x, 0.65 * radius_x
    builder.add_solid((x, y), radius_x, radius_y)
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        if radius_y < 0.5 * radius_x:  # Add a head or a collar on the long axis.
            coordinates = (x - radius_x * rng.uniform(-0.85, 0.85), y)
            builder.add_solid(coordinates, radius_x * rng.uniform(0.1, 0.4), radius_y * rng.uniform(0.9, 1.8))
        elif rng.random() < 0.6:  # Add a concentric solid.
            scale = rng.uniform(0.25, 0.8)
            builder.add_solid((x, y), radius_x * scale, radius_y * scale)
        else:  # Add a mirrored pair of solids.
            coordinates = (np.abs(x) - radius_x * rng.uniform(0, 0.6), y - radius_y * rng.uniform(-0.6, 0.6))
            builder.add_solid(coordinates, radius_x * rng.uniform(0.1, 0.3), radius_y * rng.uniform(0.1, 0.3))
    builder.add_details((x, y), radius_x, radius_y)
    return Scene(builder.part, sample_background(rng, image_size), builder.repeated_elements)


def sample_sheet_scene(rng: Generator, image_size: int) -> Scene:
    """Return a surface that fills the image, or nearly does, so that its edges are visible."""
    builder = PartBuilder(rng, image_size)
    x, y = create_coordinates(image_size)
    x, y = rotate_coordinates(x - image_size / 2, y - image_size / 2, rng.normal(0, 0.015))
    radius_x, radius_y = (image_size * (rng.uniform(0.4, 0.52) if rng.random() < 0.4 else 2) for _ in range(2))
    distance = np.minimum(radius_x - np.abs(x + rng.normal(0, 8)), radius_y - np.abs(y + rng.normal(0, 8)))
    distance = distance + rng.uniform(0, 1.2) * sample_noise(rng, image_size, rng.uniform(6, 40))
    builder.add_shape(distance, rng.uniform(2, 16), sample_material(rng, image_size, is_sheet=True))
    amplitude, scale, aspect_ratio = rng.uniform(0, 6), rng.uniform(120, 300), sample_log_uniform(rng, 0.4, 6)
    builder.part.height += amplitude * sample_noise(rng, image_size, scale, aspect_ratio)
    if rng.random() < 0.12:
        builder.add_repeated_elements((x, y), image_size * 0.6, image_size * 0.6)
    return Scene(builder.part, sample_background(rng, image_size), builder.repeated_elements)


def create_photograph_scene(image: np.ndarray) -> Scene:
    """Convert an (S, S, 3) uint8 `image` to a scene. If its border has one color, that color is the background."""
    intensities = image.astype(np.float32) / 255
    blurred = ndimage.uniform_filter(intensities, (7, 7, 0))
    border = np.concatenate([blurred[0], blurred[-1], blurred[:, 0], blurred[:, -1]])
    background_color = np.median(border, 0)
    threshold = max(3 * np.percentile(np.linalg.norm(border - background_color, axis=1), 80), 0.2)
    foreground = ndimage.binary_fill_holes(np.linalg.norm(blurred - background_color, axis=2) > threshold)
    if 0.05 < foreground.mean() < 0.7:
        # Inpaint the background from its nearest pixels, since a defect that removes material reveals it.
        dilated = ndimage.binary_dilation(foreground, iterations=4)
        rows, columns = ndimage.distance_transform_edt(dilated, return_indices=True)[1]
        background = np.where(foreground[..., None], intensities[rows, columns], intensities)
    else:
        foreground[:], background = True, intensities
    return Scene(Layer.from_albedo(intensities.copy(), foreground.astype(np.float32)), background, is_photograph=True)


def _sample_pose(rng: Generator, image_size: int) -> tuple[Coordinates, float]:
    """Return the object's local coordinates and its radius. 15% of images show a grid of copies of the object."""
    x, y = create_coordinates(image_size)
    grid_size = int(rng.choice([1, 2, 3], p=[0.85, 0.11, 0.04]))
    cell_size, cell_count = image_size / grid_size, grid_size**2
    cell_index = (y // cell_size * grid_size + x // cell_size).astype(int)
    shift_x, shift_y = (cell_size * rng.normal(0, 0.03, cell_count).astype(np.float32)[cell_index] for _ in range(2))
    x, y = x % cell_size - cell_size / 2 + shift_x, y % cell_size - cell_size / 2 + shift_y
    base_angle = rng.uniform(0, 7) if rng.random() < 0.55 else rng.integers(4) * np.pi / 2
    angle_std = rng.choice([0.02, 1]) if grid_size > 1 else 0.02
    angle = (base_angle + rng.normal(0, angle_std, cell_count)).astype(np.float32)[cell_index]
    coordinates = (x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle))
    return coordinates, cell_size * rng.uniform(0.28, 0.52 if grid_size == 1 else 0.38)
