"""Tile grids, merged scores and maps, and connected components."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coevoad import ImageError
from coevoad.inference.components import find_components
from coevoad.preprocessing.tiling import TilingConfig
from coevoad.scorers.score_stats import merge_view_scores


@pytest.mark.parametrize(
    ("size", "is_untiled"), [((1280, 1280), True), ((1200, 400), True), ((1281, 900), False), ((400, 133), False)]
)
def test_only_images_past_the_limits_are_tiled(size, is_untiled):
    assert (not TilingConfig().create_grid(*size).tiles) == is_untiled


@given(st.tuples(st.integers(50, 3000), st.integers(50, 3000)), st.sampled_from([None, 400]))
def test_tiles_cover_the_image_and_join_without_seams(size, tile):
    grid = TilingConfig(tile_size=tile).create_grid(*size)
    covered = np.zeros(size[::-1], bool)
    for left, top, right, bottom in grid.tiles or grid.boxes:
        assert 0 <= left < right <= size[0]
        assert 0 <= top < bottom <= size[1]
        covered[top:bottom, left:right] = True
    assert covered.all()
    assert np.allclose(grid.merge_maps(torch.full((len(grid.boxes), 1, 16, 16), 0.3)), 0.3)


def test_map_of_tiled_image_is_maximum_of_global_view_and_tiles():
    grid = TilingConfig().create_grid(2400, 1600)
    maps = torch.full((len(grid.boxes), 1, 112, 112), 0.1)
    maps[0], maps[1] = 0.3, 0.9  # The global view, and the top left tile.
    (anomaly_map,) = grid.merge_maps(maps)
    assert np.allclose(anomaly_map[:40, :40], 0.9)
    assert np.allclose(anomaly_map[112:], 0.3)


def test_too_many_tiles_are_rejected():
    with pytest.raises(ImageError, match="limit is 600"):
        TilingConfig(tile_size=64).create_grid(9000, 9000)


def test_normal_score_does_not_rise_with_view_count():
    rng = np.random.default_rng(0)
    means = [
        np.mean([merge_view_scores(torch.tensor(rng.normal(-1, 0.4, count)).sigmoid(), 0.5) for _ in range(200)])
        for count in (1, 6, 30, 200)
    ]
    assert np.ptp(means) < 0.03
    assert merge_view_scores(torch.tensor([*rng.normal(-1, 0.4, 30), 3]).sigmoid(), 0.5) > 0.85


def test_components_have_image_coordinates_and_a_class():
    anomaly_map, class_maps = np.zeros((100, 100), np.float32), np.zeros((2, 10, 10), np.float32)
    anomaly_map[10:20, 60:90], anomaly_map[70:80, 10:20], class_maps[1, :5] = 1, 0.9, 1
    highest, other = find_components(anomaly_map, 0.5, (300, 200))
    class_names = [
        component.select_class(dict(zip(["stain", "crack"], class_maps, strict=True)))[0]
        for component in (highest, other)
    ]
    assert (highest.box, class_names) == ((180, 20, 270, 40), ["crack", "stain"])
    assert highest.area == pytest.approx(1800, rel=0.01)
