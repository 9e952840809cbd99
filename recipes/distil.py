"""Distills a linear probe: fits a small student's heads to the patch logits of a larger teacher on the source."""

from dataclasses import replace

import torch

from coevoad.encoders.features import FeatureExtractor
from coevoad.preprocessing.resize import resize_images
from coevoad.progress import track_progress
from coevoad.training.linear_probe import create_training_samples
from coevoad.training.patch_features import get_max_grid_size, resample_layers
from coevoad.training.settings import LinearProbeSettings
from coevoad.training.source import SourceDataset, iterate_features

TOP_PATCH_COUNT, RANDOM_PATCH_COUNT = 32, 96  # From each sample.
SHRINKAGE = 1.0  # The ridge penalty, as a multiple of the tokens' mean variance.
CPU = torch.device("cpu")


def distill_heads(student, teacher, source):
    """Both models must be trained on `source`. The result's thresholds are not calibrated until `evolve` has run."""
    categories, seed = student.config.scorer.held_out_categories, student.config.provenance.seed
    if (teacher_categories := teacher.config.scorer.held_out_categories) != categories:
        raise ValueError(f"the teacher was trained on {teacher_categories}, not on {categories}: rebuild it first")
    image_size = teacher.config.imaging.view_size
    samples = create_training_samples(SourceDataset(source), image_size, LinearProbeSettings(), seed)
    tokens, teacher_logits = sample_paired_patches(student, teacher, samples, torch.Generator().manual_seed(seed))
    heads = []
    # A head that holds out a category is fitted to the teacher's head that does so too, on the other categories.
    for index, held_out_category in enumerate((None, *categories)):
        is_included = torch.tensor([sample.category_name != held_out_category for sample in samples])
        targets = teacher_logits[is_included, :, index].flatten()
        heads.append(fit_residual(student.scorer_weights["heads"][index], tokens[is_included].flatten(0, 1), targets))
    return replace(student, scorer_weights=student.scorer_weights | {"heads": torch.stack(heads)})


def sample_paired_patches(student, teacher, samples, generator):
    """Return the student's (samples, patches, C) tokens and the teacher's (samples, patches, heads) logits."""
    teacher_extractor, student_extractor = (
        FeatureExtractor(model.config.encoders, "auto", cache=True) for model in (teacher, student)
    )
    sampled_tokens, sampled_logits = [], []
    results = track_progress(iterate_features(teacher_extractor, samples), "Distilling", len(samples))
    for image, teacher_features, _ in results:
        pixels = resize_images(torch.tensor(image)[None], student_extractor.image_size)
        student_features = student_extractor.extract_features(pixels)
        grid_size = get_max_grid_size(student_features)
        student_tokens, teacher_tokens = (
            torch.cat(resample_layers(features.to(CPU), grid_size), 1)
            for features in (student_features, teacher_features)
        )
        student_logits = apply_heads(student_tokens, student.scorer_weights["heads"])
        teacher_logits = apply_heads(teacher_tokens, teacher.scorer_weights["heads"])
        top_indices = torch.maximum(teacher_logits[:, 0], student_logits[:, 0]).topk(TOP_PATCH_COUNT).indices
        random_indices = torch.randperm(grid_size**2, generator=generator)[:RANDOM_PATCH_COUNT]
        indices = torch.cat([top_indices, random_indices])
        sampled_tokens.append(student_tokens[indices])
        sampled_logits.append(teacher_logits[indices])
    return torch.stack(sampled_tokens), torch.stack(sampled_logits)


def fit_residual(head, tokens, teacher_logits):
    """Return `head` plus a ridge regression on its residual. `teacher_logits` are first scaled to the head's own."""
    logits, mean_token = apply_heads(tokens, head[None])[:, 0], tokens.mean(0)
    targets = (teacher_logits - teacher_logits.mean()) * logits.std() / teacher_logits.std()
    residual = targets - (logits - logits.mean())
    covariance = tokens.T.cov()
    ridge = SHRINKAGE * covariance.diag().mean() * torch.eye(len(covariance))
    weights = torch.linalg.solve(covariance + ridge, tokens.T @ residual / len(tokens))
    return head + torch.cat([weights, -(weights @ mean_token)[None]])


def apply_heads(tokens, heads):
    """Return (N, K) logits from (N, C) `tokens` and (K, C + 1) `heads`, whose last column is the bias."""
    return tokens @ heads[:, :-1].T + heads[:, -1]
