"""Loads a backbone's config, encoders and tokenizer with transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from coevoad.encoders.architecture import Architecture, Modality
from coevoad.encoders.architectures import find_architecture
from coevoad.encoders.config import Backbone
from coevoad.encoders.hub import is_hub_backbone, locate_backbone
from coevoad.errors import CoevoadError, format_error


def import_transformers() -> Any:
    """Import on demand, as it takes seconds. Warnings are off, since loading one encoder lists the other's keys."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_config(backbone: Backbone) -> dict[str, Any]:
    """Return the backbone's config.json, including the default values that the file omits."""
    config_class = import_transformers().AutoConfig
    return _read_with_retry(
        backbone, lambda directory: config_class.from_pretrained(directory, trust_remote_code=False).to_dict()
    )


def get_modality_config(config: dict[str, Any], modality: Modality) -> dict[str, Any]:
    return config.get("vision_config" if modality == "image" else "text_config", config)


def load_encoder(backbone: Backbone, modality: Modality) -> tuple[Architecture, Any]:
    """Return the backbone's architecture, and its frozen float32 transformers model for `modality`."""
    config = load_config(backbone)
    architecture = find_architecture(config["model_type"])
    activation = get_modality_config(config, modality)["hidden_act"]
    if modality not in architecture.class_names:
        raise CoevoadError(f"{backbone.name} has no {modality} encoder")
    if backbone.activation not in (None, activation):
        raise CoevoadError(
            f"this model was trained on {backbone.name} with the activation {backbone.activation}, "
            f"and the backbone's config.json now says {activation}"
        )
    # Only the top-level `projection_dim` is reliable. The copies in the modality configs can be stale defaults.
    overrides = {"projection_dim": config["projection_dim"]} if "projection_dim" in config else {}
    model_class = getattr(import_transformers(), architecture.class_names[modality])

    def read_model(directory: Path) -> Any:
        model, loading_info = model_class.from_pretrained(
            directory, dtype=torch.float32, output_loading_info=True, **overrides
        )
        if missing_keys := sorted(loading_info["missing_keys"]):  # transformers initializes these randomly.
            raise ValueError(f"its weights lack {missing_keys[0]} ({len(missing_keys)} missing in all)")
        return model

    return architecture, _read_with_retry(backbone, read_model).eval().requires_grad_(False)


def load_tokenizer(backbone: Backbone) -> Any:
    def read_tokenizer(directory: Path) -> Any:
        # If files are missing, transformers can build a tokenizer with an empty vocabulary.
        if not (directory / "tokenizer_config.json").is_file():
            raise ValueError("tokenizer_config.json is missing")
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("its tokenizer's vocabulary is missing")
        return tokenizer

    return _read_with_retry(backbone, read_tokenizer)


def _read_with_retry[T](backbone: Backbone, read: Callable[[Path], T], force_download: bool = False) -> T:
    """Call `read` on the backbone's directory. If that fails for a Hub backbone, download it again and retry once."""
    directory = locate_backbone(backbone, force_download)
    try:
        return read(directory)
    except Exception as error:  # safetensors, tokenizers and transformers have no common error class.
        if is_hub_backbone(backbone) and not force_download and not isinstance(error, ImportError | MemoryError):
            return _read_with_retry(backbone, read, force_download=True)
        raise CoevoadError(f"the backbone in {directory} can't be loaded: {format_error(error)}") from error
