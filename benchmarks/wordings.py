"""Measures how zero-shot scores depend on the prompts' meaning: translated, swapped, nonsensical and absent.

python benchmarks/wordings.py DEV [MODEL]
"""

import sys
from collections import defaultdict

import numpy as np

import coevoad
from coevoad.metrics import compute_auroc
from coevoad.rules.rule import NO_RULES, PromptPair

PAIRS = {
    "English": PromptPair.from_rules("a photo of a flawless part", "a photo of a damaged part"),
    "German": PromptPair.from_rules("ein Foto eines makellosen Teils", "ein Foto eines beschädigten Teils"),
    "Spanish": PromptPair.from_rules("una foto de una pieza impecable", "una foto de una pieza dañada"),
    "Chinese": PromptPair.from_rules("一张完好无损的零件的照片", "一张损坏的零件的照片"),
    "English, swapped": PromptPair.from_rules("a photo of a damaged part", "a photo of a flawless part"),
    "nonsense": PromptPair.from_rules("purple Tuesday", "a slow banana"),
    "no rules": NO_RULES,
}

predictor = coevoad.load((sys.argv[2:] or ["default"])[0], cache=True).predictor
aurocs, verdicts = defaultdict(list), defaultdict(list)
for category in coevoad.read_dataset(sys.argv[1]).parts:
    labels = np.array([sample.is_anomalous for sample in category.test_samples])
    images = (predictor.encode_image(sample.path) for sample in category.test_samples)
    scores = np.array([[predictor.predict_image(image, pair).score for pair in PAIRS.values()] for image in images])
    for name, pair_scores in zip(PAIRS, scores.T, strict=True):
        aurocs[name].append(compute_auroc(pair_scores, labels))
        verdicts[name] += map(predictor.model.config.thresholds.classify_score, pair_scores)
for name in PAIRS:
    changed_fraction = np.mean(np.array(verdicts[name]) != verdicts["English"])
    print(f"{name:18} image AUROC {np.mean(aurocs[name]):.3f}; {changed_fraction:.0%} of verdicts differ from English")
