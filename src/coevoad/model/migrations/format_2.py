"""Migrates model.json from format 2 to format 3.

Tile screening is removed, the score becomes named terms, constants of the code become configuration, and keys take
standard names. Each table maps a format 2 key to its format 3 key; a key that it doesn't list keeps its name.
"""

from typing import Any

_Json = dict[str, Any]
_TOP_LEVEL_KEYS = {
    "towers": "encoders",
    "good_deviation": "normal_logit_std",
    "usual_frame": "image_limits",
}
_ROI_KEYS = {
    "faintest_edge": "min_edge_strength",
    "fewest_edges": "min_edge_fraction",
    "stray_edges": "outlier_fraction",
    "most_zoom": "max_zoom",
    "most_stretch": "max_stretch",
}
_TILING_KEYS = {
    "tile": "tile_size",
    "one_pass_side": "max_untiled_size",
    "one_pass_aspect": "max_untiled_aspect",
    "usual_tile": "default_tile_size",
}
_MASK_MARGIN_KEYS = {"resampling_reach": "dilation_size", "seam_share": "seam_fraction"}
_IMAGE_LIMIT_KEYS = {
    "least_detail": "min_edge_density",
    "least_sharpness": "min_sharpness",
    "least_likeness": "min_similarity",
    "most_contrast": "max_contrast",
}
_ADAPTATION_KEYS = {
    "images": "image_count",
    "unlabelled": "is_unlabeled",
    "held_out_scores": "normal_scores",
    "defective_scores": "anomalous_scores",
    "examples": "samples",
}
_SAMPLE_KEYS = {"role": "label", "kind": "defect_class", "insisted": "force_include"}
_PROVENANCE_KEYS = {"parts": "categories", "held_out": "held_out_categories"}
_PROMPT_BANK_KEYS = {
    "size": "map_size",
    "layers": "layer_count",
    "patch_width": "patch_dim",
    "token_width": "token_dim",
    "joint_width": "projection_dim",
    "slots": "slot_count",
    "context_tokens": "context_token_count",
    "state_tokens": "state_token_count",
    "heads": "num_heads",
    "fusion_width": "fusion_dim",
    "top_share": "top_pixel_fraction",
    "blur_share": "blur_fraction",
    "steepness": "score_slope",
}
_GUIDED_FILTER_KEYS = {
    "reach": "sigma_fraction",
    "flat_variance": "epsilon",
    "faintest_edge": "min_edge_strength",
    "usual_edge": "baseline_edge_strength",
}
_LAYOUT_KEYS = {
    "cells": "grid_size",
    "worst_cells": "worst_cell_count",
    "reach": "max_shift_fraction",
    "noise": "distance_offset",
    "steady_mismatch": "stable_distance",
    "most_credit": "max_credit",
}
# The format 3 key, and the value for a scorer without `regions`.
_REGION_KEYS = {
    "suspect_logit": ("min_logit", 0.0),
    "most_read": ("max_classified", 16),
    "mark_depth": ("depth_fraction", 0.35),
    "halo_patches": ("halo_radius", 3),
    "foot_height": ("min_piece_height", 0.55),
    "mark_surround": ("crop_scale", 1.3),
    "smallest_share": ("min_crop_fraction", 0.125),
    "wider": ("context_scale", 1.5),
    "smallest_wide_share": ("min_context_fraction", 0.3),
    "accept_margin": ("accept_margin", 0.01),
    "word_margin": ("class_margin", 0.001),
}
_QUALITY = {
    "contrast_rank": 5,
    "strongest_step_fraction": 0.01,
    "long_step": 8,
    "min_band_fraction": 0.03,
    "max_black_fill": 16.0,
    "min_band_step": 8.0,
    "min_band_width": 0.9,
    "dark_brightness": 24.0,
    "bright_brightness": 232.0,
    "noise_contrast": 4.0,
    "clipped_contrast": 12.0,
    "soft_contrast": 16.0,
    "soft_sharpness": 0.5,
    "size_tolerance": 0.1,
    "blank_brightness_tolerance": 0.3,
    "blank_brightness_margin": 2.0,
}
# Format 2 resized with Pillow, whose pixels differ from torch's by up to this mean.
_RESIZE_TOLERANCE = 0.04


