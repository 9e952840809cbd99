"""The description of a backbone architecture. Each module in architectures/ defines one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

Modality = Literal["image", "text"]


@dataclass(frozen=True)
class ImageEncoderModules:
    """The submodules of a transformers vision model.

    Attributes:
        embeddings: Converts pixels to tokens.
        blocks: The transformer blocks.
        prefix_token_count: The number of class and register tokens, which precede the patch tokens.
        input_norm: Applied between `embeddings` and the first block.
        pooling: Converts the last block's output to the image embedding. It is None without a text encoder.
        pools_class_token: Whether `pooling` takes only the class token, rather than all tokens.
        embedding_options: Keyword arguments for the call to `embeddings`.
    """

    embeddings: nn.Module
    blocks: nn.ModuleList
    prefix_token_count: int
    input_norm: nn.Module = field(default_factory=nn.Identity)
    pooling: nn.Module | None = None
    pools_class_token: bool = True
    embedding_options: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class TextEncoderModules:
    """The submodules of a transformers text model.

    Attributes:
        transformer: The embeddings, the layers and the final norm.
        projection: Projects a hidden state to the joint embedding space.
        start_token_count: The number of special tokens that precede the text.
        is_causal: A causal encoder is pooled at the end token, and any other at the last position, after the padding.
        expects_lowercase: Whether the text must be lowercased before tokenization.
    """

    transformer: Any
    projection: nn.Module
    start_token_count: int
    is_causal: bool
    expects_lowercase: bool


@dataclass(frozen=True)
class Architecture:
    """`class_names` has the transformers class of each modality. `mean` and `std` are for pixels from 0 to 1."""

    class_names: dict[Modality, str]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    get_image_modules: Callable[[Any], ImageEncoderModules]
    get_text_modules: Callable[[Any], TextEncoderModules] | None = None
