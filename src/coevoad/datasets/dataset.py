"""Detects a data set's layout, and validates its files before training or evaluation starts."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from coevoad.datasets.category import Category
from coevoad.datasets.layouts import directories, indexed, surfaces
from coevoad.errors import CoevoadError, ImageError
from coevoad.io.discovery import list_subdirectories
from coevoad.io.masks import read_gt_mask
from coevoad.io.opening import read_display_size

# Readers are tried in this order, from the most specific layout to the most general.
_READERS = {
    "visa": indexed.read_visa,
    "meta.json": indexed.read_meta_json,
    "ksdd": surfaces.read_ksdd,
    "ksdd2": surfaces.read_ksdd2,
    "dagm": surfaces.read_dagm,
    "rsdd": surfaces.read_rsdd,
    "btad": directories.read_btad,
    "dtd-synthetic": directories.read_dtd_synthetic,
    "mvtec": directories.read_mvtec,
    "folders": directories.read_labeled_directories,
}
_MAX_REPORTED_PROBLEMS = 10


@dataclass(frozen=True)
class Dataset:
    """`parts` holds the categories, sorted by name. `layout` names the detected layout."""

    root: Path
    layout: str
    parts: list[Category]

    @cached_property
    def problems(self) -> list[str]:
        return [problem for category in self.parts for problem in (*category.problems, *_find_file_problems(category))]

    def validate(self) -> Dataset:
        """Return this data set, or raise a `CoevoadError` that lists its first problems."""
        if self.problems:
            lines = self.problems[:_MAX_REPORTED_PROBLEMS]
            if omitted_count := len(self.problems) - len(lines):
                lines.append(f"and {omitted_count} more; `coevoad data` lists them")
            raise CoevoadError("\n  ".join([f"{self.root} has problems:", *lines]))
        return self

    def summarize(self) -> dict[str, object]:
        """Return the output of `coevoad data --json`."""
        categories = {category.name: category.count_samples() for category in self.parts}
        return {"layout": self.layout, "categories": categories, "problems": self.problems}


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Find a labeled data set's layout, categories and problems.

    Args:
        path: One category's directory, or a directory of categories, in any supported layout.

    Example:
        >>> coevoad.read_dataset("my-parts").problems
        []
    """
    root = Path(path)
    if not root.is_dir():
        raise CoevoadError(f"{root} is not a folder")
    subdirectories = list_subdirectories(root)
    # Archives often extract into one extra directory, which is tested for each layout before it counts as a category.
    candidate_roots = [root, *subdirectories] if len(subdirectories) == 1 else [root]
    for layout, read_layout in _READERS.items():
        for directory in candidate_roots:
            if categories := [category for category in read_layout(directory) if not _is_empty(category)]:
                return Dataset(directory, layout, sorted(categories, key=lambda category: category.name))
    raise CoevoadError(
        f"no known layout in {root}: put each part's images in good/ and bad/, or use one of: {', '.join(_READERS)}"
    )


def _is_empty(category: Category) -> bool:
    return not (category.test_samples or category.reference_paths or category.problems)


def _find_file_problems(category: Category) -> Iterator[str]:
    """Yield a message for each unreadable file, and for each mask that is missing, shared or of the wrong size."""
    sizes, samples = {}, category.test_samples
    mask_paths = dict.fromkeys(sample.mask_path for sample in samples if sample.mask_path)
    for path in (*category.reference_paths, *(sample.path for sample in samples), *mask_paths):
        try:
            sizes[path] = read_gt_mask(path).shape[::-1] if path in mask_paths else read_display_size(path)
        except ImageError as error:
            yield f"{path}: {error}" if path.exists() else f"{path} is missing"
    has_masks = category.has_masks
    images_by_mask: dict[Path, Path] = {}
    for sample in samples:
        path, mask_path = sample.path, sample.mask_path
        if mask_path is None:
            if sample.is_anomalous and has_masks:
                yield f"{path} has no mask, though other defective images of {category.name} have"
        elif images_by_mask.setdefault(mask_path, path) != path:
            yield f"{mask_path} would be the mask of both {images_by_mask[mask_path]} and {path}"
        elif (image_size := sizes.get(path)) and (mask_size := sizes.get(mask_path)) and image_size != mask_size:
            yield f"{mask_path} is {mask_size[0]} x {mask_size[1]}, but {path} is {image_size[0]} x {image_size[1]}"
