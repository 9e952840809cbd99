"""Accepts each defect class in turn by three examples, and counts the images that pass before and after.

python benchmarks/marks.py DEV [MODEL]
"""

import sys
from collections import Counter

import coevoad

PARTS, EXAMPLE_COUNT = ("hazelnut", "bottle", "magnetic_tile", "screw", "tire"), 3


def find_passing_paths(detector, encoded_images):
    predictor, review = detector.predictor, detector.model.config.thresholds.review
    pair = predictor.route_rules().pair
    return {path for path, image in encoded_images.items() if predictor.score_sample(image, pair).raw_score < review}


detector, totals = coevoad.load((sys.argv[2:] or ["default"])[0], cache=True), Counter()
for category in sorted(coevoad.read_dataset(sys.argv[1]).parts, key=lambda category: category.name != PARTS[0]):
    if category.name not in PARTS:
        continue
    references = category.reference_paths[:16]
    adapted = detector.adapt(references, category.class_name)
    paths = [sample.path for sample in category.test_samples if sample.is_anomalous]
    encoded_images = dict(zip(paths, adapted.predictor.encode_images(paths, as_samples=True), strict=True))
    passing_before = find_passing_paths(adapted, encoded_images)
    for class_name in sorted({path.parent.name for path in paths}):
        own = [path for path in paths if path.parent.name == class_name]
        accepting = detector.adapt(references, category.class_name, acceptable={class_name: own[:EXAMPLE_COUNT]})
        passing, counts = find_passing_paths(accepting, encoded_images), Counter()
        for group, members in (("own", set(own[EXAMPLE_COUNT:])), ("other", set(paths) - set(own))):
            before, after = len(members & passing_before), len(members & passing)
            counts.update({group: len(members), f"{group} before": before, f"{group} after": after})
        print(category.name, class_name, dict(counts), flush=True)
        totals.update({} if category.name == PARTS[0] else counts)
print(f"All but {PARTS[0]}:", dict(totals))
