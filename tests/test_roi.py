"""A small part gets most of the view, and the background is still inspected."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from miniatures import create_small_part, create_surface

from coevoad.preprocessing.config import ImagingConfig
from coevoad.preprocessing.roi import Roi, RoiConfig
from coevoad.preprocessing.tiling import TileGrid
from coevoad.preprocessing.views import compute_crop_boxes, extract_views

CONFIG = ImagingConfig(view_size=448, roi=RoiConfig())


def detect_roi(pixels):
    return extract_views(torch.from_numpy(pixels), TileGrid(pixels.shape[1::-1]), CONFIG, None).grid.roi


def test_roi_encloses_small_part():
    assert detect_roi(create_small_part(900, 600)).box.tolist() == pytest.approx([0.33, 0.28, 0.67, 0.62], abs=0.02)


def test_stretch_of_narrow_part_is_limited():
    pixels = np.full((600, 600, 3), 20, np.uint8)
    pixels[100:500, 260:340] = np.random.default_rng(0).integers(0, 256, (50, 10, 3)).repeat(8, 0).repeat(8, 1)
    zoom_x, zoom_y = detect_roi(pixels).zoom.tolist()
    assert zoom_x / zoom_y == pytest.approx(CONFIG.roi.max_stretch)


@pytest.mark.parametrize("defect_box", [None, (200, 200, 240, 240)])
def test_surface_has_no_roi_even_with_a_defect(defect_box):
    assert detect_roi(create_surface(0, 600, 600, defect_box)) is None


@pytest.mark.parametrize("defect_box", [(420, 240, 450, 270), (60, 500, 100, 540)], ids=["on part", "on background"])
def test_defect_is_localized_in_image_coordinates(detector, defect_box):
    adapted = detector.adapt([create_small_part(900, 600), create_small_part(900, 600) + 1])
    x, y = (defect_box[0] + defect_box[2]) // 2, (defect_box[1] + defect_box[3]) // 2
    # Random encoders give no useful thresholds.
    result = adapted.with_thresholds(0, 0).detect(create_small_part(900, 600, defect_box))
    assert result.mask[y, x]
    assert result.mask.mean() < 0.3


@given(st.floats(0.08, 0.5), st.floats(0.08, 0.5), st.floats(0.35, 0.42), st.floats(0.1, 0.9), st.floats(0.1, 0.9))
def test_point_round_trips_through_the_view(left, top, extent, x, y):
    roi, (rows, columns) = Roi(torch.tensor([left, top, left + extent, top + extent]), 1 / 14), np.mgrid[:500, :700]
    gaussian = 255 * np.exp(-((columns / 700 - x) ** 2 + (rows / 500 - y) ** 2) / 0.001)
    view = roi.extract_view(torch.from_numpy(gaussian.astype(np.uint8))[..., None], 448)[..., 0]
    peak = ((view == view.max()).nonzero().float().mean(0).flip(0) + 0.5) / 448
    assert roi.map_to_image(peak).tolist() == pytest.approx([x, y], abs=0.015)
    restored = roi.restore_maps(view.float()[None])[0].numpy()
    assert np.argwhere(restored > 0.9 * restored.max()).mean(0) / 448 == pytest.approx([y, x], abs=0.015)
    (box,) = compute_crop_boxes(peak[None], 0.25, torch.tensor([[0.0, 0, 700, 500]]), roi, 8).tolist()
    assert 0 <= box[0] < 700 * x < box[2] <= 700
    assert 0 <= box[1] < 500 * y < box[3] <= 500
