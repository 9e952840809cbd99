"""Layouts whose labels are in an index file: VisA's split CSV, and the meta.json of AnomalyCLIP-style projects."""

import csv
import re
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from coevoad.datasets.category import Category, Sample
from coevoad.datasets.layouts.directories import ANOMALOUS_NAMES, NORMAL_NAMES
from coevoad.errors import CoevoadError, format_error

_SPLIT_FILE = Path("split_csv", "1cls.csv")
_COLUMNS = ("object", "split", "label", "image", "mask")
_VISA_CLASS_NAMES = {"pcb": "printed circuit board", "macaroni": "macaroni", "chewinggum": "chewing gum"}


class _MetaJsonRecord(BaseModel):
    img_path: str
    mask_path: str | None = None
    anomaly: bool


def read_visa(root: Path) -> list[Category]:
    """`root` is the whole data set, or one category's directory in it."""
    if (root / _SPLIT_FILE).is_file():
        return _read_split_file(root)
    parent = root.resolve().parent
    if (root / "Data").is_dir() and (parent / _SPLIT_FILE).is_file():
        return [category for category in _read_split_file(parent) if category.name == root.resolve().name]
    return []


def read_meta_json(root: Path) -> list[Category]:
    candidates = (root / "meta.json", *sorted(root.glob("meta_*.json")), root.parent / f"meta_{root.name}.json")
    index_path = next((path for path in candidates if path.is_file()), None)
    if index_path is None:
        return []
    if index_path.name != "meta.json" and len(names := [path.name for path in root.glob("meta_*.json")]) > 1:
        raise CoevoadError(f"{root} indexes several sets ({', '.join(names)}): name one set's folder")
    try:
        adapter = TypeAdapter(dict[str, dict[str, list[_MetaJsonRecord]]])
        splits = adapter.validate_json(index_path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise CoevoadError(f"{index_path}: {format_error(error)[:300]}") from error
    categories: dict[str, Category] = {}
    for split in ("train", "test"):
        for name, records in splits.get(split, {}).items():
            for record in records:
                sample = _create_sample(index_path.parent, record.img_path, record.anomaly, record.mask_path)
                categories.setdefault(name, _create_category(name)).add_sample(sample, split)
    return list(categories.values())


def _create_category(name: str) -> Category:
    return Category(name, class_name=_VISA_CLASS_NAMES.get(name.rstrip("1234"), name))


def _create_sample(root: Path, image_file: str, is_anomalous: bool, mask_file: str | None) -> Sample:
    """`image_file` and `mask_file` are relative to `root`, with slashes or backslashes."""
    mask_path = root / mask_file.replace("\\", "/") if mask_file and is_anomalous else None
    return Sample(root / image_file.replace("\\", "/"), is_anomalous, mask_path)


def _read_split_file(root: Path) -> list[Category]:
    index_path = root / _SPLIT_FILE
    categories: dict[str, Category] = {}
    labels_by_path: dict[Path, tuple[str, str]] = {}
    names_by_directory: dict[Path, str] = {}
    for line_number, row in _read_csv_rows(index_path):
        name, split, label = row["object"], row["split"].lower(), row["label"].lower()
        location = f"{index_path}, line {line_number}"
        if split not in ("train", "test") or label not in NORMAL_NAMES + ANOMALOUS_NAMES or not (name and row["image"]):
            raise CoevoadError(
                f"{location}: expected an object, train or test, normal or anomaly, and an image; "
                f"found {list(row.values())}"
            )
        sample = _create_sample(root, row["image"], label in ANOMALOUS_NAMES, row["mask"])
        if (first_name := names_by_directory.setdefault(sample.path.parent, name)) != name:
            raise CoevoadError(f"{location}: the object is {name!r}, but {first_name!r} for other images in its folder")
        if sample.path not in labels_by_path:
            categories.setdefault(name, _create_category(name)).add_sample(sample, split)
        if labels_by_path.setdefault(sample.path, (split, label)) != (split, label):
            raise CoevoadError(f"{location}: {row['image']} is listed before with another split or label")
    return list(categories.values())


def _read_csv_rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Return the line number and values of each row. Spreadsheets vary the header's line and the delimiter."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise CoevoadError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    for header_index, line in enumerate(lines):
        if set(_COLUMNS) <= set(re.findall(r"\w+", line.lower())):
            reader = csv.reader(lines[header_index:], delimiter=max(",;\t|", key=line.count), skipinitialspace=True)
            try:
                header, *rows = [[cell.strip() for cell in row] for row in reader]
            except csv.Error as error:
                raise CoevoadError(f"{path}: {error}") from error
            names = [name.lower() for name in header]
            if any(names.count(column) != 1 for column in _COLUMNS):
                break
            return [
                (line_number, {column: dict(zip(names, row, strict=False)).get(column, "") for column in _COLUMNS})
                for line_number, row in enumerate(rows, header_index + 2)
                if any(row) and row != header
            ]
    raise CoevoadError(f"{path} needs a header that names each of these columns once: {', '.join(_COLUMNS)}")
