"""Tiny models with labelled files and an ONNX export. An export takes seconds, so test modules share them."""

import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from miniatures import create_mask, create_surface, disable_quality_checks, fill_box, save_image

import coevoad

SMALL, FIVE_MEGAPIXELS = (300, 200), (2448, 2048)
PART_NAME = "plate"
VERDICTS = ("pass", "review", "fail")


@dataclass(frozen=True)
class ExportCase:
    """`directory` holds model/, part.onnx, and the files of `images` under plate/good/ and plate/bad/."""

    directory: Path
    detector: coevoad.Detector
    images: dict[Path, np.ndarray]

    @property
    def onnx_path(self):
        return self.directory / "part.onnx"


def create_test_images(width, height):
    """Return a normal image, one with several specks, and one with a large spot, by relative path."""
    specks = create_surface(9, width, height)
    for left in range(width // 12, width // 2, width // 6):
        specks[height // 2 + left // 4 :, left : left + width // 100][: height // 100] = 0
    return {
        "good/plain.bmp": create_surface(7, width, height),
        "bad/specks.bmp": specks,
        "bad/spot.bmp": create_surface(8, width, height, (width // 30, height // 20, width // 7, height // 5)),
    }


def adapt_with_ignore_mask(detector, size):
    if size == FIVE_MEGAPIXELS:  # The mask covers one tile completely.
        masked = detector.with_ignore_mask(create_mask((1500, 0, 2448, 950), *size))
        return masked.adapt([create_surface(seed, *size) for seed in range(2)], PART_NAME)
    masked = detector.with_ignore_mask(create_mask((200, 100, 260, 150), *size))
    defective = create_surface(5, *size, (10, 10, 40, 40))
    normal = [create_surface(seed, *size) for seed in range(3)]
    inked = fill_box(create_surface(6, *size), (60, 120, 90, 150), (30, 40, 200))
    return disable_quality_checks(masked.adapt(normal, PART_NAME, bad=[defective], acceptable={"ink": [inked]}))


@cache
def build_export_case(model_directory, setting, size):
    """Set the thresholds midway between the three images' scores, so that each image has a different verdict."""
    directory = Path(tempfile.mkdtemp(prefix="export-", dir=model_directory.parent.parent))
    images = {
        save_image(directory / PART_NAME / name, pixels): pixels for name, pixels in create_test_images(*size).items()
    }
    detector = coevoad.load(model_directory, precision="fp32")
    if setting == "zero-shot":
        detector = detector.with_rules(defects=["a crack"])
    else:
        detector = adapt_with_ignore_mask(detector, size)
    scores = sorted(result.score for result in detector.detect_many(images.values(), PART_NAME))
    detector = detector.with_thresholds(*((low + high) / 2 for low, high in pairwise(scores)))
    detector.save(directory / "model")
    # An adapted model stores its frame size.
    coevoad.export(directory / "part.onnx", directory / "model", PART_NAME, size=None if setting == "adapted" else size)
    return ExportCase(directory, detector, images)
