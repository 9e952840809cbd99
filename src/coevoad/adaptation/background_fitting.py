"""Finds the tiles that show the same plain background in every reference."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from coevoad.inference.encoded_image import EncodedImage
from coevoad.scorers.few_shot_state import FewShotState

_MIN_IMAGE_COUNT, _MAX_TILE_COUNT = 4, 24
# In 8-bit levels. A tile's tolerance is the references' largest deviation from their mean, plus the margin. A tile
# that would need more than the maximum could hide a faint defect, and is always inspected.
_TOLERANCE_MARGIN, _MAX_TOLERANCE = 1, 6


def fit_background(state: FewShotState, images: Sequence[EncodedImage]) -> FewShotState:
    """The first view is always inspected. `images` are all references, which must have pixels and one tile grid."""
    views = [image.tiled_pixels for image in images if image.tiled_pixels is not None]
    if len(views) < max(len(images), _MIN_IMAGE_COUNT) or len({image.grid for image in images}) > 1:
        return state
    backgrounds: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for index in range(1, len(views[0])):
        tiles = torch.stack([pixels[index] for pixels in views])
        mean = (tiles.sum(0) / len(tiles)).round()
        tolerance = torch.maximum(tiles.amax(0) - mean, mean - tiles.amin(0)).max() + _TOLERANCE_MARGIN
        if tolerance <= _MAX_TOLERANCE and len(backgrounds) < _MAX_TILE_COUNT:
            backgrounds[index] = mean.byte(), tolerance
    if not backgrounds:
        return state
    means, tolerances = map(torch.stack, zip(*backgrounds.values(), strict=True))
    return replace(
        state,
        background_tiles=means,
        background_tolerances=tolerances,
        background_indices=torch.tensor(list(backgrounds)),
        background_grid=(*images[0].grid.size, images[0].grid.view_count),
    )
