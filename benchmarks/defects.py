"""Measures how five samples of one defect type affect the other types, and how well three of each classify regions.

python benchmarks/defects.py DEV [MODEL]

It uses the categories that have several defect types, and adapts to 16 normal images of each.
"""

import sys
from collections import Counter, defaultdict

import numpy as np

import coevoad
from coevoad.adaptation.adapter import FewShotAdapter
from coevoad.adaptation.conversion import convert_model
from coevoad.adaptation.support_set import SupportSet
from coevoad.metrics import compute_auroc

REFERENCE_COUNT = 16


def adapt_predictor(predictor, category, anomalous_samples, encoded_images):
    """Return `predictor`, adapted to the category's references and `anomalous_samples`. `encoded_images` is by path."""
    defects = [coevoad.Defect(sample.path, sample.path.parent.name, sample.mask_path) for sample in anomalous_samples]
    support_set = SupportSet(category.reference_paths[:REFERENCE_COUNT], defects)
    support_samples = support_set.create_samples(map(encoded_images.get, support_set.images))
    adapter = FewShotAdapter(predictor, support_set, support_samples)
    return predictor.with_model(adapter.adapt_model(predictor, category.class_name))


def score_samples(predictor, samples, encoded_images):
    pair = predictor.route_rules().pair
    return np.array([float(predictor.score_sample(encoded_images[sample.path], pair).score) for sample in samples])


detector = coevoad.load((sys.argv[2:] or ["default"])[0], cache=True)
unadapted = detector.predictor.with_model(convert_model(detector.model, keep_features=False))
class_counts, auroc_changes = Counter(), []
for category in coevoad.read_dataset(sys.argv[1]).parts:
    samples_by_type = defaultdict(list)
    for sample in category.test_samples:
        samples_by_type[sample.path.parent.name].append(sample)
    normal_samples = samples_by_type.pop("good")[::2]
    if len(samples_by_type) < 2:
        continue
    paths = [sample.path for samples in (normal_samples, *samples_by_type.values()) for sample in samples]
    paths += category.reference_paths[:REFERENCE_COUNT]
    encoded_images = dict(zip(paths, unadapted.encode_images(paths, as_samples=True), strict=True))

    test_samples = normal_samples + [sample for samples in samples_by_type.values() for sample in samples[::2]]
    labels = np.array([sample.is_anomalous for sample in test_samples])
    baseline = adapt_predictor(unadapted, category, [], encoded_images)
    baseline_scores = score_samples(baseline, test_samples, encoded_images)
    for defect_type, samples in samples_by_type.items():
        is_other_type = np.array([sample not in samples for sample in test_samples])
        predictor = adapt_predictor(unadapted, category, samples[:5], encoded_images)
        scores = score_samples(predictor, [sample for sample in test_samples if sample not in samples], encoded_images)
        baseline_auroc = compute_auroc(baseline_scores[is_other_type], labels[is_other_type])
        auroc_changes.append(change := compute_auroc(scores, labels[is_other_type]) - baseline_auroc)
        print(f"{category.name}, adapted to {defect_type}: image AUROC on the other types {change:+.3f}", flush=True)

    anomalous_samples = [sample for samples in samples_by_type.values() for sample in samples[:3]]
    predictor = adapt_predictor(unadapted, category, anomalous_samples, encoded_images)
    for defect_type, samples in samples_by_type.items():
        for sample in samples[3:]:
            (result,) = predictor.create_results([encoded_images[sample.path]], predictor.route_rules())
            for region in result.regions[:1]:
                if region.defect in samples_by_type:
                    class_counts["correct" if region.defect == defect_type else "incorrect"] += 1
                else:
                    class_counts["unclassified"] += 1
print(f"image AUROC change: mean {np.mean(auroc_changes):+.3f}, minimum {min(auroc_changes):+.3f}")
print(f"class of the highest-scoring region of flagged images: {dict(class_counts)}")
