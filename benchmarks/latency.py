"""Times one 1,024 px image from file to result, zero-shot, and compares it with the paper's image encoder and WinCLIP.

python benchmarks/latency.py [PYTHON_WITH_ANOMALIB]
"""

import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import AnomalibProcess, create_paper_encoder, measure_interleaved, write_synthetic_images
from PIL import Image

import coevoad
from coevoad.datasets.synthetic.generator import generate_object_image
from coevoad.seeding import create_rng

PAPER_ENCODER = "CLIP ViT-L/14"


def compute_map(detector, path):
    return detector.detect(path, "part").map


with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
    (test_path,) = write_synthetic_images(Path(directory), 1, (1024, 1024))
    four_defects_path = Path(directory) / "four_defects.jpg"
    pixels = generate_object_image(create_rng("benchmark", "flawed"), 448, 4)[0]
    Image.fromarray(pixels).resize((1024, 1024)).save(four_defects_path, quality=92)
    calls = {PAPER_ENCODER: create_paper_encoder()}
    for model in ("default", "fast"):
        zero_shot = coevoad.load(model)
        detectors = {"zero-shot": zero_shot, "fp32": coevoad.load(model, precision="fp32")}
        for setting, detector in detectors.items():
            # With thresholds of 0 every image fails, so the time always includes region extraction.
            calls[f"{model}, {setting}"] = partial(compute_map, detector.with_thresholds(0, 0), test_path)
        calls[f"{model}, four defects"] = partial(compute_map, zero_shot, four_defects_path)
    for python in sys.argv[1:]:
        calls["WinCLIP"] = partial(stack.enter_context(AnomalibProcess(python, "WinCLIP", "part")), test_path)
    timings = measure_interleaved(calls, rounds=7)

for name, seconds in timings.items():
    print(f"{name:26} {1000 * seconds:7.0f} ms  {timings[PAPER_ENCODER] / seconds:5.1f} x {PAPER_ENCODER}")
