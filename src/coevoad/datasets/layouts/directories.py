"""Layouts whose directory names are the labels: MVTec AD, BTAD, DTD-Synthetic, and good/ and bad/ directories."""

import re
from collections import defaultdict
from pathlib import Path

from coevoad.datasets.category import Category, Sample
from coevoad.io.discovery import find_subdirectory, iterate_images_recursively, list_images, list_subdirectories

NORMAL_NAMES = ("good", "ok", "normal", "pass", "io")
ANOMALOUS_NAMES = (
    *("bad", "ng", "ko", "nok", "nio", "fail"),
    *("anomaly", "anomalous", "abnormal", "defect", "defects", "defective"),
)
MASK_DIRECTORY_NAMES = ("ground_truth", "groundtruth", "masks", "mask", "gt", "labels")
_MASK_SUFFIX_PATTERN = re.compile(r"[_-](mask|gt|label|segmentation)$", re.IGNORECASE)
_BTAD_CLASS_NAMES = {"01": "metal", "02": "wood", "03": "metal"}
_DTD_NAME_PATTERN = re.compile(r"(Woven|Matted|Marbled|Stratified|Perforated|Mesh|Fibrous|Blotchy)_\d{3}")


def read_btad(root: Path) -> list[Category]:
    directories = [path for path in _list_category_directories(root) if (path / "test" / "ko").is_dir()]
    if not all(directory.resolve().name in _BTAD_CLASS_NAMES for directory in directories):
        return []
    return [_read_category(directory, _BTAD_CLASS_NAMES[directory.resolve().name]) for directory in directories]


def read_dtd_synthetic(root: Path) -> list[Category]:
    directories = _list_category_directories(root)
    matches = [match for directory in directories if (match := _DTD_NAME_PATTERN.fullmatch(directory.resolve().name))]
    if len(matches) != len(directories):
        return []
    return [_read_category(directory, match[1].lower()) for directory, match in zip(directories, matches, strict=True)]


def read_mvtec(root: Path) -> list[Category]:
    has_splits = any(find_subdirectory(directory, "test", "train") for directory in _list_category_directories(root))
    return read_labeled_directories(root) if has_splits else []


def read_labeled_directories(root: Path) -> list[Category]:
    return [_read_category(directory) for directory in _list_category_directories(root)]


def _is_category_directory(directory: Path) -> bool:
    if find_subdirectory(directory, "test", *NORMAL_NAMES, *ANOMALOUS_NAMES):
        return True
    train_directory = find_subdirectory(directory, "train")
    return bool(train_directory and find_subdirectory(train_directory, *NORMAL_NAMES))


def _list_category_directories(root: Path) -> list[Path]:
    return [root] if _is_category_directory(root) else [*filter(_is_category_directory, list_subdirectories(root))]


def _list_reference_paths(train_directory: Path) -> list[Path]:
    normal_directory = find_subdirectory(train_directory, *NORMAL_NAMES)
    return list(iterate_images_recursively(normal_directory)) if normal_directory else list_images(train_directory)


def _read_category(directory: Path, class_name: str = "") -> Category:
    """Under test/, a directory without a normal name is a defect type. Without test/, its name must be a label."""
    category = Category(directory.resolve().name, class_name=class_name)
    if train_directory := find_subdirectory(directory, "train"):
        category.reference_paths = _list_reference_paths(train_directory)
    test_directory = find_subdirectory(directory, "test")
    image_root, problems = test_directory or directory, category.problems
    mask_directories = {find_subdirectory(parent, *MASK_DIRECTORY_NAMES) for parent in (directory, image_root)}
    mask_index = MaskIndex([*filter(None, mask_directories)])
    for label_directory in list_subdirectories(image_root):
        name = label_directory.name.lower()
        paths = [] if name in (*MASK_DIRECTORY_NAMES, "train") else list(iterate_images_recursively(label_directory))
        if paths and not test_directory and name not in NORMAL_NAMES + ANOMALOUS_NAMES:
            problems.append(f"{label_directory} is named neither good nor bad: move it into one of those folders")
            continue
        is_anomalous = name not in NORMAL_NAMES
        for path in mask_index.extract_masks(paths):
            mask_path = mask_index.find_mask(path, image_root, problems) if is_anomalous else None
            category.test_samples.append(Sample(path, is_anomalous, mask_path))
    if test_directory and list_images(test_directory):
        problems.append(f"the images directly in {test_directory} have no label: move them into good/ or bad/")
    if mask_index.by_stem and not category.has_masks and any(sample.is_anomalous for sample in category.test_samples):
        problems.append(f"no mask in {directory} is named after a defective image, as NAME.png or NAME_mask.png")
    return category


class MaskIndex:
    """Matches masks to images by file name.

    Attributes:
        by_stem: From an image's stem to its candidate masks. Each is a pair of the subdirectory names below the mask
            directory, and the mask's path.
    """

    def __init__(self, mask_directories: list[Path]) -> None:
        self.by_stem: dict[str, list[tuple[tuple[str, ...], Path]]] = defaultdict(list)
        self._sibling_masks: dict[Path, Path] = {}  # By the image's path without its extension.
        for directory in mask_directories:
            for path in iterate_images_recursively(directory):
                image_stem = _MASK_SUFFIX_PATTERN.sub("", path.stem)
                self.by_stem[image_stem].append((path.parent.relative_to(directory).parts, path))

    def extract_masks(self, paths: list[Path]) -> list[Path]:
        """Index each mask in `paths` whose image is in the same directory, and return the remaining paths."""
        base_paths, image_paths = {path.with_suffix("") for path in paths}, []
        for path in paths:
            image_base_path = path.parent / _MASK_SUFFIX_PATTERN.sub("", path.stem)
            if _MASK_SUFFIX_PATTERN.search(path.stem) and image_base_path in base_paths:
                self._sibling_masks[image_base_path] = path
            else:
                image_paths.append(path)
        return image_paths

    def find_mask(self, image_path: Path, image_root: Path, problems: list[str]) -> Path | None:
        """Return the mask of `image_path`, which is under `image_root`. If several match, append to `problems`."""
        if sibling_mask := self._sibling_masks.get(image_path.with_suffix("")):
            return sibling_mask
        subdirectories = image_path.parent.relative_to(image_root).parts
        candidates = self.by_stem.get(image_path.stem, [])
        # A mask's subdirectories must be a suffix of the image's, so that another defect type's mask never matches.
        for start in range(len(subdirectories) + 1):
            if matches := [path for names, path in candidates if names == subdirectories[start:]]:
                if len(matches) > 1:
                    problems.append(f"{image_path} has several masks: {', '.join(map(str, matches))}")
                return matches[0]
        # Synonyms of the anomalous label match each other, as in bad/1.png and masks/defect/1.png.
        matches = [path for names, path in candidates if len(names) == 1 and names[0].lower() in ANOMALOUS_NAMES]
        return matches[0] if len(matches) == 1 and subdirectories[0].lower() in ANOMALOUS_NAMES else None
