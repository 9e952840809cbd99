"""Writes one ONNX file that inspects one part."""

import json
import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from coevoad.detector import load
from coevoad.errors import CoevoadError, require_extra
from coevoad.hashing import hash_bytes
from coevoad.inference.quality_checks import detect_size_mismatch
from coevoad.io.atomic import write_atomically
from coevoad.io.opening import check_size
from coevoad.model.model import Model
from coevoad.model.serialization import ModelSource
from coevoad.preprocessing.tiling import TileGrid

FilePrecision = Literal["fp32", "int8"]
logger = logging.getLogger(__name__)


def export(
    out: str | os.PathLike[str],
    model: ModelSource = "default",
    name: str | None = None,
    *,
    size: tuple[int, int] | None = None,
    precision: FilePrecision = "fp32",
    overwrite: bool = False,
) -> None:
    """Write one ONNX file that inspects one part.

    Its input `image` is uint8 RGB, height x width x 3, and its outputs are `score`, `map`, `verdict` and
    `status`. The verdict is 0 for pass, 1 for review, 2 for fail and 3 for an image that fails a check. `status` then
    is an index into the metadata's `statuses`. The metadata also has the thresholds and rules.

    Args:
        out: The file to write.
        model: As for `load`.
        name: What the part is.
        size: The width and height of the camera's frames. An adapted model knows its own. A file for frames
            that need tiles takes that size alone; any other takes each image that needs none.
        precision: "int8" gives a smaller and faster file, whose scores differ a little.
        overwrite: Replace an earlier export. Any other file stays.

    Example:
        >>> coevoad.export("gasket.onnx", "gasket-model")
    """
    with require_extra("export"):
        import onnx
        import onnxscript  # noqa: F401

        from coevoad.onnx_export.exported_model import STATUSES
        from coevoad.onnx_export.graph import build_onnx_model
    if precision not in get_args(FilePrecision):
        raise CoevoadError(f"precision must be fp32 or int8, not {precision!r}")
    path = Path(out)
    if path.exists() and not (path.is_file() and _is_unchanged_export(onnx, path)):
        raise CoevoadError(f"{path} exists, and is not an export or has been changed since: choose a new file name")
    if path.exists() and not overwrite:
        raise CoevoadError(f"{path} exists: choose a new file name, or add --overwrite")
    predictor = load(model, precision="fp32").predictor
    if predictor.model.rules.get_defect_classes(predictor.model.resolve_part_name(name)).accept:
        raise CoevoadError(
            "accepted marks can't be exported, since each takes a crop of its own: "
            'use `coevoad detect` or `serve`, or empty the list with `rules set --accept ""`'
        )
    loaded_model = predictor.model
    if precision == "int8" and not loaded_model.int8_ranges:
        raise CoevoadError("this model has no ranges for int8: export it in fp32, or train with int8_images above 0")
    onnx_model = build_onnx_model(predictor, name, _create_tile_grid(loaded_model, size), precision == "int8")
    metadata = {
        "name": loaded_model.resolve_part_name(name),
        "precision": precision,
        "statuses": json.dumps(STATUSES),
        "setting": loaded_model.config.setting,
        "rule": json.dumps(asdict(predictor.describe_rules(predictor.route_rules(name), name))),
        "thresholds": loaded_model.config.thresholds.model_dump_json(),
        "ignored": str(loaded_model.ignore_mask.masked_fraction if loaded_model.ignore_mask else 0.0),
    }
    onnx.helper.set_model_props(onnx_model, metadata)
    onnx_model.doc_string = hash_bytes(onnx_model.SerializeToString())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())
    for warning in loaded_model.list_warnings(name):
        logger.warning("%s", warning)


def _create_tile_grid(model: Model, size: tuple[int, int] | None) -> TileGrid | None:
    """Return None for images that need no tiles. Raise if the model would reject every image of this `size`."""
    tiling, limits = model.config.imaging.tiling, model.config.image_limits
    if not (size := size or (limits.size if limits else None)):
        if tiling.is_enabled:
            message = "The file will reject images over %d px or longer than %g:1. For such frames, give their --size."
            logger.warning(message, tiling.untiled_size_limit, tiling.max_untiled_aspect)
        return None
    check_size(*size)
    if (
        limits
        and limits.size
        and detect_size_mismatch(torch.tensor(size).float(), limits.size, model.config.imaging.quality)
    ):
        raise CoevoadError("the model was adapted to frames of {} x {}, not {} x {}".format(*limits.size, *size))
    if model.ignore_mask and not model.ignore_mask.matches_aspect(*size):
        raise CoevoadError(
            "{} x {} is not of the ignore mask's proportions, {} x {}".format(*size, *model.ignore_mask.size)
        )
    grid = tiling.create_grid(*size)
    return grid if grid.tiles else None


def _is_unchanged_export(onnx: Any, path: Path) -> bool:
    """An export's `doc_string` is the hash of the rest of the file."""
    from google.protobuf.message import DecodeError

    try:
        onnx_model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return False
    stored_hash = onnx_model.doc_string
    onnx_model.ClearField("doc_string")
    return stored_hash == hash_bytes(onnx_model.SerializeToString())