def migrate_format_2(stored: _Json) -> _Json:
    migrated, scorer = _rename_keys(stored, _TOP_LEVEL_KEYS), stored["scorer"]
    del migrated["usual_false_reject"]
    comparison, regions = migrated.pop("comparison"), scorer.get("regions") or {}
    region_config = {key: regions.get(old_key, default) for old_key, (key, default) in _REGION_KEYS.items()}
    region_config |= {"weak_peak_fraction": migrated.pop("weak_region_share"), "min_example_similarity": 0.15}
    migrate_scorer = {"probe": _migrate_probe, "prompt_bank": _migrate_prompt_bank}[scorer["kind"]]
    return migrated | {
        "thresholds_set_under": _migrate_conditions(stored["thresholds_set_under"]),
        "imaging": _migrate_imaging(stored["imaging"]),
        "scorer": migrate_scorer(scorer, comparison),
        "regions": region_config,
        "adaptation": stored["adaptation"] and _migrate_adaptation(stored["adaptation"]),
        "image_limits": stored["usual_frame"] and _rename_keys(stored["usual_frame"], _IMAGE_LIMIT_KEYS),
        "provenance": _rename_keys(stored["provenance"], _PROVENANCE_KEYS),
    }


def _migrate_conditions(conditions: _Json | None) -> _Json | None:
    return conditions and conditions | {"imaging": _migrate_imaging(conditions["imaging"])}


def _migrate_imaging(imaging: _Json) -> _Json:
    roi_constants = {"border_divisor": 11, "background_divisor": 4, "min_zoom": 1.001}
    return {
        "view_size": imaging["side"],
        "intensity_range": imaging["levels"],
        "roi": imaging["focus"] and _rename_keys(imaging["focus"], _ROI_KEYS) | roi_constants,
        "tiling": _rename_keys(imaging["tiling"], _TILING_KEYS),
        "mask_margins": _rename_keys(imaging["ignore_margins"], _MASK_MARGIN_KEYS) | {"valid_mask_stride": 4},
        "edges": {"cell_size": 4, "intensity_offset": 4.0},
        "quality": dict(_QUALITY),
    }


def _migrate_adaptation(adaptation: _Json) -> _Json:
    return _rename_keys(adaptation, _ADAPTATION_KEYS) | {
        "perturbed_scores": [],
        "samples": [_rename_keys(example, _SAMPLE_KEYS) for example in adaptation["examples"]],
        "scored_under": _migrate_conditions(adaptation["scored_under"]),
    }


def _migrate_prompt_bank(scorer: _Json, _: _Json) -> _Json:
    return _rename_keys(scorer, _PROMPT_BANK_KEYS) | {
        "terms": {},
        "descriptors": None,
        "crops": None,
        "defect_classes": [],
    }


def _migrate_probe(scorer: _Json, comparison: _Json) -> _Json:
    regions, crops = scorer["regions"], None
    if regions:
        crops = {"size_fraction": regions["crop_share"], "max_views": regions["most_windows"]}
        crops |= {"min_size": 8, "grid_size": 16}
    map_filter = {"kind": "gaussian", "sigma": scorer["blur_patches"]}
    if scorer["sharpening"]:
        map_filter = {"kind": "guided"} | _rename_keys(scorer["sharpening"], _GUIDED_FILTER_KEYS)
    return {
        "kind": "linear_probe",
        "terms": _create_terms(scorer, comparison),
        "descriptors": {
            "layer_index": scorer["descriptor_layer"],
            "fingerprint_size": 24,
            "duplicate_tolerance": round(comparison["same_image"] + _RESIZE_TOLERANCE, 6),
        },
        "crops": crops,
        "defect_classes": scorer["defects"],
        "embed_dims": scorer["widths"],
        "projection_dim": scorer["joint_width"],
        "held_out_categories": scorer["parts"],
        "masked_logit": scorer["ignored_logit"],
        "temperature": scorer["temperature"],
        "map_filter": map_filter,
        "map_size": scorer["map_side"],
    }


def _create_terms(scorer: _Json, comparison: _Json) -> _Json:
    terms = {
        "pooled_patches": {"temperature": scorer["pooling"]},
        "isolated_peak": {
            "weight": scorer["speck_weight"],
            "tiled_weight": scorer["tiled_speck_weight"],
            "min_logit": scorer["clear_logit"],
            "neighborhood_fraction": scorer["halo_share"],
        },
        "image_prompt": {"weight": scorer["text_weight"]},
        "text_guidance": {"weight": scorer["steering_weight"]},
        "nearest_neighbor": {"weight": comparison["weight"], "median_weight": comparison["median_share"]},
        "normal_features": {"gain": comparison["head_gain"]},
        "defect_head": {},
        "spatial_layout": _rename_keys(comparison["arrangement"], _LAYOUT_KEYS),
    }
    if scorer["level_share"]:
        terms["median_logit"] = {"weight": scorer["level_share"], "bounds": scorer["level_bounds"]}
    if regions := scorer["regions"]:
        terms["crop_prompt"] = {key: regions[key] for key in ("score_weight", "map_weight")}
    return terms


def _rename_keys(record: _Json, new_keys: dict[str, str]) -> _Json:
    return {new_keys.get(key, key): value for key, value in record.items()}
