"""Compares coevoad's accuracy with anomalib's, with the same test images, normal images, masks and metric code.

python benchmarks/peer_accuracy.py TARGET PYTHON_WITH_ANOMALIB [AnomalyDINO,PatchCore,WinCLIP] [SHOTS] [STRIDE]

Only every STRIDE-th test image is used.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import AnomalibProcess

import coevoad
from coevoad.evaluation.category_metrics import (
    PRIMARY_METRICS,
    EvaluationProtocol,
    average_metrics,
    compute_metrics,
    evaluate_category,
)
from coevoad.evaluation.target import read_target_categories
from coevoad.inference.predictor import RawPrediction
from coevoad.io.opening import read_display_size

target, python, anomalib_models, shots, stride = *sys.argv[1:], *["AnomalyDINO,PatchCore", 4, 1][len(sys.argv) - 3 :]
shots, stride = int(shots), int(stride)
categories = [
    replace(category, test_samples=category.test_samples[::stride]) for category in read_target_categories(target)
]


def evaluate_coevoad(detector, category):
    predictor = (detector.adapt(category.reference_paths[:shots], category.class_name) if shots else detector).predictor
    pair = predictor.route_rules(category.class_name).pair
    return evaluate_category(predictor, category, [pair], EvaluationProtocol()).metrics[0]


def evaluate_anomalib(process, model_name, category):
    process(model_name, category.class_name, *category.reference_paths[:shots])
    predictions = []
    with tempfile.TemporaryDirectory() as directory:
        for sample in category.test_samples:
            process(sample.path, output_path := Path(directory) / "prediction.npz")
            with np.load(output_path) as arrays:
                score = float(arrays["score"])
                predictions.append(RawPrediction(score, score, score, arrays["anomaly_map"]))
    sizes = [read_display_size(sample.path) for sample in category.test_samples]
    return compute_metrics(category.test_samples, sizes, [predictions], category.has_masks, EvaluationProtocol())[0]


def print_metrics(model_name, rows):
    means = "  ".join(f"{name} {value:.3f}" for name, value in average_metrics(rows).items() if name in PRIMARY_METRICS)
    aurocs = [f"{category.name} {row['image_auroc']:.3f}" for category, row in zip(categories, rows, strict=True)]
    print(f"{model_name}, {shots} good images: {means}\n  image AUROC: {', '.join(aurocs)}", flush=True)


detector = coevoad.load(cache=True)
print_metrics("default", [evaluate_coevoad(detector, category) for category in categories])
with AnomalibProcess(python) as process:
    for model_name in anomalib_models.split(","):
        print_metrics(model_name, [evaluate_anomalib(process, model_name, category) for category in categories])
