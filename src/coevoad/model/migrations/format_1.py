"""Migrates model.json from format 1 to format 2. The keys here are those of the stored formats."""

from typing import Any

from coevoad.encoders.config import LOCAL_REVISION_PREFIX
from coevoad.encoders.hub import PINNED_BACKBONES

# These values apply only once the model is adapted again.
_LATER_COMPARISON_VALUES = {
    "head_gain": 1.6,
    "arrangement": {"cells": 8, "worst_cells": 4, "reach": 1 / 16, "noise": 0.015, "steady_mismatch": 0.09}
    | {"score_weight": 5.0, "map_weight": 3.0, "most_credit": 0.15},
}


def migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    stored, scorer = dict(stored), dict(stored["scorer"])
    activation = scorer.pop("activation", None)
    if scorer["kind"] == "probe":
        scorer["descriptor_layer"] = scorer.pop("described")
        scorer["tiled_speck_weight"] = scorer["speck_weight"]
        scorer |= {"clear_logit": 1.5, "halo_share": 1 / 16, "ignored_logit": -40.0}
        scorer |= {"regions": None, "sharpening": None, "pooling": 1.0, "level_share": 0.0, "level_bounds": (0.0, 0.0)}
        scorer |= {"temperature": 2.0, "blur_patches": 0.5, "map_side": 128}
    else:
        scorer["steepness"] = 3.0
    tiling = {"automatic": True, "one_pass_side": 1280, "one_pass_aspect": 3, "usual_tile": 896, "overlap": 0.2}
    added = {
        "imaging": {
            "side": max(encoder["size"] for encoder in stored["towers"]),
            "levels": None,
            "focus": None,
            "tiling": tiling | {"tile": stored.pop("tile", None)},
            "screening": None,
            "ignore_margins": {"resampling_reach": 5, "seam_share": 1 / 32},
        },
        "towers": [
            encoder | {"backbone": _add_backbone_checks(encoder["backbone"], activation)}
            for encoder in stored["towers"]
        ],
        "text": _add_backbone_checks(stored["text"], None),
        "scorer": scorer,
        "comparison": {"weight": 16.0, "median_share": 0.5, "same_image": 0.02} | _LATER_COMPARISON_VALUES,
        "good_deviation": stored.pop("good_spread"),
        "weak_region_share": 0.8,
        "usual_false_reject": 0.2,
        "search": stored["search"] | {"lists": False, "keep_thin_defects": True, "precision": "auto"},
        # Format 1 doesn't say whether rules or a mask came before the thresholds or after.
        "thresholds_set_under": None,
        "usual_frame": None,
        "adaptation": stored.get("adaptation") and _add_example_records(stored["adaptation"]),
        "digests": {"weights.safetensors": stored.pop("weights_digest")},
    }
    return stored | added


def _add_example_records(adaptation: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored its images' patches, but not their names."""
    names = [] if adaptation["unlabelled"] else [f"image {index + 1}" for index in range(adaptation["images"])]
    examples = [{"name": name, "role": "good", "kind": None, "insisted": True} for name in names]
    added = {"missed": 0.1, "defective_scores": [], "examples": examples, "scored_under": None}
    return adaptation | added


def _add_backbone_checks(backbone: dict[str, Any], activation: str | None) -> dict[str, Any]:
    revision = backbone["revision"]
    pinned_weights = {pinned.revision: pinned.weights for pinned in PINNED_BACKBONES.values()}
    weights = (
        revision.removeprefix(LOCAL_REVISION_PREFIX)
        if revision.startswith(LOCAL_REVISION_PREFIX)
        else pinned_weights.get(revision)
    )
    return backbone | {"weights": weights, "activation": activation}
