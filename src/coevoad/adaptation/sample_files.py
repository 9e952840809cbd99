"""Finds and labels the files that `adapt` is given, by the names of their directories."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from coevoad.adaptation.samples import Defect
from coevoad.datasets.layouts.directories import ANOMALOUS_NAMES, MASK_DIRECTORY_NAMES, NORMAL_NAMES, MaskIndex
from coevoad.errors import CoevoadError
from coevoad.io.discovery import find_images

logger = logging.getLogger(__name__)


class DirectoryLabel(NamedTuple):
    label: Literal["good", "bad", "mask"] | None
    defect_class: str | None = None


class SampleFiles(NamedTuple):
    """`accepted` has the examples of each acceptable mark, by its name."""

    normal: list[Path]
    anomalous: list[Defect]
    accepted: dict[str, list[Path]]


def find_sample_files(directory: str | os.PathLike[str], is_unlabeled: bool) -> SampleFiles:
    """A file in an anomalous or mask directory is never normal."""
    root, images = Path(directory), find_images([directory]).images
    labels = {path: parse_directory_label(path.relative_to(root).parts[:-1]) for path in images}
    mask_directories = {_find_ancestor(root, path, MASK_DIRECTORY_NAMES) for path in images}
    masks = MaskIndex(sorted(filter(None, mask_directories)))
    images = masks.extract_masks([path for path in images if labels[path].label != "mask"])
    if is_unlabeled:
        return SampleFiles(images, [], {})
    problems: list[str] = []
    anomalous = {
        path: Defect(path, labels[path].defect_class, masks.find_mask(path, ancestor.parent, problems))
        for path in images
        if (ancestor := _find_ancestor(root, path, ANOMALOUS_NAMES))
    }
    if problems:
        raise CoevoadError(problems[0])
    candidates = [path for path in images if path not in anomalous]
    # Beside a directory of normal or anomalous images, one of another name may hold either.
    normal = [path for path in candidates if labels[path].label == "good"]
    normal = normal or [path for path in candidates if not anomalous or path.parent == root]
    if unused := sorted(set(candidates) - set(normal)):
        logger.warning("Filed as neither good nor bad, and not used: %d, such as %s", len(unused), unused[0])
    by_class: dict[str | None, list[Path]] = {}
    for path in normal:
        by_class.setdefault(labels[path].defect_class, []).append(path)
    accepted = {name: paths for name, paths in by_class.items() if name}
    return SampleFiles(by_class.get(None, []), list(anomalous.values()), accepted)


def parse_directory_label(directories: Sequence[str]) -> DirectoryLabel:
    """`directories` are an image's ancestors, from the top. One under a labeled one gives the class name."""
    names = [directory.lower() for directory in directories]
    if not set(names).isdisjoint(MASK_DIRECTORY_NAMES):
        return DirectoryLabel("mask")
    index = next((index for index, name in enumerate(names) if name in ANOMALOUS_NAMES), None)
    if index is None:
        index = max((index for index, name in enumerate(names) if name in NORMAL_NAMES), default=None)
        if index is None:
            return DirectoryLabel(None)
        return DirectoryLabel("good", directories[index + 1].replace("_", " ") if directories[index + 1 :] else None)
    if not set(names[index:]).isdisjoint(NORMAL_NAMES):
        raise CoevoadError(f"{'/'.join(directories)} is named both bad and good")
    return DirectoryLabel("bad", directories[index + 1].replace("_", " ") if directories[index + 1 :] else None)


def _find_ancestor(root: Path, path: Path, names: tuple[str, ...]) -> Path | None:
    """Return the highest directory between `root` and `path` that has one of `names`."""
    ancestors = (root / directory for directory in reversed(path.relative_to(root).parents[:-1]))
    return next((directory for directory in ancestors if directory.name.lower() in names), None)
