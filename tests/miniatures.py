"""Tiny random backbones and generated data sets."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from coevoad.encoders.loading import import_transformers

# The order and number of these words determine the tiny backbones, so the list is stored and not derived.
TOKENIZER_WORDS = Path(__file__).with_name("tokenizer_words.txt").read_text(encoding="utf-8").split()
TRANSFORMER_CONFIG = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
QUICK_CONFIG = {
    "train": {"drawn": 5, "painted": 1, "int8_images": 0},
    "search": {"population": 4, "generations": 1, "elites": 2, "finalists": 2, "partners": 2, "map_side": 16},
}
QUICK_PAPER_CONFIG = QUICK_CONFIG | {
    "train": {"epochs": 2, "batch": 8, "cached_views": 1, "loss_side": 32, "images_per_label": 3}
}
DEFECT_COLOR = (230, 20, 20)


def create_tokenizer(has_start_token):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    token_ids = {word: index for index, word in enumerate(["<pad>", "<end>", "<unk>", "<start>", *TOKENIZER_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(token_ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<start> $A <end>" if has_start_token else "$A <end>", special_tokens=[("<end>", 1), ("<start>", 3)]
    )
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>"
    )


def save_backbone(model_type, directory):
    transformers = import_transformers()
    torch.manual_seed(0)
    vision_config = TRANSFORMER_CONFIG | {"image_size": 224, "patch_size": 28}
    if model_type.startswith("dinov2"):
        config = transformers.AutoConfig.for_model(model_type, **vision_config)
        transformers.AutoModel.from_config(config).save_pretrained(directory)
        return str(directory)
    tokenizer = create_tokenizer(has_start_token=model_type == "clip")
    text_config = TRANSFORMER_CONFIG | {
        "intermediate_size": 64,
        "vocab_size": len(tokenizer),
        "eos_token_id": 1,
        "bos_token_id": 3,
        "pad_token_id": 0,
    }
    configs = {"text_config": text_config, "vision_config": vision_config | {"intermediate_size": 64}}
    if model_type == "clip":
        transformers.CLIPModel(transformers.CLIPConfig(**configs, projection_dim=24)).save_pretrained(directory)
    else:
        transformers.SiglipModel(transformers.SiglipConfig(**configs)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def fill_box(pixels, box, value):
    """Set the pixels in `box`, which is (left, top, right, bottom) or None, and return `pixels`."""
    if box:
        left, top, right, bottom = box
        pixels[top:bottom, left:right] = value
    return pixels


def create_surface(seed=0, width=96, height=96, defect_box=None):
    """Return (height, width, 3) gray-green noise, with a red rectangle at `defect_box`."""
    pixels = np.random.default_rng(seed).normal((120, 140, 125), 6, (height, width, 3)).astype(np.uint8)
    return fill_box(pixels, defect_box, DEFECT_COLOR)


def create_small_part(width, height, defect_box=None):
    """Return a checkered part on a plain background, from 0.35 to 0.65 of `width` and 0.3 to 0.6 of `height`."""
    pixels, (y, x) = np.full((height, width, 3), 200, np.uint8), np.mgrid[:height, :width]
    is_part = (abs(x / width - 0.5) < 0.15) & (abs(y / height - 0.45) < 0.15)
    checkerboard = ((x // 12 + y // 12) % 2).astype(np.uint8)
    pixels[is_part] = create_surface(0, width, height)[is_part] - 50 * checkerboard[is_part, None]
    return fill_box(pixels, defect_box, DEFECT_COLOR)


def create_mask(box, width=96, height=96, value=255):
    return fill_box(np.zeros((height, width), np.uint8), box, value)


def disable_quality_checks(detector):
    """Return an adapted `detector` without the image limits that it learned."""
    return detector.with_model(detector.model.with_config(image_limits=None))


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_category(directory, seed, normal_count=4, anomalous_count=4, reference_count=4):
    """Write one category in the MVTec AD layout."""
    for index in range(reference_count):
        save_image(directory / "train/good" / f"{index}.png", create_surface(seed + index))
    for index in range(normal_count):
        save_image(directory / "test/good" / f"{index}.png", create_surface(seed + 20 + index))
    for index in range(anomalous_count):
        box = (6 + 18 * index % 70, 10, 22 + 18 * index % 70, 26)
        save_image(directory / "test/spot" / f"{index}.png", create_surface(seed + 40 + index, defect_box=box))
        save_image(directory / "ground_truth/spot" / f"{index}_mask.png", create_mask(box))
    return directory
