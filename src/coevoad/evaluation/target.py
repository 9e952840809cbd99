"""Reads a target data set, and warns of conditions that limit what its results show."""

import os
from collections.abc import Sequence

from coevoad.datasets.category import Category
from coevoad.datasets.dataset import read_dataset
from coevoad.errors import CoevoadError
from coevoad.hashing import hash_file
from coevoad.model.model import Model
from coevoad.rules.rule import normalize_name


def read_target_categories(target: str | os.PathLike[str]) -> list[Category]:
    """Return the categories of `target` that have test samples."""
    categories = read_dataset(target).validate().parts
    if not any(category.test_samples for category in categories):
        raise CoevoadError(f"{target} has no test images")
    for category in categories:
        normalize_name(category.class_name)  # Raises for an invalid name before any image is encoded.
    return [category for category in categories if category.test_samples]


def list_overlap_warnings(model: Model, categories: Sequence[Category]) -> list[str]:
    """Return a warning for each category that has test images in the source data set of `model`."""
    source_hashes = set(model.config.provenance.source_images)
    return [
        f"The result on {category.name} is not zero-shot: {count} of its images were in the model's source."
        for category in categories
        if (count := sum(hash_file(sample.path) in source_hashes for sample in category.test_samples))
    ]


def list_ignore_mask_warnings(model: Model) -> list[str]:
    return [model.ignore_mask.describe_coverage()] if model.ignore_mask else []
