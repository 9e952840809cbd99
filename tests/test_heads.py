"""The linear probe's discriminants, and the guided filter of its maps."""

import numpy as np
import pytest
import torch

from coevoad.preprocessing.edges import EdgeConfig
from coevoad.scorers.map_filters import GuidedFilter, compute_guidance_image
from coevoad.training.lda import Moments, fit_discriminant
from coevoad.training.patch_sampling import find_hard_negatives

ANOMALOUS_MEAN, HARD_NEGATIVE_MEAN = torch.tensor([3.0, 3.0]), torch.tensor([4.0, 0.0])


def create_gaussian_moments(*means):
    """Return the moments of one unit Gaussian for each label."""
    moments, generator = Moments(2), torch.Generator().manual_seed(0)
    for label, mean in enumerate(means):
        noise = torch.randn(500, 2, generator=generator)
        moments.add_tokens(label, mean + noise - noise.mean(0), torch.ones(500))
    return moments


def test_discriminant_recovers_known_direction():
    torch.manual_seed(0)
    moments, std, anomalous_mean = Moments(3), torch.tensor([1.0, 2, 1]), torch.tensor([2.0, 2, 0])
    for label in (0, 1):
        moments.add_tokens(label, torch.randn(50_000, 3) * std + label * anomalous_mean, torch.ones(50_000))
    weights, bias = fit_discriminant([(1, moments)], [], 1e-6)
    assert [*weights, bias] == pytest.approx([2, 0.5, 0, -2.5], abs=0.06)


def test_hard_negatives_lower_their_logits_and_preserve_logits_of_class_means():
    categories = [(1.0, create_gaussian_moments(torch.zeros(2), ANOMALOUS_MEAN))]
    hard_negatives = [(0.5, create_gaussian_moments(HARD_NEGATIVE_MEAN))]
    before, after = fit_discriminant(categories, [], 0.1), fit_discriminant(categories, hard_negatives, 0.1)
    assert after.weights @ HARD_NEGATIVE_MEAN + after.bias < before.weights @ HARD_NEGATIVE_MEAN + before.bias - 2
    assert float(after.bias) == pytest.approx(float(before.bias), abs=1e-3)
    assert float(after.weights @ ANOMALOUS_MEAN) == pytest.approx(float(before.weights @ ANOMALOUS_MEAN), abs=1e-3)


def test_hard_negatives_have_highest_logits_outside_defect_margin():
    coverage, logits = np.zeros((16, 16)), torch.zeros(16, 16)
    coverage[3, 3], logits[3, 3], logits[4, 5], logits[12, 12] = 1, 9, 8, 2
    indices = find_hard_negatives(coverage, logits.flatten()).tolist()
    assert indices[0] == 12 * 16 + 12
    assert not {3 * 16 + 3, 4 * 16 + 5} & set(indices)


def test_guided_filter_aligns_map_with_image_edge():
    pixels = torch.full((1, 448, 448, 3), 60, dtype=torch.uint8)
    pixels[:, :, 224:] = 200
    guidance_image = compute_guidance_image(pixels, EdgeConfig())
    ramp = ((torch.arange(112) - 55.5) / 4).clamp(-1, 1).expand(1, 1, 112, 112)
    filtered_ramp = GuidedFilter(edge_weight=0).upsample_logits(ramp, guidance_image, 112)[0, 0, 50]
    assert filtered_ramp[56] - filtered_ramp[55] > 2 * (ramp[0, 0, 50, 56] - ramp[0, 0, 50, 55])
    filtered_zeros = GuidedFilter().upsample_logits(0 * ramp, guidance_image, 112)[0, 0, 50]
    assert filtered_zeros[10] < -1 < 1 < filtered_zeros[56]
