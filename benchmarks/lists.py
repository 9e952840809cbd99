"""Measures how well a user's lists classify and accept real defects, after adapting to 16 normal images.

python benchmarks/lists.py DEV [MODEL] [IMAGES_PER_DEFECT_TYPE]
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import coevoad

# By category and defect type. The phrases were written once, before any measurement.
PHRASES = {
    "bottle": {
        "broken_large": "a large broken piece",
        "broken_small": "a small chip",
        "contamination": "contamination",
    },
    "magnetic_tile": {
        "blowhole": "a small hole",
        "break": "a broken edge",
        "crack": "a crack",
        "fray": "a worn patch",
        "uneven": "uneven shading",
    },
    "screw": {
        "manipulated_front": "a bent tip",
        "scratch_head": "a scratched head",
        "scratch_neck": "a scratched shank",
        "thread_side": "a chipped thread",
        "thread_top": "a flattened thread",
    },
    "tire": {"contamination": "contamination", "cut": "a cut", "hole": "a hole"},
    "hazelnut": {"colour": "ink marks"},
}


def predict_results(detector, encoded_images):
    route = detector.predictor.route_rules()
    return [detector.predictor.create_results([image], route)[0] for image in encoded_images]


def count_verdict_changes(original, edited, encoded_images):
    """Count each pair of verdicts under the `original` and the `edited` detector."""
    pairs = zip(predict_results(original, encoded_images), predict_results(edited, encoded_images), strict=True)
    return Counter(f"{before.verdict} -> {after.verdict}" for before, after in pairs)


def encode_flagged_images(detector, paths):
    """Return the encoded images that pass the quality checks, and whose verdict is review or fail."""
    items = map(detector.predictor.check_quality, detector.predictor.encode_images(paths))
    images = [item for item in items if not isinstance(item, coevoad.ImageError)]
    results = predict_results(detector, images)
    return [image for image, result in zip(images, results, strict=True) if result.verdict != "pass"]


def format_percentages(rates):
    return {name: f"{np.mean(values):.0%}" for name, values in rates.items()}


dataset_directory, model, max_image_count = *sys.argv[1:], *["default", 1000][len(sys.argv) - 2 :]
detector, all_rates, total_changes = coevoad.load(model, cache=True), defaultdict(list), defaultdict(Counter)
for name, phrases in PHRASES.items():
    (category,) = coevoad.read_dataset(Path(dataset_directory) / name).parts
    adapted, flagged_images = detector.adapt(category.reference_paths[:16], category.class_name), {}
    for defect_type in phrases:
        paths = [sample.path for sample in category.test_samples if sample.path.parent.name == defect_type]
        flagged_images[defect_type] = encode_flagged_images(adapted, paths[: int(max_image_count)])
    all_images = [image for images in flagged_images.values() for image in images]
    with_defects = adapted.with_rules(defects=list(phrases.values()))
    print(name, "with the defect list alone:", count_verdict_changes(adapted, with_defects, all_images), flush=True)
    for defect_type, phrase in phrases.items():
        if not (images := flagged_images[defect_type]):
            continue
        other_images = [image for other in phrases if other != defect_type for image in flagged_images[other]]
        baseline = adapted.with_rules(defects=[other for other in phrases.values() if other != phrase])
        accepting, rates = baseline.with_rules(accept=[phrase]), {}
        changes = {
            "accepted type": count_verdict_changes(baseline, accepting, images),
            "other types": count_verdict_changes(baseline, accepting, other_images),
        }
        if other_images:
            results = predict_results(with_defects.with_thresholds(0, 0), images)
            classes = [result.regions[0].defect for result in results]
            rates = {"correct": classes.count(phrase) / len(images), "unclassified": classes.count(None) / len(images)}
            for group, counts in changes.items():
                total_changes[group] += counts
            for rate_name, value in rates.items():
                all_rates[rate_name].append(value)
        print(name, defect_type, len(images), format_percentages(rates), changes, flush=True)
print("means over defect types, without hazelnut:", format_percentages(all_rates))
print("verdicts without -> with the accept list, without hazelnut:", dict(total_changes))
