"""The prompt bank's losses. The sigmoid of a logit difference, abnormal less normal, is the softmax of both logits."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize


def compute_classification_loss(logit_difference: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy. Both arguments are (B, 1)."""
    return functional.binary_cross_entropy_with_logits(logit_difference, labels)


def compute_segmentation_loss(logit_difference: Tensor, gt_masks: Tensor) -> Tensor:
    """Return the class-balanced focal loss plus the Dice loss, pooled over the batch and summed over the layers.

    `logit_difference` is (B, layers, H, W), and `gt_masks` is (B, 1, H, W).
    """
    dims = (0, 2, 3)
    probabilities = logit_difference.sigmoid()
    true_class_probabilities = torch.where(gt_masks > 0, probabilities, 1 - probabilities)
    focal_loss = -((1 - true_class_probabilities) ** 2) * (true_class_probabilities + 1e-8).log()
    pixel_weights = gt_masks / gt_masks.sum().clamp(min=1) + (1 - gt_masks) / (1 - gt_masks).sum().clamp(min=1)
    intersection = (probabilities * gt_masks).sum(dims)
    dice_loss = 1 - (2 * intersection + 1e-5) / (probabilities.sum(dims) + gt_masks.sum() + 1e-5)
    return (focal_loss * pixel_weights).sum() + dice_loss.sum()


def compute_diversity_loss(normal: Tensor, abnormal: Tensor) -> Tensor:
    """Penalize similarity between the slots of a role, and between the two roles. Both prompts are (B, slots, C)."""
    prompts = normalize(torch.stack([normal, abnormal]), dim=-1)
    slot_count = prompts.shape[2]
    off_diagonal = 1 - torch.eye(slot_count, device=prompts.device)
    slot_similarities = (prompts @ prompts.mT).square() * off_diagonal
    role_similarity = functional.cosine_similarity(prompts[0].mean(1), prompts[1].mean(1), dim=-1)
    return (slot_similarities.sum((0, 2, 3)) / slot_count**2 + 0.5 * (role_similarity - 0.3).clamp(min=0)).mean()
