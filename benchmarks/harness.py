"""Shared benchmark utilities: synthetic inputs, timers, and child processes."""

import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from coevoad.datasets.synthetic.generator import generate_object_image
from coevoad.encoders.loading import import_transformers
from coevoad.seeding import create_rng


def write_synthetic_images(directory, count, size, design_count=4):
    """Write `count` JPEG files of `size`, and return their paths.

    They are rotations of `design_count` synthetic objects that no model was trained or tuned on.
    """
    directory.mkdir(parents=True, exist_ok=True)
    designs = [
        Image.fromarray(generate_object_image(create_rng("benchmark", index), 448, 1)[0]).resize(size)
        for index in range(min(count, design_count))
    ]
    paths = [directory / f"{index:05}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        designs[index % len(designs)].rotate(index // len(designs) % 360).save(path, quality=92)
    return paths


def measure_seconds(call):
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def measure_interleaved(calls, rounds):
    """Return the median seconds of each of `calls`, by name, over `rounds` that follow one warm-up round.

    The calls are interleaved, so that background load affects all of them equally.
    """
    timings = [{name: measure_seconds(call) for name, call in calls.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(round_timings[name] for round_timings in timings) for name in calls}


def create_paper_encoder():
    """Return a function that runs CLIP ViT-L/14's image encoder once, at 518 px in fp32.

    The weights are random, which does not affect the time.
    """
    transformers = import_transformers()
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    config = transformers.CLIPVisionConfig(**shape, image_size=518, patch_size=14, hidden_act="gelu")
    return partial(transformers.CLIPVisionModel(config).eval().requires_grad_(False), torch.randn(1, 3, 518, 518))


def measure_paper_encoder():
    """Print and return the seconds per image of the paper's image encoder."""
    seconds = measure_interleaved({"paper": create_paper_encoder()}, rounds=3)["paper"]
    print(f"CLIP ViT-L/14: {seconds:.2f} s per image", flush=True)
    return seconds


def build_command(*arguments):
    return [sys.executable, "-m", "coevoad", *map(str, arguments)]


def measure_process(command):
    """Run `command`, and return its wall time in seconds and its peak resident memory in GB. Linux only."""
    # A child's peak memory starts at its parent's size, so a small intermediate process takes the measurement.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)"
    )
    return tuple(map(float, subprocess.check_output([sys.executable, "-c", script, *command]).split()))


class AnomalibProcess:
    """Runs peer.py under `python`, which has anomalib. Each call blocks, so it can be interleaved with coevoad's."""

    def __init__(self, python, *arguments):
        script = Path(__file__).with_name("peer.py")
        self._process = subprocess.Popen(
            [python, script, *map(str, arguments)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._wait_until_done()

    def __call__(self, *arguments):
        print(json.dumps(arguments, default=str), file=self._process.stdin, flush=True)
        self._wait_until_done()

    def _wait_until_done(self):
        for line in self._process.stdout:
            if line == "done\n":
                return
        raise RuntimeError(f"peer.py exited with status {self._process.wait()} before it completed the call")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
