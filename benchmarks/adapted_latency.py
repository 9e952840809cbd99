"""Times adapted models from a JPEG file to the regions and the full-size map, beside anomalib.

python benchmarks/adapted_latency.py [PYTHON_WITH_ANOMALIB]

Each model has the same 16 normal images of 1,024 px. The 5-megapixel frames are adapted to four of their own.
"""

import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from harness import AnomalibProcess, measure_interleaved
from PIL import Image

import coevoad
from coevoad.datasets.synthetic.products import PRODUCTS
from coevoad.seeding import create_rng

PRODUCT, SMALL_SIZE, LARGE_SIZE = PRODUCTS["washer"], (1024, 1024), (2448, 2048)
BASELINES = ("PatchCore", "AnomalyDINO")


def write_image(directory, index, size, defect_type=None, has_background=False):
    """With `has_background`, the part fills only a corner of a plain frame with sensor noise."""
    rng, path = create_rng("latency", index), directory / f"{index}-{size[0]}-{defect_type}-{has_background}.jpg"
    image = Image.fromarray(PRODUCT.render_image(rng, defect_type))
    if has_background:
        frame = Image.fromarray(rng.normal(90, 1.5, (*size[::-1], 3)).astype(np.uint8))
        frame.paste(image.resize(SMALL_SIZE))
        image = frame
    image.resize(size).save(path, quality=92)
    return path


def compute_map(detector, path):
    return detector.detect(path).map


def find_passing_path(detector, paths):
    return next(path for path in paths if detector.detect(path).verdict == "pass")


with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
    write_part = partial(write_image, Path(name))
    paths, calls = [write_part(index, SMALL_SIZE) for index in range(22)], {}
    defective_path = write_part(22, SMALL_SIZE, PRODUCT.defect_types[0])
    # anomalib fits first, since that can take over 20 GB.
    for python in sys.argv[1:]:
        for baseline in BASELINES:
            process = stack.enter_context(AnomalibProcess(python, baseline, "washer", *paths[:16]))
            calls[baseline] = partial(process, paths[16])
    for model in ("default", "fast"):
        zero_shot = coevoad.load(model)
        adapted = zero_shot.adapt(paths[:16], "washer")
        calls[f"{model}, passing"] = partial(compute_map, adapted, find_passing_path(adapted, paths[16:]))
        calls[f"{model}, defective"] = partial(compute_map, adapted, defective_path)
    for label, has_background in (("fast, 5 MP", False), ("fast, 5 MP with background", True)):
        frames = [write_part(index, LARGE_SIZE, None, has_background) for index in range(7)]
        adapted = zero_shot.adapt(frames[:4], "washer")
        calls[label] = partial(compute_map, adapted, min(frames[4:], key=lambda path: adapted.detect(path).score))
    timings = measure_interleaved(calls, rounds=7)

for name, seconds in timings.items():
    speedups = [f"{timings[baseline] / seconds:4.1f} x {baseline}" for baseline in BASELINES if baseline in timings]
    print(f"{name:28} {1000 * seconds:6.0f} ms", *speedups, sep="  ")
