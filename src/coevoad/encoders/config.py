"""The stored configuration of a model's backbones and image encoders."""

from pydantic import PositiveInt

from coevoad.frozen_config import FrozenConfig
from coevoad.hashing import hash_values

LOCAL_REVISION_PREFIX = "local-"


class Backbone(FrozenConfig):
    """A pretrained checkpoint.

    Attributes:
        name: A repository on the Hugging Face Hub, or a local directory.
        revision: A commit on the Hub or, for a directory, `LOCAL_REVISION_PREFIX` followed by the weights' hash.
        weights: The hash of the weight files. Unless it is None, it is verified when an encoder is loaded.
        activation: The `hidden_act` of the checkpoint's config, verified in the same way.
    """

    name: str
    revision: str
    weights: str | None = None
    activation: str | None = None

    @property
    def is_local(self) -> bool:
        return self.revision.startswith(LOCAL_REVISION_PREFIX)


class EncoderConfig(FrozenConfig):
    """An image encoder.

    Attributes:
        backbone: The checkpoint that has its weights.
        size: The width and height of its input, in pixels.
        layers: The blocks, counted from 1, whose patch tokens it outputs. Without any, it encodes only crops.
        pooled: Whether it also outputs the image embedding that is comparable with text embeddings.
    """

    backbone: Backbone
    size: PositiveInt
    layers: tuple[PositiveInt, ...]
    pooled: bool = False

    @property
    def config_hash(self) -> str:
        """Covers only what affects the outputs, so it excludes the backbone's name or path."""
        return hash_values(self.backbone.revision, self.backbone.activation, self.size, self.layers, self.pooled)
