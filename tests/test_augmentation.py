"""The paper's training augmentation."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from coevoad.datasets.augmentation import _rotate_array, augment_sample, create_mosaic
from coevoad.seeding import create_rng

BACKGROUND_VALUE, DEFECT_VALUE = 70, 220
SEEDS = st.integers(0, 2**32 - 1)


def create_sample(height, width, defect_box=None):
    """Return a uniform image and its mask, with a bright defect in `defect_box`."""
    mask = np.zeros((height, width), bool)
    if defect_box:
        left, top, right, bottom = defect_box
        mask[top:bottom, left:right] = True
    return np.dstack([np.where(mask, DEFECT_VALUE, BACKGROUND_VALUE).astype(np.uint8)] * 3), mask


@st.composite
def draw_samples(draw):
    height, width = draw(st.integers(8, 64)), draw(st.integers(8, 200))
    left, top, size = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1)), draw(st.integers(0, 24))
    return create_sample(height, width, (left, top, left + size, top + size))


@settings(max_examples=200)
@given(draw_samples(), SEEDS)
def test_augmentation_preserves_label_and_does_not_modify_inputs(sample, seed):
    original_image, original_mask = (array.copy() for array in sample)
    image, mask = augment_sample(create_rng(seed), *sample)
    assert (image.dtype, mask.dtype, image.shape) == (np.uint8, bool, (*mask.shape, 3))
    assert mask.any() == original_mask.any()
    crop_size = max(min(original_mask.shape) // 2, 8)
    assert sorted(mask.shape) in (sorted(original_mask.shape), [crop_size, crop_size])
    assert np.array_equal(sample[0], original_image)
    assert np.array_equal(sample[1], original_mask)


@settings(max_examples=200)
@given(SEEDS)
def test_mask_stays_aligned_with_defect(seed):
    image, mask = augment_sample(create_rng(seed), *create_sample(96, 128, (14, 20, 50, 40)))
    gray = ndimage.median_filter(image.mean(2), 3)
    is_bright = gray > (gray.min() + gray.max()) / 2
    # Interpolation and blur make the pixels next to the outline ambiguous.
    is_on_outline = ndimage.maximum_filter(mask, 5) & ~ndimage.minimum_filter(mask, 5)
    assert np.array_equal(is_bright[~is_on_outline], mask[~is_on_outline])


def test_defect_in_corner_is_never_lost():
    sample = create_sample(60, 90, (0, 0, 3, 3))
    assert all(augment_sample(create_rng(seed), *sample)[1].any() for seed in range(60))


@pytest.mark.parametrize("shape", [(40, 40), (31, 50), (8, 200), (200, 9)])
@pytest.mark.parametrize("angle_degrees", [-30, 7, 30])
def test_rotation_matches_scipy_with_mirrored_border(shape, angle_degrees):
    image = create_rng("rotation").integers(0, 256, (*shape, 3), np.uint8)
    expected = ndimage.rotate(image, angle_degrees, reshape=False, order=1, mode="mirror")
    assert np.abs(_rotate_array(image, angle_degrees, "bilinear").astype(int) - expected).max() <= 1


def test_result_depends_only_on_seed_and_leaves_torch_generator_unchanged():
    image = create_rng("image").integers(0, 256, (48, 64, 3), np.uint8)
    _, mask = create_sample(48, 64, (10, 10, 20, 20))

    def augment_to_bytes(seed):
        return b"".join(array.tobytes() for array in augment_sample(create_rng(seed), image, mask))

    torch_state = torch.get_rng_state()
    sequential_results = [*map(augment_to_bytes, range(60))]
    with ThreadPoolExecutor(4) as executor:
        assert [*executor.map(augment_to_bytes, range(60))] == sequential_results
    assert len(set(sequential_results)) > 50
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_mosaic_arranges_tiles_in_row_major_order_with_aligned_masks():
    tiles = [create_sample(48, 64, (0, 0, 16 * index, 24)) for index in range(4)]
    image, mask = create_mosaic(tiles)
    assert image.shape == (64, 64, 3)
    assert mask.reshape(2, 32, 2, 32).sum((1, 3)).tolist() == [[0, 8 * 16], [16 * 16, 24 * 16]]
    assert np.array_equal(image[..., 0] > (BACKGROUND_VALUE + DEFECT_VALUE) / 2, mask)


def test_importing_augmentation_does_not_import_torchvision():
    script = "import sys, coevoad.datasets.augmentation; print('torchvision' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
