"""What remains of an image once it has passed the encoders."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from coevoad.preprocessing.image_stats import ImageQualityStats
from coevoad.preprocessing.tiling import TileGrid
from coevoad.scorers.descriptors import PatchDescriptors
from coevoad.scorers.outputs import ViewOutputs


@dataclass(frozen=True, eq=False)
class CropSource:
    """Where an image's crops come from. Each crop passes the encoder once.

    Attributes:
        load_image: Returns the (H, W, 3) uint8 image.
        view_boxes: (V, 4), in the image's pixels.
        visible_mask: (V, 1, S, S) bool, or None without an ignore mask.
        embeddings: The crops' (C,) embeddings so far.
    """

    load_image: Callable[[], Tensor]
    view_boxes: Tensor
    visible_mask: Tensor | None
    embeddings: dict[object, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An image's V views. It can be scored under any prompts, thresholds or few-shot state, but not other heads.

    Attributes:
        grid: The views' positions.
        size: (2,) floats, the image's width and height.
        stats: For the quality checks.
        outputs: The scorer's, before the few-shot terms and the crops.
        descriptors: None unless the model is adapted, or the image is a sample to adapt to.
        crop_source: None for a sample that a model stores. Its `outputs` then hold the crop embeddings that it had.
        valid_mask: (V, 1, h, w), 0 where the image is ignored. None without an ignore mask.
        valid_views: The indices of the views that are not entirely ignored, or None for all.
        tiled_pixels: A tiled image's (V, S, S, 3) views, which are compared with a model's background.
    """

    grid: TileGrid
    size: Tensor
    stats: ImageQualityStats
    outputs: ViewOutputs
    descriptors: PatchDescriptors | None
    crop_source: CropSource | None
    valid_mask: Tensor | None = None
    valid_views: list[int] | None = None
    tiled_pixels: Tensor | None = None

    def get_descriptors(self) -> PatchDescriptors:
        assert self.descriptors is not None
        return self.descriptors

    def offload_tensors(self, load_image: Callable[[], Tensor]) -> EncodedImage:
        """Return a copy for keeping: on the CPU, with float16 descriptors, and `load_image` in place of the pixels."""
        descriptors, source, roi = self.descriptors, self.crop_source, self.grid.roi
        if source is not None:
            visible_mask = None if source.visible_mask is None else source.visible_mask.cpu()
            source = CropSource(load_image, source.view_boxes.cpu(), visible_mask)
        return replace(
            self,
            grid=replace(self.grid, roi=roi and roi.to("cpu")),
            size=self.size.cpu(),
            stats=self.stats.to("cpu"),
            outputs=self.outputs.to("cpu"),
            descriptors=descriptors
            and PatchDescriptors(descriptors.embeddings.half(), descriptors.fingerprints, descriptors.colors).to("cpu"),
            crop_source=source,
            valid_mask=None if self.valid_mask is None else self.valid_mask.cpu(),
            tiled_pixels=None if self.tiled_pixels is None else self.tiled_pixels.cpu(),
        )
