"""Counts the outcomes for altered images of normal parts, after adapting to 16 normal images.

python benchmarks/frames.py DEV [MODEL] [IMAGES_PER_PART]
"""

import io
import sys
from collections import Counter, defaultdict
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import coevoad

MIN_CHROMA = 30  # The color changes apply to images in which a twentieth of the pixels has at least this chroma.


def change_pose(image, degrees=0, width_fraction=0):
    """The border is replicated."""
    padding = max(image.size) // 2
    padded = Image.fromarray(np.pad(np.asarray(image), ((padding, padding), (padding, padding), (0, 0)), "edge"))
    moved = padded.rotate(degrees, Image.Resampling.BICUBIC, translate=(round(width_fraction * image.width), 0))
    return moved.crop((padding, padding, padding + image.width, padding + image.height))


def clear_lower_half(image):
    return image.crop((0, 0, image.width, image.height // 2)).crop((0, 0, *image.size))


def compress_as_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=70)
    return Image.open(buffer)


HARMLESS_CHANGES = {
    "unchanged": lambda image: image,
    "20% darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "20% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "JPEG 70": compress_as_jpeg,
    "shifted by 5%": partial(change_pose, width_fraction=0.05),
    "rotated by 5 degrees": partial(change_pose, degrees=5),
}
# These are applied to only two images of each part.
FAULTS = {
    "half out of view": partial(change_pose, width_fraction=0.5),
    "defocused": lambda image: image.filter(ImageFilter.GaussianBlur(max(image.size) / 85)),
    "lost rows": clear_lower_half,
    "a corner, enlarged": lambda image: image.crop((0, 0, image.width // 8, image.height // 8)).resize(image.size),
}
COLOR_FAULTS = {
    "red and blue swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
    "monochrome": lambda image: image.convert("L"),
}
# Only the parts that are asymmetric and always lie the same way.
POSE_FAULTS = {"mirrored": ImageOps.mirror, "rotated by 30 degrees": partial(change_pose, degrees=30)}
FIXED_PARTS = ("circuit_board", "juice_bottle", "tire")

model, image_count = (sys.argv[2:] or ["default"])[0], int((sys.argv[3:] or [8])[0])
detector, outcome_counts = coevoad.load(model, cache=True), defaultdict(Counter)
for category in coevoad.read_dataset(sys.argv[1]).parts:
    adapted = detector.adapt(category.reference_paths[:16], category.class_name)
    normal_paths = [sample.path for sample in category.test_samples if not sample.is_anomalous]
    images = [Image.open(path).convert("RGB") for path in normal_paths[:image_count]]
    is_colored = np.quantile(np.ptp(np.asarray(images[0]), axis=2), 0.95) >= MIN_CHROMA
    faults = FAULTS | (COLOR_FAULTS if is_colored else {}) | (POSE_FAULTS if category.name in FIXED_PARTS else {})
    for name, alter_image in (HARMLESS_CHANGES | faults).items():
        results = adapted.detect_many(map(alter_image, images[:2] if name in faults else images))
        outcome_counts[name].update(getattr(result, "verdict", "rejected") for result in results)
for name, counts in outcome_counts.items():
    print(f"{name:22}", {outcome: counts[outcome] for outcome in ("rejected", "fail", "review", "pass")})
