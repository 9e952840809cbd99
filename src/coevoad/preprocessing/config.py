"""The stored configuration of decoding and preprocessing."""

from pydantic import Field, PositiveInt

from coevoad.frozen_config import FrozenConfig
from coevoad.io.intensity import IntensityRange
from coevoad.preprocessing.edges import EdgeConfig
from coevoad.preprocessing.ignore_mask import MaskMarginConfig
from coevoad.preprocessing.image_stats import QualityConfig
from coevoad.preprocessing.roi import RoiConfig
from coevoad.preprocessing.tiling import TilingConfig


class ImagingConfig(FrozenConfig):
    """Each view is resized to `view_size` x `view_size`. Without `roi`, an untiled image's view shows it evenly."""

    view_size: PositiveInt
    intensity_range: IntensityRange | None = None
    roi: RoiConfig | None = None
    tiling: TilingConfig = Field(default_factory=TilingConfig)
    mask_margins: MaskMarginConfig = Field(default_factory=MaskMarginConfig)
    edges: EdgeConfig = Field(default_factory=EdgeConfig)
    quality: QualityConfig = Field(default_factory=QualityConfig)
