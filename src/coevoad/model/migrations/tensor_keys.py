"""Renames the tensor keys of formats 1 and 2.

It is applied to every model, because an edit in place rewrites model.json in the current format and not the weights.
"""

import re

from torch import Tensor

_SCORER_KEYS = {
    "kind_head": "class_heads",
    "kind_reader": "text_to_class_projection",
    "usual_embedding": "mean_embedding",
    "usual_crop": "mean_crop_embedding",
    "fusion.mix": "fusion.layer_projection",
    "fusion.attend": "fusion.attention",
    "fusion.lift": "fusion.patch_projection",
    "fusion.out": "fusion.output_projection",
}
_REFERENCE_KEYS = {
    "bank": "embeddings",
    "owners": "image_indices",
    "prints": "fingerprints",
    "print_owners": "fingerprint_image_indices",
    "neighbours": "num_neighbors",
    "level": "baseline_distance",
    "head": "normal_feature_head",
    "taught_head": "defect_head",
    "kind_heads": "defect_class_heads",
    "cells": "layout_cells",
    "cell_owners": "layout_image_indices",
    "mismatches": "layout_distances",
}
_EXAMPLE_KEYS = {
    "defect": "patch_logits",
    "kinds": "class_logits",
    "crop": "crop_embedding",
    "crop_area": "crop_mask",
    "guide": "guidance_image",
    "offset": "score_offset",
    "steps": "descriptor_scale",
    "frame": "image_stats",
    "keep": "valid_mask",
    "prints": "fingerprints",
    "defect_patch": "defect_descriptor",
}
_REMOVED_KEY = "references.marks"  # Tile screening's.


def migrate_tensor_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {_rename_key(key): tensor for key, tensor in tensors.items() if key != _REMOVED_KEY}


def _rename_key(key: str) -> str:
    if match := re.fullmatch(r"scorer\.(.+?)(\.weight|\.bias)?", key):
        return f"scorer.{_SCORER_KEYS.get(match[1], match[1])}{match[2] or ''}"
    if match := re.fullmatch(r"references\.(\w+)", key):
        return f"few_shot.{_REFERENCE_KEYS.get(match[1], match[1])}"
    if match := re.fullmatch(r"examples\.(\d+)\.(\w+)", key):
        return f"samples.{match[1]}.{_EXAMPLE_KEYS.get(match[2], match[2])}"
    return re.sub(r"^int8\.towers\.", "int8.encoders.", key)
