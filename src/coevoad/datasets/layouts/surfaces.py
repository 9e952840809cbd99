"""Surface-inspection layouts, whose masks determine the labels: KolektorSDD, KSDD2, DAGM 2007 and RSDD."""

import re
from pathlib import Path

from coevoad.datasets.category import Category, Sample
from coevoad.errors import ImageError
from coevoad.io.discovery import find_subdirectory, list_images, list_subdirectories
from coevoad.io.masks import read_mask


def read_ksdd(root: Path) -> list[Category]:
    directories = [directory for directory in list_subdirectories(root) if re.fullmatch(r"kos\d+", directory.name)]
    category = Category("kolektor_sdd", class_name="commutator")
    for directory in directories:
        _add_masked_samples(category, directory, r"Part\d+", "_label", "test")
    return [category] if directories else []


def read_ksdd2(root: Path) -> list[Category]:
    test_directory = find_subdirectory(root, "test")
    if not test_directory or not any(test_directory.glob("*_GT.png")):
        return []
    category = Category("ksdd2", class_name="metal")
    for split in ("train", "test"):
        if directory := find_subdirectory(root, split):
            # Stems must be all digits, because the official download contains a duplicate named "10301 (copy)".
            _add_masked_samples(category, directory, r"\d+", "_GT", split)
    return [category]


def read_dagm(root: Path) -> list[Category]:
    categories = []
    for directory in (root, *list_subdirectories(root)):
        name = directory.resolve().name
        test_directory = find_subdirectory(directory, "test") if re.fullmatch(r"Class\d+", name) else None
        if test_directory and find_subdirectory(test_directory, "label"):
            category = Category(name, class_name="fabric")
            for split_directory in filter(None, (find_subdirectory(directory, "train"), test_directory)):
                mask_paths = _index_images_by_stem(find_subdirectory(split_directory, "label"))
                for path in list_images(split_directory):
                    mask_path = mask_paths.get(f"{path.stem}_label")
                    category.add_sample(Sample(path, mask_path is not None, mask_path), split_directory.name.lower())
            categories.append(category)
    return categories


def read_rsdd(root: Path) -> list[Category]:
    categories = []
    for directory in (root, *list_subdirectories(root)):
        if image_directory := find_subdirectory(directory, "rail surface images"):
            mask_paths = _index_images_by_stem(find_subdirectory(directory, "groundtruth"))
            samples = [Sample(path, True, mask_paths.get(path.stem)) for path in list_images(image_directory)]
            categories.append(Category(directory.resolve().name, samples, class_name="metal"))
    return categories


def _index_images_by_stem(directory: Path | None) -> dict[str, Path]:
    return {path.stem: path for path in list_images(directory)} if directory else {}


def _add_masked_samples(category: Category, directory: Path, stem_pattern: str, mask_suffix: str, split: str) -> None:
    """Add each image whose stem matches `stem_pattern`. It is anomalous if its mask has a nonzero pixel."""
    paths = _index_images_by_stem(directory)
    for stem, path in paths.items():
        if not re.fullmatch(stem_pattern, stem):
            continue
        mask_path = paths.get(stem + mask_suffix)
        if mask_path is None:
            category.problems.append(f"{path} has no mask, so its label is unknown")
            continue
        try:
            is_anomalous = bool(read_mask(mask_path).any())
        except ImageError as error:
            category.problems.append(f"{mask_path}: {error}")
        else:
            category.add_sample(Sample(path, is_anomalous, mask_path if is_anomalous else None), split)
