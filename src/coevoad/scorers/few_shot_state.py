"""What a model has learned from a part's own images."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from coevoad.scorers.memory_bank import MemoryBank

NORMAL_PEAK_LOGIT = -2.0  # `baseline_distance` gives the median normal image this pooled logit.


@dataclass(frozen=True, eq=False)
class LayoutBank:
    """Pooled descriptors of reference images: `cells` is (cells, d, R), and `image_indices` (R,)."""

    cells: Tensor
    image_indices: Tensor


@dataclass(frozen=True, eq=False)
class FewShotState:
    """A head is (d + 1,): linear in a patch's descriptor, with the bias last. A term whose tensor is None is inactive.

    Attributes:
        memory_bank: M normal patches.
        baseline_distance: It is subtracted from each patch's distance from the memory bank.
        layout_bank: None for a single normal image, which doesn't show how much the layout varies.
        background_grid: The width, height and view count of the images that the background applies to.
        layout_distances: Typical layout distances between normal images, in ascending order.
        row_logits: (M,), the zero-shot logit of each row of the memory bank.
        row_baselines: (M,), that logit plus the row's weighted error when other images reconstruct it.
        row_colors: (M, 3).
        color_limit: A scalar, the color distance above which a view has a wrong color.
        defect_head: Gives logits for what the anomalous examples share.
        defect_class_heads: (examples, d + 1). Each is about 1 on its example's defect, and 0 on the mean normal patch.
        mark_residuals: (P, d), the weighted reconstruction residuals of the patches of acceptable marks.
        mark_example_indices: (P,), the example of an acceptable mark that each of those is from.
        mark_prototypes: (examples, d), each example's mean residual, of unit length.
        background_tiles: (T, S, S, 3) uint8, the mean of each tile that shows the same background in all references.
        background_tolerances: (T,), the largest difference of any pixel with which a tile matches that mean.
        background_indices: (T,), those tiles' view indices.
        normal_feature_head: In a model of format 2, it cancels the zero-shot logits of the part's normal features.
    """

    memory_bank: MemoryBank
    baseline_distance: float
    layout_bank: LayoutBank | None = None
    background_grid: tuple[int, ...] | None = None
    layout_distances: Tensor | None = None
    row_logits: Tensor | None = None
    row_baselines: Tensor | None = None
    row_colors: Tensor | None = None
    color_limit: Tensor | None = None
    defect_head: Tensor | None = None
    defect_class_heads: Tensor | None = None
    mark_residuals: Tensor | None = None
    mark_example_indices: Tensor | None = None
    mark_prototypes: Tensor | None = None
    background_tiles: Tensor | None = None
    background_tolerances: Tensor | None = None
    background_indices: Tensor | None = None
    normal_feature_head: Tensor | None = None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> FewShotState:
        layout_bank = None
        if "layout_cells" in tensors:
            layout_bank = LayoutBank(tensors["layout_cells"].float(), tensors["layout_image_indices"])
        grid = tuple(tensors["background_grid"].tolist()) if "background_grid" in tensors else None
        optional = {field.name: tensors.get(field.name) for field in fields(cls)[4:]}
        return cls(MemoryBank.from_tensors(tensors), float(tensors["baseline_distance"]), layout_bank, grid, **optional)

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = self.memory_bank.to_tensors() | {"baseline_distance": torch.tensor(self.baseline_distance)}
        if bank := self.layout_bank:
            tensors |= {"layout_cells": bank.cells.half(), "layout_image_indices": bank.image_indices}
        if self.background_grid:
            tensors["background_grid"] = torch.tensor(self.background_grid)
        return tensors | self._get_optional_tensors()

    def to(self, device: torch.device) -> FewShotState:
        if device.type == "cpu":
            return self
        bank = self.layout_bank
        return replace(
            self,
            memory_bank=self.memory_bank.to(device),
            layout_bank=bank and LayoutBank(bank.cells.to(device), bank.image_indices.to(device)),
            **{name: tensor.to(device) for name, tensor in self._get_optional_tensors().items()},  # type: ignore[arg-type]
        )

    def _get_optional_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
