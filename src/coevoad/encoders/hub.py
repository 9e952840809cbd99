"""Locates a backbone's files, locally or on the Hugging Face Hub, and verifies its weights against the stored hash."""

import logging
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from coevoad.encoders.config import LOCAL_REVISION_PREFIX, Backbone
from coevoad.errors import CoevoadError, format_error
from coevoad.hashing import hash_file, hash_values

SIGLIP = "google/siglip-base-patch16-224"
SIGLIP_2 = "google/siglip2-base-patch16-224"
DINOV2 = "facebook/dinov2-small"
DINOV2_BASE = "facebook/dinov2-base"
CLIP = "openai/clip-vit-large-patch14-336"
PINNED_BACKBONES = {
    SIGLIP: Backbone(
        name=SIGLIP, revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", weights="402daaa32ee8c0fc86ec9ea63009291d"
    ),
    SIGLIP_2: Backbone(
        name=SIGLIP_2, revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2", weights="26848b94202a9aae38d14a74902e94e9"
    ),
    DINOV2: Backbone(
        name=DINOV2, revision="ed25f3a31f01632728cabb09d1542f84ab7b0056", weights="b642c2eb3e9c85c1eb713abebfa30ffd"
    ),
    DINOV2_BASE: Backbone(
        name=DINOV2_BASE,
        revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        weights="1416723904768dabfb63099b40b39067",
    ),
}
_DOWNLOAD_PATTERNS = ["*.json", "*.model", "*.txt", "*.safetensors"]
_MAX_TIMEOUT_SECONDS = 86_400
logger = logging.getLogger(__name__)


def pin_backbone(name: str) -> Backbone:
    """Pin a Hub repository to its current commit, or a local directory to the hash of its weights."""
    if name in PINNED_BACKBONES:
        return PINNED_BACKBONES[name]
    if Path(name).is_dir():
        name = str(Path(name).resolve())
    if directory := Path(name) if Path(name).is_dir() else _find_mirror(name):
        weights_hash = _hash_weights(directory)
        return Backbone(name=name, revision=LOCAL_REVISION_PREFIX + weights_hash, weights=weights_hash)
    directory = _download_snapshot(name, None)
    return Backbone(name=name, revision=directory.name, weights=_hash_weights(directory))


def locate_backbone(backbone: Backbone, force_download: bool = False) -> Path:
    """Return a directory with the verified weights of `backbone`. A corrupt download is repeated once."""
    if is_hub_backbone(backbone):
        directory = _download_snapshot(backbone.name, backbone.revision, force_download)
        if not _has_expected_weights(directory, backbone) and not force_download:
            return locate_backbone(backbone, force_download=True)
    else:
        directory = _find_mirror(backbone.name) or Path(backbone.name)
    if not directory.is_dir():
        raise _create_unavailable_error(backbone.name, "no such folder")
    if not _has_expected_weights(directory, backbone):
        raise CoevoadError(
            f"the weights in {directory} are damaged, or not those that this model was trained on: "
            f"it needs {backbone.name} at revision {backbone.revision}"
        )
    return directory


def is_hub_backbone(backbone: Backbone) -> bool:
    return not backbone.is_local and _find_mirror(backbone.name) is None


def _has_expected_weights(directory: Path, backbone: Backbone) -> bool:
    if backbone.weights is None and not is_hub_backbone(backbone):
        logger.warning("The model holds no digest of %s, so %s can't be checked.", backbone.name, directory)
    return backbone.weights in (None, _hash_weights(directory))


def _list_weight_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.safetensors")) or sorted(directory.glob("pytorch_model*.bin"))


def _has_required_files(directory: Path) -> bool:
    return bool(_list_weight_files(directory)) and (directory / "config.json").is_file()


def _hash_weights(directory: Path) -> str:
    if not _has_required_files(directory):
        raise CoevoadError(f"{directory} is not a backbone: it needs config.json and model.safetensors")
    return hash_values(*(_hash_weight_file(path, path.stat().st_ctime_ns) for path in _list_weight_files(directory)))


@lru_cache(maxsize=32)
def _hash_weight_file(path: Path, ctime_ns: int) -> str:
    """Cached, because several encoders can load from one 1 GB file. `ctime_ns` is only part of the cache key."""
    return hash_file(path)


def _find_mirror(name: str) -> Path | None:
    """Return the copy of the backbone `name` under COEVOAD_BACKBONES, if there is one."""
    root = os.environ.get("COEVOAD_BACKBONES")
    return directory if root and (directory := Path(root) / Path(name).name).is_dir() else None


def _download_snapshot(name: str, revision: str | None, force_download: bool = False) -> Path:
    from huggingface_hub import constants, snapshot_download

    # The client has missed the environment variable if the application imported it before coevoad.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # Setups with a mirror often set a very large timeout, and the client fails on one of more than 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    if revision and not force_download:
        # The client raises OSError for a snapshot that an interrupted download left incomplete.
        with suppress(OSError):
            directory = Path(
                snapshot_download(name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS, local_files_only=True)
            )
            if _has_required_files(directory):
                return directory
    if force_download:
        logger.warning("The downloaded copy of %s is damaged, and is fetched again.", name)
    try:
        directory = Path(
            snapshot_download(name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS, force_download=force_download)
        )
        if not any(directory.glob("*.safetensors")):  # Older repositories, such as OpenAI's, have only .bin files.
            snapshot_download(
                name, revision=directory.name, allow_patterns="pytorch_model*.bin", force_download=force_download
            )
    except Exception as error:  # The client's network errors have no common base class.
        raise _create_unavailable_error(name, format_error(error) or type(error).__name__) from error
    return directory


def _create_unavailable_error(name: str, cause: str) -> CoevoadError:
    return CoevoadError(
        f"the backbone {name} is needed and could not be fetched ({cause}): copy it from huggingface.co "
        f"to DIR/{Path(name).name} and set COEVOAD_BACKBONES=DIR"
    )
