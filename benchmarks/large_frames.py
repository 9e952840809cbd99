"""Measures the latency on frames of 5 and 24 megapixels (`cost`), and the recall of small defects (`finds`).

python benchmarks/large_frames.py cost DEV
python benchmarks/large_frames.py finds DEV [MODEL]

The frames are synthetic textures and upsampled images from DEV, all with added sensor noise.
"""

import logging
import math
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from harness import measure_interleaved, measure_seconds, write_synthetic_images
from PIL import Image, ImageDraw

import coevoad
from coevoad.datasets.synthetic.materials import sample_material
from coevoad.seeding import create_rng

FRAME_SIZES = {"5 MP": (2448, 2048), "24 MP": (6000, 4000)}
DEFAULT_SIZE = FRAME_SIZES["5 MP"]
CATEGORY_NAMES = ("bottle", "circuit_board", "impeller", "screw")
SPOT, HAIRLINE = "12 px spots", "hairlines"


def simulate_frame(image, size, seed):
    """Return (H, W, 3) uint8: `image` resized to `size`, with uniform noise of up to 3 gray levels."""
    noise = create_rng("sensor", str(seed)).integers(0, 7, (size[1], size[0], 1), np.uint8)
    return np.asarray(image.convert("RGB").resize(size)).clip(3, 252) - 3 + noise


def create_texture_frame(seed, size):
    """The texture's scale in pixels is independent of `size`."""
    albedo = sample_material(create_rng("large frames", seed), 1224, is_sheet=True).albedo
    pixels = np.pad((255 * albedo.clip(0, 1)).astype(np.uint8), ((0, 776), (0, 1776), (0, 0)), "reflect")
    return simulate_frame(Image.fromarray(pixels[: size[1] // 2, : size[0] // 2]), size, seed)


def load_upsampled_frame(path, size=DEFAULT_SIZE):
    return simulate_frame(Image.open(path), size, path.name)


def add_defect(pixels, defect_type, rng):
    """Return a copy of `pixels` with a defect, and the defect's center (x, y).

    A SPOT is a disk of 12 px, and a HAIRLINE is 3 x 80 px. Either is 30 to 110 gray levels lighter or darker.
    """
    (height, width), angle = pixels.shape[:2], rng.uniform(0, math.pi)
    center, mask_image = rng.integers(6, (width - 6, height - 6)), Image.new("1", (width, height))
    if defect_type == SPOT:
        ImageDraw.Draw(mask_image).ellipse([*(center - 6), *(center + 5)], 1)
    else:
        offset = 40 * np.array([math.cos(angle), math.sin(angle)])
        ImageDraw.Draw(mask_image).line([*(center - offset), *(center + offset)], 1, 3)
    anomalous_pixels, mask = pixels.copy(), np.asarray(mask_image)
    contrast = rng.uniform(30, 110) * (1 if pixels[mask].mean() < 110 else -1)
    anomalous_pixels[mask] = (pixels[mask] + contrast).clip(0, 255)
    return anomalous_pixels, center


def load_normal_frame(category, size=DEFAULT_SIZE):
    return load_upsampled_frame(next(sample.path for sample in category.test_samples if not sample.is_anomalous), size)


def adapt_to_category(detector, category):
    return detector.adapt([load_upsampled_frame(path) for path in category.reference_paths[:4]], category.class_name)


def measure_latency(category, directory):
    def compute_map(detector, path):
        try:
            return detector.detect(path).map
        except coevoad.ImageError as error:  # The quality checks run after the encoders, so the time is still valid.
            print(error)

    (baseline_path,) = write_synthetic_images(directory, 1, (1024, 1024))
    for model in ("default", "fast"):
        # With thresholds of 0 every frame fails, so the time always includes region extraction.
        zero_shot = coevoad.load(model).with_thresholds(0, 0)
        for size_label, size in FRAME_SIZES.items():
            cases = {
                "texture": (zero_shot, create_texture_frame(1, size)),
                category.name: (zero_shot, load_normal_frame(category, size)),
            }
            baseline = measure_interleaved({"baseline": partial(compute_map, zero_shot, baseline_path)}, 9)["baseline"]
            for name, (detector, pixels) in cases.items():
                Image.fromarray(pixels).save(path := directory / "frame.jpg", quality=92)
                (encoded_image,) = detector.predictor.encode_images([path])  # This is also the warm-up.
                seconds = measure_seconds(partial(compute_map, detector, path))
                timing = f"{seconds:6.2f} s {seconds / baseline:5.1f} x"
                print(f"{model:8} {size_label:6} {name:24} {timing} {len(encoded_image.grid.tiles)} tiles", flush=True)


def measure_recall(categories, model):
    zero_shot, counts = coevoad.load(model, cache=True), defaultdict(Counter)

    def count_result(detector, pixels, group, predicate):
        (result,) = detector.detect_many([pixels])
        counts[group].update(frames=1, matches=int(predicate(result)))

    def has_region_at(point, result):
        boxes = [np.reshape(region.box, (2, 2)) for region in getattr(result, "regions", [])]
        return any((top_left <= point).all() and (point <= bottom_right).all() for top_left, bottom_right in boxes)

    def is_stopped(result):
        return getattr(result, "verdict", None) != "pass"

    normal_cases = [("textures, zero-shot", zero_shot, create_texture_frame(seed, DEFAULT_SIZE)) for seed in range(10)]
    for category in categories:
        detectors = {"parts, zero-shot": zero_shot, "parts, 4 good": adapt_to_category(zero_shot, category)}
        anomalous_paths = [sample.path for sample in category.test_samples if sample.is_anomalous]
        for group, detector in detectors.items():
            normal_cases.append((group, detector, load_normal_frame(category)))
            for path in anomalous_paths[:: len(anomalous_paths) // 4][:4]:
                count_result(detector, load_upsampled_frame(path), (group, "real defects, not passed"), is_stopped)
    for case_index, (group, detector, pixels) in enumerate(normal_cases):
        count_result(detector, pixels, (group, "good, not passed"), is_stopped)
        for defect_index, defect_type in enumerate([SPOT] * 6 + [HAIRLINE] * 2):
            frame, center = add_defect(pixels, defect_type, create_rng("defect", case_index, defect_index))
            count_result(detector, frame, (group, f"{defect_type}, localized"), partial(has_region_at, center))
    for group, group_counts in sorted(counts.items()):
        print(*group, dict(group_counts), sep=": ")


def main():
    logging.disable(logging.WARNING)
    categories = [category for category in coevoad.read_dataset(sys.argv[2]).parts if category.name in CATEGORY_NAMES]
    if sys.argv[1] == "finds":
        measure_recall(categories, (sys.argv[3:] or ["default"])[0])
    else:
        with tempfile.TemporaryDirectory() as directory:
            measure_latency(categories[0], Path(directory))


if __name__ == "__main__":
    main()
