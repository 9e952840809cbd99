"""Compares `--precision auto` and exported files with `--precision fp32`, and measures the int8 file's size and speed.

python benchmarks/agreement.py DEV MODEL [STRIDE]

It runs zero-shot, with the name "part", on every STRIDE-th test image; and on 5-megapixel frames, also adapted.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import coevoad  # This disables onnxruntime's telemetry, so it must be imported first.

# isort: split
import numpy as np
import onnxruntime
from harness import measure_interleaved, write_synthetic_images
from large_frames import (
    DEFAULT_SIZE,
    SPOT,
    adapt_to_category,
    add_defect,
    create_texture_frame,
    load_normal_frame,
    load_upsampled_frame,
)

from coevoad.encoders.runtime import import_openvino
from coevoad.io.reading import read_image
from coevoad.seeding import create_rng

# By the value of an exported file's `verdict` output. It is 3 if the `status` output is not 0.
VERDICTS = ("pass", "review", "fail", "error")
TOLERANCE = 0.005


def get_outcome(result):
    """Return (score, verdict) as an exported file reports them: a rejected image has a score of 1."""
    return (1.0, "error") if isinstance(result, coevoad.ImageError) else (result.score, result.verdict)


def read_images(samples):
    return (np.asarray(read_image(sample.path)) for sample in samples)


def compare_fp32_export(onnx_path, label, detector, images, size=None):
    """Print how an fp32 export differs from `detect --precision fp32`, and return the latter's outcomes."""
    coevoad.export(onnx_path, detector.model, size=size, overwrite=True)
    session, fp32_detector = onnxruntime.InferenceSession(onnx_path), coevoad.load(detector.model, precision="fp32")
    outcomes, differences, status_mismatch_count = [], [], 0
    for image in images:
        score, anomaly_map, status = session.run(["score", "map", "status"], {"image": image})
        (result,) = fp32_detector.detect_many([image])
        outcomes.append(get_outcome(result))
        is_rejected = isinstance(result, coevoad.ImageError)
        status_mismatch_count += is_rejected != bool(status)
        if not (is_rejected or status):
            differences.append([abs(score - result.score), np.abs(anomaly_map - result.map).max()])
    score_errors, map_errors = np.reshape(differences, (-1, 2)).T
    print(
        f"fp32 file, {label}: {len(differences)} scores within {score_errors.max(initial=0):.5f}, "
        f"{(score_errors > TOLERANCE).sum()} over {TOLERANCE}; "
        f"maps within {map_errors.max(initial=0):.4f}, {(map_errors > TOLERANCE).sum()} over {TOLERANCE}; "
        f"{len(outcomes) - len(differences)} rejected, {status_mismatch_count} of them by only one of the two; "
        f"{onnx_path.stat().st_size / 1e6:.0f} MB",
        flush=True,
    )
    return outcomes


def compare_outcomes(label, outcomes, reference_outcomes):
    """Print the fraction of equal verdicts, and the score differences of the images that neither list rejects."""
    is_equal, differences = [], []
    for (score, verdict), (reference_score, reference_verdict) in zip(outcomes, reference_outcomes, strict=True):
        is_equal.append(verdict == reference_verdict)
        if "error" not in (verdict, reference_verdict):
            differences.append(score - reference_score)
    summary = f"{np.mean(differences):+.4f} +- {np.std(differences):.4f}"
    print(f"{label}: {np.mean(is_equal):.1%} equal verdicts; scores {summary}", flush=True)


def run_compiled_model(compiled_model, source):
    score, _, verdict, _ = compiled_model(np.asarray(read_image(source))).to_tuple()
    return float(score), VERDICTS[verdict]


categories, detector = coevoad.read_dataset(sys.argv[1]).parts, coevoad.load(sys.argv[2])
tiling, stride = detector.model.config.imaging.tiling, int((sys.argv[3:] or [1])[0])
samples = [sample for category in categories for sample in category.test_samples][::stride]
tiled_samples = [sample for sample in samples if tiling.needs_tiles(*read_image(sample.path).size)]
untiled_samples = [sample for sample in samples if sample not in tiled_samples]
with tempfile.TemporaryDirectory() as directory:
    onnx_path = Path(directory) / "part.onnx"
    auto_outcomes = list(map(get_outcome, detector.detect_many(read_images(untiled_samples))))

    coevoad.export(onnx_path, detector.model, precision="int8")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    run_int8 = partial(run_compiled_model, import_openvino().Core().compile_model(onnx_path, "CPU", settings))
    (image_path,) = write_synthetic_images(Path(directory), 1, (1024, 1024))
    calls = {"file": partial(run_int8, image_path), "detect": lambda: detector.detect(image_path).map}
    timings = measure_interleaved(calls, rounds=15)
    time_ratio = timings["file"] / timings["detect"]
    print(f"int8 file: {onnx_path.stat().st_size / 1e6:.0f} MB; {time_ratio:.2f} x detect's time", timings)
    compare_outcomes("int8 file against detect", list(map(run_int8, read_images(untiled_samples))), auto_outcomes)

    fp32_outcomes = compare_fp32_export(onnx_path, "untiled", detector, read_images(untiled_samples))
    compare_outcomes("detect against fp32", auto_outcomes, fp32_outcomes)
    for image in (read_image(sample.path) for sample in tiled_samples):
        compare_fp32_export(onnx_path, f"tiled, {image.size}", detector, [np.asarray(image)], image.size)

    category = categories[0]
    anomalous_paths = [sample.path for sample in category.test_samples[::30] if sample.is_anomalous]
    frames = [load_normal_frame(category), *map(load_upsampled_frame, anomalous_paths)]
    textures = [add_defect(create_texture_frame(seed, DEFAULT_SIZE), SPOT, create_rng(seed))[0] for seed in range(3)]
    compare_fp32_export(onnx_path, "5 MP, zero-shot", detector, frames + textures, DEFAULT_SIZE)
    compare_fp32_export(onnx_path, "5 MP, 4 good images", adapt_to_category(detector, category), frames)
