"""The module that is traced: an `AnomalyModel` with fixed prompts, and the exported file's inputs and outputs."""

import torch
from torch import Tensor, nn

from coevoad.inference.anomaly_model import AnomalyModel, PromptEmbeddings
from coevoad.inference.quality_checks import QUALITY_CHECKS
from coevoad.io.opening import MIN_IMAGE_SIZE
from coevoad.preprocessing.resize import get_size_tensor, resize_map
from coevoad.preprocessing.tiling import TileGrid

OUTPUT_NAMES = ("score", "map", "verdict", "status")
# The output `status` is an index into these. The size is checked first, since the other checks assume a valid one.
STATUSES = ("ok", "unsupported_size", "mask_mismatch", *QUALITY_CHECKS)
_ERROR_VERDICT = 3


class ExportedModel(nn.Module):
    """With `grid` it takes images of that size. Without it, it takes any image that needs no tiles."""

    def __init__(self, model: AnomalyModel, prompts: PromptEmbeddings, grid: TileGrid | None) -> None:
        super().__init__()
        self.model, self.prompts, self.grid = model, prompts, grid

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`image` is (H, W, 3) uint8. Unless `status` is 0, `score` is 1, so that no threshold passes the image."""
        height, width = image.shape[:2]
        ((scored, failures),) = self.model([image], [self.grid or TileGrid((width, height))], self.prompts)
        status, thresholds = torch.zeros((), dtype=torch.int64), self.model.config.thresholds
        for name, has_failed in reversed((self._check_size(image) | failures).items()):
            status = torch.where(has_failed, STATUSES.index(name), status)
        # `Thresholds.combine_scores`. Unlike `Max`, `Where` keeps a NaN in every runtime.
        min_score = scored.raw_score.clamp(max=thresholds.review)
        score = torch.where(scored.score < min_score, min_score, scored.score)
        # A score that is not a number is below neither threshold.
        verdict = 2 - (score < thresholds.review).long() - (score < thresholds.fail).long()
        return (
            torch.where(status == 0, score, 1.0),
            resize_map(scored.anomaly_map, width, height),
            torch.where(status == 0, verdict, _ERROR_VERDICT),
            status,
        )

    def _check_size(self, image: Tensor) -> dict[str, Tensor]:
        if self.grid:
            return {}
        (width, height), tiling = get_size_tensor(image), self.model.config.imaging.tiling
        failures = {
            "unsupported_size": (torch.minimum(width, height) < MIN_IMAGE_SIZE) | tiling.needs_tiles(width, height)
        }
        if ignore_mask := self.model.model.ignore_mask:
            failures["mask_mismatch"] = ~ignore_mask.matches_aspect(width, height)
        return failures
