"""Recognizes samples that are the same photo."""

from collections.abc import Sequence
from pathlib import PurePath

import torch

from coevoad.adaptation.samples import SupportSample
from coevoad.errors import CoevoadError
from coevoad.inference.encoded_image import EncodedImage
from coevoad.model.model import Model
from coevoad.scorers.descriptors import DescriptorConfig

# Two files show one photo if their fingerprints differ by less than this many 8-bit levels, and by less than this
# fraction of the median difference.
_MAX_DIFFERENCE, _MAX_RELATIVE_DIFFERENCE = 2.0, 0.25
_MIN_PATCH_SIMILARITY = 0.95


def merge_samples(
    stored: Sequence[SupportSample], new: Sequence[SupportSample], config: DescriptorConfig
) -> list[SupportSample]:
    """Return each photo once, since a copy is no further evidence. A new label replaces a stored one."""
    samples, replaced_indices = [*stored, *new], set()
    for older, newer in _find_duplicates(samples, config):
        if older >= len(stored) and samples[older].record.label != samples[newer].record.label:
            names = samples[older].display_name, samples[newer].display_name
            raise CoevoadError("{} and {} are one photo, as good and as bad".format(*names))
        if newer >= len(stored):
            replaced_indices.add(older)
    return [sample for index, sample in enumerate(samples) if index not in replaced_indices]


def is_support_sample(model: Model, image: EncodedImage) -> bool:
    """Return whether `model` was adapted to this very image."""
    config = model.config.scorer.descriptors
    if not (model.few_shot_state and image.descriptors and config):
        return False
    fingerprint = image.descriptors.fingerprints[0].cpu().float()
    anomalous = (tensor[0] for key, tensor in model.sample_tensors.items() if key.endswith(".fingerprints"))
    return bool(model.few_shot_state.memory_bank.find_duplicates(fingerprint, config).any()) or any(
        (fingerprint - other).abs().mean() < config.duplicate_tolerance for other in anomalous
    )


def _find_duplicates(samples: Sequence[SupportSample], config: DescriptorConfig) -> list[tuple[int, int]]:
    """Return pairs of indices, the lower first, of the same pixels or of one photo saved in two formats."""
    if len(samples) < 2:
        return []
    fingerprints = torch.stack([sample.fingerprints[0] for sample in samples]).float()
    differences = torch.cdist(fingerprints, fingerprints, p=1) / fingerprints.shape[1]
    # The third nearest is past the image itself and its duplicate, and is no other variant of the part.
    median_difference = float(differences.kthvalue(min(3, len(samples))).values.median())
    is_close = differences < _MAX_RELATIVE_DIFFERENCE * median_difference
    return [
        (older, newer)
        for older, newer in (differences < _MAX_DIFFERENCE).triu(1).nonzero().tolist()
        if _is_duplicate(samples[older], samples[newer], bool(is_close[older, newer]), config)
    ]


def _is_duplicate(first: SupportSample, second: SupportSample, is_close: bool, config: DescriptorConfig) -> bool:
    has_equal_fingerprints = first.fingerprints.shape == second.fingerprints.shape and bool(
        (first.fingerprints.float() - second.fingerprints).abs().mean(1).max() < config.duplicate_tolerance
    )
    is_plain = not (first.record.defect_class or second.record.defect_class)  # A small mark hardly changes an image.
    if (
        is_plain
        and first.record.label == second.record.label == "good"
        and (is_close or first.fingerprints.equal(second.fingerprints))
    ):
        return True
    first_path, second_path = PurePath(first.display_name), PurePath(second.display_name)
    is_converted = first_path.stem == second_path.stem and first_path.suffix != second_path.suffix
    if first.record.label == second.record.label and is_converted:
        return True
    if not (has_equal_fingerprints and first.encoded_image and second.encoded_image):
        return has_equal_fingerprints
    # Fingerprints are sparse, and may miss a scratch.
    return bool((first.get_embeddings().float() * second.get_embeddings()).sum(-1).min() > _MIN_PATCH_SIMILARITY)
