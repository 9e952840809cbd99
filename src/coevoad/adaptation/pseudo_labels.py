"""Ranks unlabeled images by their zero-shot scores, and by how much each differs from most of the others."""

from collections.abc import Sequence

import numpy as np
import torch

from coevoad.adaptation.samples import PatchRows, SupportSample
from coevoad.errors import ImageError
from coevoad.inference.predictor import Predictor
from coevoad.io.reading import ImageInput
from coevoad.progress import track_progress
from coevoad.scorers.few_shot import FewShotScorer
from coevoad.scorers.memory_bank import compute_similarities
from coevoad.scorers.terms.reconstruction_error import ReconstructionErrorTerm
from coevoad.scorers.terms.top_patches import TopPatchesTerm

_MAX_COMPARED_IMAGES, _MAX_PATCH_COUNT = 12, 2048


def compute_zero_shot_scores(predictor: Predictor, sources: Sequence[ImageInput]) -> list[float]:
    """An image that can't be read gets 1."""
    pair, images = predictor.route_rules().pair, predictor.encode_images(sources)
    return [
        1.0 if isinstance(image, ImageError) else float(predictor.score_sample(image, pair).score)
        for image in track_progress(images, "Ranking the images", len(sources))
    ]


def rank_samples(samples: Sequence[SupportSample], scores: Sequence[float]) -> np.ndarray:
    """Return the indices of `samples`, most normal first, by the worse of their ranks in `scores` and zero-shot.

    Comparison alone favors typical surfaces, even if they have a defect that many images share.
    """
    from scipy.stats import rankdata  # At module level, every command that loads a model would import it.

    ranks = rankdata(scores)
    zero_shot_ranks = rankdata([sample.zero_shot_score or 0.0 for sample in samples], "min")
    return np.lexsort((ranks, np.maximum(ranks, zero_shot_ranks)))


def compute_mutual_scores(samples: Sequence[SupportSample], scorer: FewShotScorer) -> list[float]:
    """A patch's distance is the median over other images, so a defect that a few images share is still distant."""
    compared = list(samples)[:: -(len(samples) // -_MAX_COMPARED_IMAGES)]
    keys = {sample: PatchRows.from_image(sample.get_image()).embeddings for sample in compared}
    keys = {sample: rows[:: -(len(rows) // -_MAX_PATCH_COUNT)] for sample, rows in keys.items()}
    term, fraction = scorer.config.get_term(ReconstructionErrorTerm), scorer.config.get_term(TopPatchesTerm).fraction
    scores = []
    for sample in samples:
        rows, others = PatchRows.from_image(sample.get_image()), [key for key in keys if key is not sample]
        similarities = torch.stack([compute_similarities(rows.embeddings, keys[other]).amax(1) for other in others])
        logits = rows.logits + term.weight * (2 - 2 * similarities.median(0).values).clamp(min=0).sqrt()
        peak = logits.topk(max(round(fraction * sample.get_embeddings().shape[1]), 1)).values.mean()
        scores.append(float(peak - term.median_weight * logits.median()))
    return scores
