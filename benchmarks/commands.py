"""Times start-up, `detect` on several image counts and sizes, and `adapt`, through the command line and the API.

python benchmarks/commands.py [MODEL]
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import (
    build_command,
    measure_interleaved,
    measure_paper_encoder,
    measure_process,
    measure_seconds,
    write_synthetic_images,
)

import coevoad

model, paper_seconds = (sys.argv[1:] or ["default"])[0], measure_paper_encoder()


def print_timing(label, image_count, seconds, peak_gb=None):
    """With an `image_count` of 0, the speed-up over the paper's encoder is omitted."""
    speedup = f"{image_count * paper_seconds / seconds:6.1f} x CLIP ViT-L/14" if image_count else ""
    print(f"{label:44} {seconds:7.2f} s {speedup:26}", f"{peak_gb:5.2f} GB" if peak_gb else "", flush=True)


def time_command(label, image_count, *arguments):
    print_timing(label, image_count, *measure_process(build_command(*arguments)))


def time_call(label, image_count, function, *arguments):
    print_timing(f"API: {label}", image_count, measure_seconds(partial(function, *arguments)))


def compute_maps(detector, paths):
    for result in detector.detect_many(paths):
        _ = result.map


with tempfile.TemporaryDirectory() as temporary_directory:
    root = Path(temporary_directory)
    os.environ["COEVOAD_CACHE"] = str(root / "cache")
    # The small images have a single design, like the normal images of one category.
    *small_paths, extra_path = write_synthetic_images(root / "small", 101, (256, 256), design_count=1)
    large_paths = write_synthetic_images(root / "large", 1, (6000, 4000))
    (root / "extra").mkdir()
    extra_path = extra_path.rename(root / "extra" / extra_path.name)
    write_synthetic_images(root / "four", 4, (256, 256))

    detect, adapt = ("detect", "--model", model), ("adapt", "--model", model)
    time_command("--help", 0, "--help")
    time_command("detect, 256 px, first run", 0, *detect, small_paths[0])
    warm_runs = sorted(measure_process(build_command(*detect, small_paths[0])) for _ in range(3))
    print_timing("detect, 256 px, later run", 0, *warm_runs[1])
    time_command("detect, 256 px, new name", 0, *detect, small_paths[0], "--name", "gasket")
    time_command("detect --out, 100 of 256 px", 100, *detect, root / "small", "--out", root / "small-output")
    time_command("detect --out, 24 megapixels", 1, *detect, *large_paths, "--out", root / "large-output")
    time_command("adapt, 4 of 256 px", 0, *adapt, root / "four", "--out", root / "model-4")

    detector = coevoad.load(model)
    timings = measure_interleaved({"single": partial(compute_maps, detector, small_paths[:1])}, 9)
    print_timing("API: detect, 256 px", 1, timings["single"])
    time_call("detect, 100 of 256 px", 100, compute_maps, detector, small_paths)
    time_call("detect, 24 megapixels", 1, compute_maps, detector, large_paths)
    time_call("adapt, 4 of 256 px", 4, detector.adapt, small_paths[:4])
    time_call("adapt, 100 of 256 px", 100, lambda: detector.adapt(small_paths).save(root / "model-100"))
    adapted = coevoad.load(root / "model-100")
    adapted.detect(extra_path)
    time_call("adapt, add 1 to 100", 0, adapted.adapt, [extra_path])
    add_image = ("adapt", root / "extra", "--model", root / "model-100", "--out", root / "model-101")
    time_command("adapt, add 1 to 100", 0, *add_image)
