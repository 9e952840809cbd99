"""Content hashes. Each is the first 32 hex digits of a SHA-256, and models and projects store them."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np

_DIGEST_LENGTH = 32
DIGEST_PATTERN = "[0-9a-f]" * _DIGEST_LENGTH  # A glob pattern that matches one hash.
_READ_BLOCK_BYTES = 1 << 22


def hash_values(*values: object) -> str:
    """Hash the JSON form of `values`, with sorted keys. A value that JSON lacks is converted with `str`."""
    return hash_bytes(json.dumps(values, sort_keys=True, default=str).encode())


def hash_arrays(*arrays: np.ndarray) -> str:
    """Hash the shapes and the bytes of `arrays`."""
    hasher = hashlib.sha256(repr([array.shape for array in arrays]).encode())
    for array in arrays:
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:_DIGEST_LENGTH]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def compute_file_checksum(path: Path) -> int:
    """Return the CRC-32, which detects corruption in a large file several times faster than `hash_file`."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
