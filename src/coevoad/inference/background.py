"""Recognizes the tiles that match the references' background pixel by pixel. They are ignored, like masked areas."""

from dataclasses import replace

import torch
from torch import Tensor

from coevoad.inference.encoded_image import EncodedImage
from coevoad.preprocessing.tiling import TileGrid
from coevoad.scorers.few_shot_state import FewShotState


def match_background(pixels: Tensor, grid: TileGrid, state: FewShotState | None) -> Tensor | None:
    """Return (V,) bool for one image's (V, S, S, 3) views, or None if `state` has no background for them."""
    if state is None or (tiles := state.background_tiles) is None:
        return None
    if (*grid.size, grid.view_count) != state.background_grid:
        return None
    assert state.background_indices is not None and state.background_tolerances is not None
    candidates = pixels.to(tiles.device).index_select(0, state.background_indices)
    is_match = (candidates.float() - tiles.float()).abs().flatten(1).amax(1) <= state.background_tolerances
    return torch.zeros(len(pixels), device=tiles.device).index_copy(0, state.background_indices, is_match.float()) > 0


def mask_background(image: EncodedImage, state: FewShotState | None) -> EncodedImage:
    """Return `image` with its background tiles removed from its valid mask."""
    if image.tiled_pixels is None or (is_background := match_background(image.tiled_pixels, image.grid, state)) is None:
        return image
    valid_mask = ~is_background.view(-1, 1, 1, 1) * (
        1.0 if image.valid_mask is None else image.valid_mask.to(is_background.device)
    )
    return replace(image, valid_mask=valid_mask, tiled_pixels=None)
