"""The public result of an inspection."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from coevoad.errors import ImageError
from coevoad.model.config import Verdict
from coevoad.model.model import Model
from coevoad.preprocessing.resize import resize_map_array
from coevoad.preprocessing.tiling import Box

_ROWS_PER_STRIP = 2048


@dataclass(frozen=True)
class Region:
    """`box` is left, top, right, bottom in the image's pixels, with right and bottom just outside the region.

    `sentence` decided it. `defect` is its class, if one stands out. An `accepted` region fits a phrase of the accept
    list: it can send the part to review, and does not count toward the fail threshold.
    """

    box: Box
    area: int
    score: float
    defect: str | None
    sentence: str
    accepted: bool = False


@dataclass(frozen=True)
class RuleUsed:
    """`donor` is the source category that the rules came from, if one did; `route` is the step that chose them."""

    normal: str
    abnormal: str
    donor: str | None
    route: str


@dataclass(frozen=True, eq=False)
class Result:
    """One image's inspection.

    Attributes:
        score: From 0 to 1. It orders parts, and is no probability. Accepted regions lower it to the review
            threshold at most.
        verdict: "pass", "review" or "fail".
        rule: The two sentences by which the image was judged.
        size: The upright image's width and height.
        regions: The anomalous regions, highest score first. Accepted ones come last. A part that passes has no
            others, nor has one that is in review only for its accepted regions.
        ignored: The fraction of the image that an ignore mask hid.
        model: The identity of the model, which changes with anything that could change a result.
        coarse_map: The map at the scorer's own resolution.
        region_level: The level of the map at which regions were cut.

    Example:
        >>> result = coevoad.load().detect("part.png")
        >>> boxes = [region.box for region in result.regions]
    """

    score: float
    verdict: Verdict
    rule: RuleUsed
    size: tuple[int, int]
    regions: list[Region]
    ignored: float
    model: str
    coarse_map: np.ndarray = field(repr=False)
    region_level: float = field(repr=False)

    @cached_property
    def map(self) -> np.ndarray:
        """Height x width, from 0 to 1, on a scale that is the same for every image."""
        return resize_map_array(self.coarse_map, *self.size)

    @property
    def mask(self) -> np.ndarray:
        """Height x width, True in the regions that are not accepted."""
        width, height = self.size
        mask, coarse = np.zeros((height, width), bool), Image.fromarray(self.coarse_map)
        if all(region.accepted for region in self.regions):
            return mask
        for top in range(0, height, _ROWS_PER_STRIP):  # A full-size float map can take gigabytes.
            bottom = min(top + _ROWS_PER_STRIP, height)
            box = (0, top * coarse.height / height, coarse.width, bottom * coarse.height / height)
            strip = coarse.resize((width, bottom - top), Image.Resampling.BILINEAR, box)
            mask[top:bottom] = np.asarray(strip) >= self.region_level
        return mask

    def to_dict(self) -> dict[str, Any]:
        """Return a line of `detect --json`, without the path."""
        return {
            "score": self.score,
            "verdict": self.verdict,
            "regions": [asdict(region) | {"box": list(region.box)} for region in self.regions],
            "rule": asdict(self.rule),
            "ignored": self.ignored,
            "model": self.model,
        }


def serialize_outcome(outcome: Result | ImageError, model: Model) -> dict[str, Any]:
    return outcome.to_dict() if isinstance(outcome, Result) else {"error": str(outcome), "model": model.model_hash}
