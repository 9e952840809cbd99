"""Each trainer's settings. The field names are keys of the [train] table and of model.json."""

from pydantic import Field

from coevoad.encoders.hardware import Precision
from coevoad.frozen_config import FrozenConfig


class TrainingSettings(FrozenConfig):
    precision: Precision


class PromptBankSettings(TrainingSettings):
    """The defaults are the paper's values."""

    precision: Precision = "fp32"
    epochs: int = Field(30, ge=1)
    batch: int = Field(32, ge=1)
    images_per_label: int = Field(100_000, ge=1)
    # The augmented variants of each image, which are cached and reused in turn. With 0, every epoch samples a new one.
    # None means 0 on a GPU, and 2 on a CPU.
    cached_views: int | None = Field(None, ge=0)
    # The probability that a mosaic replaces a sample. None means 0.4 on MVTec AD, and otherwise 0.
    mosaic_rate: float | None = Field(None, ge=0, le=1)
    # The number of epochs without improvement after which a phase stops early.
    patience: int = Field(3, ge=1)
    # The width and height of the maps in the losses and in validation. None means the input's size.
    loss_side: int | None = Field(None, ge=8)
    # Learning rates.
    prompt_rate: float = Field(1e-3, gt=0)
    temperature_rate: float = Field(1e-2, gt=0)
    linear_rate: float = Field(1e-4, gt=0)


class LinearProbeSettings(TrainingSettings):
    precision: Precision = "auto"
    images_per_label: int = Field(16, ge=1)
    # The number of images from the category "assorted". Each is also used with synthetic anomalies.
    assorted: int = Field(64, ge=1)
    # The number of each category's normal images that are also used with synthetic anomalies.
    painted: int = Field(8, ge=0)
    # The number of fully synthetic images, at most the source's sample count. Together they have the source's weight.
    drawn: int = Field(100, ge=0)
    shrinkage: float = Field(2.0, gt=0)
    # The weight of the hard negatives, relative to that of the randomly sampled normal patches.
    hard_weight: float = Field(0.5, gt=0)
    # The passes over the synthetic anomalies for the class heads. The other heads have a closed-form solution.
    epochs: int = Field(12, ge=1)
    # The number of images on which the int8 activation ranges are measured. With 0, the model is not quantized.
    int8_images: int = Field(32, ge=0)
    # The number of the last encoder's first blocks that are not quantized. Their rounding errors reach the embedding
    # that is compared with the rules, and the score amplifies them.
    int8_spared_blocks: int = Field(6, ge=0)
