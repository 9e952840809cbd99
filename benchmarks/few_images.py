"""Counts the verdicts after adapting to very few normal images, or to a support set with one mislabeled image.

python benchmarks/few_images.py DEV [MODEL] [DRAW_COUNT]

It tests all anomalous test images, and every third normal one.
"""

import logging
import sys
from collections import Counter, defaultdict

import coevoad
from coevoad.adaptation.adapter import FewShotAdapter
from coevoad.adaptation.conversion import convert_model
from coevoad.adaptation.support_set import SupportSet
from coevoad.seeding import create_rng

DRAW_COUNT = int((sys.argv[3:] or [5])[0])
REFERENCE_POOL_SIZE = 32
OUTCOMES = ("pass", "review", "fail", "rejected")


def generate_support_sets(category):
    """Yield each setting's name, draw index and support set. The sets of one draw are prefixes of one permutation."""
    for draw_index in range(DRAW_COUNT):
        rng = create_rng("few images", category.name, draw_index)
        paths = rng.permutation(category.reference_paths[:REFERENCE_POOL_SIZE]).tolist()
        for count in (1, 2, 4):
            yield f"{count} good", draw_index, SupportSet(paths[:count])
    anomalous_paths = [sample.path for sample in category.test_samples if sample.is_anomalous]
    mislabeled_path = create_rng("misfiled", category.name).choice(anomalous_paths)
    yield "1 mislabeled of 16", 0, SupportSet([*category.reference_paths[:15], mislabeled_path])


def select_test_samples(category):
    normal_samples = [sample for sample in category.test_samples if not sample.is_anomalous]
    return [sample for sample in category.test_samples if sample.is_anomalous] + normal_samples[::3]


def predict_outcomes(predictor, category, encoded_images):
    """Yield each test sample's label, and one of `OUTCOMES`. `encoded_images` is by path."""
    pair, thresholds = predictor.route_rules(category.class_name).pair, predictor.model.config.thresholds
    for sample in select_test_samples(category):
        image = predictor.check_quality(encoded_images[sample.path])
        if isinstance(image, coevoad.ImageError):
            yield sample.is_anomalous, "rejected"
        else:
            score = float(predictor.score_sample(image, pair, category.class_name).raw_score)
            yield sample.is_anomalous, thresholds.classify_score(score)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    detector = coevoad.load((sys.argv[2:] or ["default"])[0], cache=True)
    predictor = detector.predictor.with_model(convert_model(detector.model, keep_features=False))
    counts_by_setting = defaultdict(Counter)
    for category in coevoad.read_dataset(sys.argv[1]).parts:
        paths = [sample.path for sample in category.test_samples] + category.reference_paths[:REFERENCE_POOL_SIZE]
        encoded_images = dict(zip(paths, predictor.encode_images(paths, as_samples=True), strict=True))
        for setting, draw_index, support_set in generate_support_sets(category):
            samples = support_set.create_samples(map(encoded_images.get, support_set.images))
            model = FewShotAdapter(predictor, support_set, samples).adapt_model(predictor, category.class_name)
            outcomes = predict_outcomes(predictor.with_model(model), category, encoded_images)
            counts_by_setting[setting, draw_index].update(outcomes)
    for (setting, draw_index), counts in sorted(counts_by_setting.items()):
        normal, anomalous = ([counts[label, outcome] for outcome in OUTCOMES] for label in (False, True))
        print(f"{setting:20} draw {draw_index}  {', '.join(OUTCOMES)}: good {normal}, defective {anomalous}")
