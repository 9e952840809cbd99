"""Extracts the square views and crops that the encoders take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from coevoad.preprocessing.batching import list_chunks
from coevoad.preprocessing.config import ImagingConfig
from coevoad.preprocessing.ignore_mask import IgnoreMask, ViewMasks, inpaint_masked_pixels
from coevoad.preprocessing.image_stats import ImageQualityStats, compute_image_stats
from coevoad.preprocessing.resize import get_size_tensor, resize_images, resize_piecewise
from coevoad.preprocessing.roi import Roi, detect_foreground
from coevoad.preprocessing.tiling import TileGrid

_VIEWS_PER_CHUNK = 4


@dataclass(frozen=True)
class ImageViews:
    """One image's V views.

    Attributes:
        image: The (H, W, 3) uint8 image, from which crops are taken.
        grid: The views' positions.
        boxes: The same positions as (V, 4) floats: left, top, right and bottom.
        pixels: (V, S, S, 3) uint8.
        masks: None without an ignore mask.
        stats: The statistics for the quality checks.
    """

    image: Tensor
    grid: TileGrid
    boxes: Tensor
    pixels: Tensor
    masks: ViewMasks | None
    stats: ImageQualityStats


def extract_views(image: Tensor, grid: TileGrid, config: ImagingConfig, ignore_mask: IgnoreMask | None) -> ImageViews:
    """`image` is (H, W, 3) uint8. All tensors of the result are on its device."""
    pixels = _resize_views(image, grid, config.view_size)
    masks = (
        ignore_mask.create_view_masks(grid, config.view_size, config.mask_margins, image.device)
        if ignore_mask
        else None
    )
    if masks:
        chunks = list_chunks(len(pixels), _VIEWS_PER_CHUNK)
        pixels = torch.cat([inpaint_masked_pixels(pixels[rows], masks.visible_mask[rows]) for rows in chunks])
    valid_pixels = pixels[masks.valid_views] if masks else pixels
    stats = compute_image_stats(valid_pixels, grid.has_global_view, config.quality, config.edges)
    if config.roi and not (grid.tiles or masks):
        roi = detect_foreground(pixels[0], config.roi, config.edges)
        is_zoomed = roi.zoom.max() > config.roi.min_zoom
        if torch.compiler.is_exporting() or is_zoomed:  # A trace can't branch on a tensor's value.
            pixels = torch.where(is_zoomed, roi.extract_view(image, config.view_size)[None], pixels)
            grid = replace(grid, roi=roi)
    size = get_size_tensor(image)
    boxes = [torch.cat([0 * size, size])[None]] * grid.has_global_view
    boxes += [size.new_tensor(grid.tiles)] if grid.tiles else []
    return ImageViews(image, grid, torch.cat(boxes), pixels, masks, stats)


def compute_crop_boxes(
    centers: Tensor, size_fraction: float, view_boxes: Tensor, roi: Roi | None, min_size: int
) -> Tensor:
    """Return (K, 4) square boxes in the image's pixels, each inside its view's box in (K, 4) `view_boxes`.

    `centers` is (K, 2), x and y, and like `size_fraction` it is in fractions of the view.
    """
    origins, view_sizes = view_boxes[:, :2], view_boxes[:, 2:] - view_boxes[:, :2]
    shown_sizes = view_sizes / roi.zoom if roi else view_sizes
    sizes = (size_fraction * (shown_sizes[:, :1] * shown_sizes[:, 1:]).sqrt()).clamp(min=min_size)
    sizes = torch.minimum(sizes, view_sizes.amin(1, keepdim=True)).round()
    centers = (roi.map_to_image(centers) if roi else centers) * view_sizes
    # Centers often fall on whole and half pixels, which runtimes would round differently without the offset.
    corners = origins + torch.minimum((centers - sizes / 2 + 0.3).floor().clamp(min=0), view_sizes - sizes)
    return torch.cat([corners, corners + sizes], 1)


def extract_crop(image: Tensor, box: Tensor, view_box: Tensor, visible_mask: Tensor | None, view_size: int) -> Tensor:
    """Return the (1, S, S, 3) crop of `box`. It is inpainted by `visible_mask`, (1, 1, S, S) over `view_box`."""
    pixels = resize_piecewise(image, box.view(2, 2).T, [view_size])[None]
    if visible_mask is None:
        return pixels
    centers = (torch.arange(view_size, device=image.device)[:, None] + 0.5) / view_size
    positions = box[:2] - view_box[:2] + centers * (box[2:] - box[:2])
    columns, rows = (positions / (view_box[2:] - view_box[:2]) * view_size).long().T
    return inpaint_masked_pixels(pixels, visible_mask.index_select(2, rows).index_select(3, columns))


def _resize_views(image: Tensor, grid: TileGrid, view_size: int) -> Tensor:
    views = [resize_images(image[None], view_size)] if grid.has_global_view else []
    for rows in list_chunks(len(grid.tiles), _VIEWS_PER_CHUNK) if grid.tiles else []:
        tiles = torch.stack([image[top:bottom, left:right] for left, top, right, bottom in grid.tiles[rows]])
        views.append(resize_images(tiles, view_size))
    return torch.cat(views)
