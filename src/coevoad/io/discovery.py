"""Finds image files, skipping hidden files, system files and the output of `detect`."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from coevoad.errors import CoevoadError
from coevoad.io.manifest import MANIFEST_FILE_NAME

_READABLE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif"),
    *(".pnm", ".ppm", ".pgm", ".pbm", ".pfm"),
}
# Image formats that the reader rejects. Such files are still listed, so that each gets an error and none is skipped.
UNREADABLE_SUFFIXES = {
    *(".heic", ".heif", ".avif", ".jp2", ".j2k", ".jxl", ".exr", ".hdr", ".tga", ".psd", ".dcm", ".fits"),
    *(".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2"),
    *(".rwl", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".kdc", ".mrw"),
}
_IMAGE_SUFFIXES = _READABLE_SUFFIXES | UNREADABLE_SUFFIXES
_SYSTEM_FILE_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
OUTPUT_IMAGE_DIRECTORIES = ("overlays", "masks")
RUN_MARKER = ".coevoad-run.jsonl"


@dataclass
class ImageListing:
    """`images` includes dangling links and directories that can't be listed, so that each gets an error row."""

    images: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)

    def describe_skipped(self) -> str:
        if not self.skipped:
            return ""
        return f"Files passed over, as hidden or not images: {len(self.skipped)}, such as {self.skipped[0]}"


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden and system files."""
    return sorted(path for path in directory.iterdir() if not _is_system_file(path))


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_entries(directory) if path.is_dir() and not _is_output_directory(path)]


def find_subdirectory(directory: Path, *names: str) -> Path | None:
    """Return the first subdirectory whose lowercased name is in `names`."""
    return next((path for path in list_subdirectories(directory) if path.name.lower() in names), None)


def list_images(directory: Path) -> list[Path]:
    return [path for path in list_entries(directory) if is_image_entry(path)]


def iterate_images_recursively(directory: Path) -> Iterator[Path]:
    listing = ImageListing()
    _collect_images(directory, listing)
    return iter(listing.images)


def is_excluded(root: Path, path: Path) -> bool:
    """Return whether `path` is, or lies in, an entry under `root` that listings skip."""
    entries = [entry for entry in (path, *path.parents) if entry != root and entry.is_relative_to(root)]
    return any(_is_system_file(entry) or _is_output_directory(entry) for entry in entries)


def scan_directory(directory: str) -> tuple[list[os.DirEntry[str]], list[os.DirEntry[str]]]:
    """Return the images and the subdirectories in `directory`, unsorted, with no system call for a regular file."""
    with os.scandir(directory) as iterator:
        entries = [entry for entry in iterator if not _is_system_file(entry)]
    subdirectories = [entry for entry in entries if entry.is_dir() and not _is_output_directory(Path(entry))]
    return [entry for entry in entries if is_image_entry(entry)], subdirectories


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def is_image_entry(entry: Path | os.DirEntry[str]) -> bool:
    """A dangling link counts as an image, so that it gets an error."""
    if entry.is_file():
        return has_image_suffix(entry.name)
    return entry.is_symlink() and not Path(entry).exists()


def find_images(paths: Iterable[str | os.PathLike[str]]) -> ImageListing:
    """List the files in `paths` and the images under its directories, without duplicates and in a stable order."""
    input_paths, listing = [Path(path) for path in paths], ImageListing()
    if input_paths and not any(path.exists() for path in input_paths):
        raise CoevoadError(f"{input_paths[0]} does not exist")
    for path in input_paths:
        if path.is_dir():
            _collect_images(path, listing)
        else:
            listing.images.append(path)
    if not listing.images:
        raise CoevoadError(f"no images in {', '.join(map(str, input_paths))}")
    images = dict.fromkeys(listing.images)
    return ImageListing(list(images), [path for path in dict.fromkeys(listing.skipped) if path not in images])


def _collect_images(directory: Path, listing: ImageListing, ancestors: tuple[Path, ...] = ()) -> None:
    """Add the entries under `directory` to `listing`. The resolved `ancestors` detect a cycle of links."""
    if directory.resolve() in ancestors:
        return
    try:
        images, subdirectories = list_images(directory), list_subdirectories(directory)
        skipped = set(directory.iterdir()).difference(images, subdirectories, [directory / MANIFEST_FILE_NAME])
    except OSError:
        listing.images.append(directory)
        return
    listing.images += images
    if not (directory / RUN_MARKER).exists():
        listing.skipped += sorted(skipped)
    for subdirectory in subdirectories:
        _collect_images(subdirectory, listing, (*ancestors, directory.resolve()))


def _is_system_file(path: Path | os.DirEntry[str]) -> bool:
    return path.name.startswith(".") or path.name in _SYSTEM_FILE_NAMES


def _is_output_directory(directory: Path) -> bool:
    """Return whether `directory` holds the overlays or masks of a `detect` run, which are not inputs."""
    return directory.name in OUTPUT_IMAGE_DIRECTORIES and (directory.parent / RUN_MARKER).exists()
