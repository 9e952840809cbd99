"""The presets: each names its encoders, its trainer and its default settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from coevoad.encoders.architecture import Modality
from coevoad.encoders.architectures import find_architecture
from coevoad.encoders.config import Backbone, EncoderConfig
from coevoad.encoders.hub import CLIP, DINOV2, DINOV2_BASE, SIGLIP_2, pin_backbone
from coevoad.encoders.loading import get_modality_config, load_config
from coevoad.errors import CoevoadError
from coevoad.preprocessing.roi import RoiConfig
from coevoad.preprocessing.tiling import TilingConfig
from coevoad.rules.settings import SearchSettings
from coevoad.training.linear_probe import LinearProbeTrainer
from coevoad.training.prompt_bank import PromptBankTrainer
from coevoad.training.settings import LinearProbeSettings, PromptBankSettings, TrainingSettings
from coevoad.training.trainer import Trainer, TrainingInputs

DEFAULT_SEED = 111


@dataclass(frozen=True)
class _EncoderTemplate:
    """An encoder's configuration, in terms that apply to any backbone.

    Attributes:
        backbone_name: The default backbone.
        image_size: None selects the paper's size for the backbone's patch size.
        depths: The blocks that are read, in quarters of the backbone's block count.
        is_pooled: Whether it also outputs the embedding that is compared with text.
    """

    backbone_name: str
    image_size: int | None
    depths: tuple[int, ...]
    is_pooled: bool = False

    def create_config(self, backbone: Backbone) -> EncoderConfig:
        vision_config = get_modality_config(load_config(backbone), "image")
        layers = sorted({max(round(vision_config["num_hidden_layers"] * depth / 4), 1) for depth in self.depths})
        return EncoderConfig(
            backbone=with_activation(backbone, "image"),
            size=self.image_size or (518 if vision_config["patch_size"] == 14 else 448),
            layers=tuple(layers),
            pooled=self.is_pooled,
        )


@dataclass(frozen=True)
class Preset[Settings: TrainingSettings]:
    """The last of `encoders` is pooled, and its backbone's text encoder embeds the rules."""

    encoders: tuple[_EncoderTemplate, ...]
    create_trainer: Callable[[TrainingInputs, Settings], Trainer]
    training: Settings
    search: SearchSettings
    tiling: TilingConfig = field(default_factory=TilingConfig)
    roi: RoiConfig | None = field(default_factory=RoiConfig)

    def resolve_encoders(self, backbone_names: Sequence[str]) -> tuple[EncoderConfig, ...]:
        """A backbone with a text encoder replaces the last encoder's, and one without replaces the first encoder's."""
        replacements, text_name = {}, self.encoders[-1].backbone_name
        vision_names = [encoder.backbone_name for encoder in self.encoders if encoder.backbone_name != text_name]
        for backbone in map(pin_backbone, backbone_names):
            model_type = load_config(backbone)["model_type"]
            candidates = [text_name] if find_architecture(model_type).get_text_modules else vision_names
            if not candidates or candidates[0] in replacements:
                raise CoevoadError(f"this preset has no encoder left that {backbone.name} ({model_type}) could replace")
            replacements[candidates[0]] = backbone
        return tuple(
            encoder.create_config(replacements.get(encoder.backbone_name) or pin_backbone(encoder.backbone_name))
            for encoder in self.encoders
        )


_LINEAR_PROBE_SEARCH = SearchSettings(
    strategy="crossover",
    real_pairs=True,
    defect_words=True,
    lists=True,
    images_per_label=16,
    normal_transfer=0.6,
    abnormal_transfer=0.6,
    shared_weight=0.3,
    separation=0,
    diversity=0.02,
    transfer="best_held_out",
    own_images=80,
    cross_images=80,
    resamples=0,
    map_side=32,
    keep_thin_defects=True,
    precision="auto",
)
PRESETS: dict[str, Preset[Any]] = {
    "default": Preset(
        (_EncoderTemplate(DINOV2_BASE, 448, (2, 3, 4)), _EncoderTemplate(SIGLIP_2, 224, (4,), is_pooled=True)),
        LinearProbeTrainer,
        LinearProbeSettings(),
        _LINEAR_PROBE_SEARCH,
    ),
    "fast": Preset(
        (_EncoderTemplate(DINOV2, 336, (2, 3, 4)), _EncoderTemplate(SIGLIP_2, 160, (4,), is_pooled=True)),
        LinearProbeTrainer,
        LinearProbeSettings(int8_spared_blocks=0),
        _LINEAR_PROBE_SEARCH,
    ),
    "paper": Preset(
        (_EncoderTemplate(CLIP, None, (1, 2, 3, 4), is_pooled=True),),
        PromptBankTrainer,
        PromptBankSettings(),
        SearchSettings(images_per_label=100),
        TilingConfig(automatic=False),
        roi=None,
    ),
}


def find_preset(name: str) -> Preset[Any]:
    if name not in PRESETS:
        raise CoevoadError(f"no preset {name!r}: choose one of {', '.join(PRESETS)}")
    return PRESETS[name]


def with_activation(backbone: Backbone, modality: Modality) -> Backbone:
    """Record the activation function, because a scorer that was trained with one is invalid with another."""
    return backbone.replace_fields(activation=get_modality_config(load_config(backbone), modality)["hidden_act"])
