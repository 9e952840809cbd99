"""Runs the frozen image encoders on preprocessed views. No later stage is compiled or cached."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from coevoad.encoders.config import EncoderConfig
from coevoad.encoders.hardware import Precision, get_batch_size, get_device, has_int8, has_vnni
from coevoad.encoders.quantization import get_encoder_ranges, quantize_encoder, validate_encoder_indices
from coevoad.encoders.runtime import InferenceFunction, create_inference_function, get_runtime_name, uses_openvino
from coevoad.encoders.vision import ImageEncoder
from coevoad.hashing import hash_arrays, hash_values
from coevoad.io.cache import ArrayCache, CacheEntry

_FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Features:
    """The outputs of a model's image encoders.

    Attributes:
        layers: (B, N, C) patch tokens for each configured layer, in the order of the encoders.
        embedding: The (B, D) pooled embedding of the last encoder, or (B, 0) if that encodes only crops.
    """

    layers: list[Tensor]
    embedding: Tensor

    @classmethod
    def from_outputs(cls, outputs: Sequence[Tensor]) -> Features:
        *layers, embedding = outputs
        return cls(layers, embedding)

    @classmethod
    def collect_outputs(cls, configs: Sequence[EncoderConfig], encode: Callable[[int], Sequence[Tensor]]) -> Features:
        """Call `encode` with the index of each encoder that outputs layers."""
        outputs = [output for index, config in enumerate(configs) if config.layers for output in encode(index)]
        return cls.from_outputs(outputs) if configs[-1].layers else cls(outputs, outputs[0][:, 0, :0])

    def select_image(self, index: int) -> Features:
        """Return the features of one image, with B = 1."""
        return Features.from_outputs([output[index][None] for output in (*self.layers, self.embedding)])

    def to(self, device: torch.device) -> Features:
        return Features.from_outputs([output.to(device) for output in (*self.layers, self.embedding)])


class FeatureExtractor:
    """Loads the encoders on first use. With `cache`, the features of a known image are read from disk."""

    def __init__(
        self,
        configs: Sequence[EncoderConfig],
        precision: Precision,
        *,
        cache: bool,
        int8_ranges: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.configs, self.precision = tuple(configs), precision
        self.image_size = max(config.size for config in configs)
        validate_encoder_indices(int8_ranges or {}, len(configs))
        ranges = int8_ranges if int8_ranges and uses_openvino(precision) and has_int8() else {}
        self.runtime = "openvino int8" if ranges else get_runtime_name(precision)
        self.runners = [
            EncoderRunner(config, self.image_size, precision, get_encoder_ranges(ranges, index), cache)
            for index, config in enumerate(configs)
        ]
        self.feature_config_hash = hash_values([runner.feature_config_hash for runner in self.runners])

    @property
    def batch_size(self) -> int:
        return get_batch_size()

    def extract_features(self, pixels: Tensor, store: bool = True) -> Features:
        """`pixels` is (B, S, S, 3) uint8. Without `store`, new features are not added to the cache."""
        for runner in self.runners:
            runner.start_loading()
        return Features.collect_outputs(self.configs, lambda index: self.runners[index](pixels, store))

    def embed_images(self, pixels: Tensor) -> Tensor:
        """Return only the (B, D) embeddings, for which only the last encoder runs."""
        return self.runners[-1](pixels)[-1]

    def is_cached(self, image: np.ndarray) -> bool:
        return all(runner.is_cached(image) for runner in self.runners)

    def count_cache_bytes(self, features: Features) -> int:
        """Return the size that `features` has in the cache."""
        return sum(_to_cache_array(output, self.precision).nbytes for output in (*features.layers, features.embedding))


class EncoderRunner:
    """One image encoder, with its own compiled graph and cache entries. Models with the same encoder share both."""

    def __init__(
        self,
        config: EncoderConfig,
        image_size: int,
        precision: Precision,
        int8_ranges: Mapping[str, Tensor],
        cache: bool,
    ) -> None:
        self._config, self._image_size, self._precision, self._int8_ranges = config, image_size, precision, int8_ranges
        range_hashes = {name: hash_arrays(layer_ranges.numpy()) for name, layer_ranges in int8_ranges.items()}
        self.feature_config_hash = hash_values(
            config.config_hash, image_size, precision, get_runtime_name(precision), range_hashes, has_vnni()
        )
        self._cache = ArrayCache("features") if cache else None
        self._lock = threading.Lock()

    def __call__(self, pixels: Tensor, store: bool = True) -> Sequence[Tensor]:
        """Return the outputs of `ImageEncoder.forward` for (B, S, S, 3) uint8 `pixels`, on the current device."""
        if self._cache is None:
            return self._encode_images(pixels)

        def compute_entries(indices: list[int]) -> Iterator[CacheEntry]:
            for image_outputs in zip(*self._encode_images(pixels[indices]), strict=True):
                yield [_to_cache_array(output, self._precision) for output in image_outputs]

        keys = [self._compute_cache_key(image) for image in pixels.cpu().numpy()]
        entries = self._cache.get_or_compute(keys, compute_entries, store)
        return [torch.from_numpy(np.stack(arrays)).to(get_device()).float() for arrays in zip(*entries, strict=True)]

    def is_cached(self, image: np.ndarray) -> bool:
        return self._cache is not None and self._compute_cache_key(image) in self._cache

    def start_loading(self) -> None:
        """Let several encoders load concurrently. With a cache this does nothing, since the encoder may go unused."""
        if self._cache is None:
            with self._lock:
                _ = self.inference_function

    @cached_property
    def inference_function(self) -> InferenceFunction:
        def build_encoder() -> ImageEncoder:
            encoder = ImageEncoder(self._config)
            quantize_encoder(encoder, self._int8_ranges)
            return encoder

        example_input = np.zeros((self._image_size, self._image_size, 3), np.uint8)
        return create_inference_function(build_encoder, example_input, self.feature_config_hash, self._precision)

    def _compute_cache_key(self, image: np.ndarray) -> str:
        return hash_values(self.feature_config_hash, hash_arrays(image))

    def _encode_images(self, pixels: Tensor) -> Sequence[Tensor]:
        with self._lock:
            return self.inference_function(pixels)


def _to_cache_array(output: Tensor, precision: Precision) -> np.ndarray:
    """Round to float16 unless `precision` is "fp32". A cache miss returns these values too, so it equals a hit."""
    if precision == "fp32":
        return output.cpu().numpy()
    return output.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half().cpu().numpy()
