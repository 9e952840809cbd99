"""The stored configuration of extracting and classifying regions."""

from pydantic import Field, PositiveInt

from coevoad.frozen_config import FrozenConfig


class RegionConfig(FrozenConfig):
    # If a stopped part's map stays below the region threshold, regions are cut at this fraction of its peak.
    weak_peak_fraction: float = Field(0.8, gt=0, le=1)
    # With a user's lists, up to `max_classified` peaks from `min_logit` up are classified.
    min_logit: float = 0.0
    max_classified: PositiveInt = 16
    # A peak's region reaches down by this fraction of its height above the median, and then `halo_radius` patches on.
    depth_fraction: float = Field(0.35, gt=0, lt=1)
    halo_radius: PositiveInt = 3
    # An accepted region is classified again in pieces, down to this fraction of its height.
    min_piece_height: float = Field(0.55, gt=0, lt=1)
    # A region's crop is `crop_scale` times its size, and at least `min_crop_fraction` of the view's.
    crop_scale: float = Field(1.3, ge=1)
    min_crop_fraction: float = Field(0.125, gt=0, le=1)
    # A second, wider crop shows where on the part the region lies.
    context_scale: float = Field(1.5, ge=1)
    min_context_fraction: float = Field(0.3, gt=0, le=1)
    # The cosine similarities by which an accepted class must beat every defect class, and a defect class the next.
    accept_margin: float = 0.01
    class_margin: float = 0.001
    # A region takes an anomalous example's class from this fraction of the way from normal patches to its defect.
    min_example_similarity: float = 0.15
