"""Encodes a normal image again with a slightly different pose, exposure and compression."""

import io
import math
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from coevoad.hashing import hash_arrays
from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.inference.encoded_image import EncodedImage
from coevoad.preprocessing.resize import convert_to_tensor
from coevoad.preprocessing.views import ImageViews
from coevoad.seeding import create_rng

_SHIFT_FRACTIONS, _DEGREES = (0.03, 0.07), (2.0, 7.0)
_MAX_ZOOM_CHANGE, _MAX_GAIN_CHANGE, _JPEG_QUALITY = 0.03, 0.2, 70
_perturbed_images: WeakKeyDictionary[EncodedImage, EncodedImage] = WeakKeyDictionary()


def encode_perturbed_copy(model: AnomalyModel, image: EncodedImage) -> EncodedImage:
    """The copy depends only on the image's pixels. It has the image's fingerprints, so both are held out together.

    It also has the image's background tiles: a moved part does not move them.
    """
    if image not in _perturbed_images:
        assert image.crop_source is not None
        fingerprints, grid = image.get_descriptors().fingerprints, replace(image.grid, roi=None)
        views = model.preprocess_image(image.crop_source.load_image(), grid)
        (copy,) = model.encode_views([_perturb_views(views, hash_arrays(fingerprints.numpy()))], as_samples=True)
        copy = copy.offload_tensors(image.crop_source.load_image)
        descriptors = replace(copy.get_descriptors(), fingerprints=fingerprints)
        _perturbed_images[image] = replace(
            copy, descriptors=descriptors, crop_source=None, tiled_pixels=image.tiled_pixels
        )
    return _perturbed_images[image]


def _perturb_views(views: ImageViews, seed: str) -> ImageViews:
    rng = create_rng("perturbation", seed)
    angle, direction = math.radians(rng.choice([-1, 1]) * rng.uniform(*_DEGREES)), rng.uniform(0, math.tau)
    zoom, shift = 1 + rng.uniform(-_MAX_ZOOM_CHANGE, _MAX_ZOOM_CHANGE), 2 * rng.uniform(*_SHIFT_FRACTIONS)
    cosine, sine = zoom * math.cos(angle), zoom * math.sin(angle)
    matrix = torch.tensor([[cosine, -sine, shift * math.cos(direction)], [sine, cosine, shift * math.sin(direction)]])
    gain, is_compressed = 1 + rng.uniform(-_MAX_GAIN_CHANGE, _MAX_GAIN_CHANGE), rng.random() < 0.5
    # A tile's surface continues past its edge, and an image's background mostly does not change there.
    padding_mode = "reflection" if views.grid.tiles else "border"

    def warp_planes(planes: Tensor, mode: str) -> Tensor:
        grid = functional.affine_grid(matrix[None], [1, *planes.shape], align_corners=False)
        return functional.grid_sample(planes[None].cpu().float(), grid, mode, padding_mode, align_corners=False)[0]

    def perturb_view(view: Tensor) -> Tensor:
        planes = (gain * warp_planes(view.permute(2, 0, 1), "bicubic")).round().clamp(0, 255).byte()
        return _compress_view(planes.permute(1, 2, 0)) if is_compressed else planes.permute(1, 2, 0)

    if masks := views.masks:  # The inpainted area moves with the pixels.
        valid_mask = torch.stack([warp_planes(mask, "nearest") for mask in masks.valid_mask]).to(masks.valid_mask)
        masks = replace(masks, valid_mask=valid_mask)
    pixels = torch.stack([perturb_view(view) for view in views.pixels]).to(views.pixels.device)
    return replace(views, pixels=pixels, masks=masks)


def _compress_view(view: Tensor) -> Tensor:
    file = io.BytesIO()
    Image.fromarray(view.numpy()).save(file, "JPEG", quality=_JPEG_QUALITY)
    return convert_to_tensor(Image.open(file))
