"""The text encoder, with optional learned prompt embeddings, and a wrapper that caches its outputs."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coevoad.encoders.config import Backbone
from coevoad.encoders.hardware import Precision, get_device
from coevoad.encoders.loading import load_encoder, load_tokenizer
from coevoad.encoders.runtime import InferenceFunction, create_inference_function, get_runtime_name, uses_openvino
from coevoad.errors import CoevoadError
from coevoad.hashing import hash_arrays, hash_values
from coevoad.io.cache import ArrayCache, CacheEntry

_MAX_MEMORY_CACHE_SIZE = 50_000
_OPENVINO_BATCH_SIZE = 16


class TextEncoder(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        architecture, model = load_encoder(backbone, "text")
        assert architecture.get_text_modules is not None  # `load_encoder` has raised otherwise.
        self._text_modules = architecture.get_text_modules(model)
        self.transformer, self.projection = self._text_modules.transformer, self._text_modules.projection
        self.tokenizer = load_tokenizer(backbone)
        self.context_length: int = self.transformer.config.max_position_embeddings

    def embed_tokens(self, phrase: str, prompt_embeddings: Tensor | None = None) -> tuple[Tensor, int]:
        """Return the padded (context_length, C) input embeddings of `phrase`, and the position to pool.

        The (P, C) `prompt_embeddings` are inserted between the start tokens and the phrase.
        """
        text = phrase.lower() if self._text_modules.expects_lowercase else phrase
        token_ids = self.tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
        token_count = len(token_ids) + (0 if prompt_embeddings is None else len(prompt_embeddings))
        if token_count > self.context_length:
            raise CoevoadError(
                f"{phrase!r} is too long for the text encoder: {token_count} tokens, of at most {self.context_length}"
            )
        padding_ids = [self.tokenizer.pad_token_id] * (self.context_length - token_count)
        inputs = self.transformer.embeddings.token_embedding.weight[token_ids + padding_ids]
        if prompt_embeddings is not None:
            start = self._text_modules.start_token_count
            inputs = torch.cat([inputs[:start], prompt_embeddings.to(inputs.device), inputs[start:]])
        return inputs, token_count - 1 if self._text_modules.is_causal else self.context_length - 1

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Map (B, L, C) input embeddings to one (B, L, D) tensor: the projected hidden state at every position."""
        hidden_states = self.transformer.embeddings(inputs_embeds=inputs)
        causal_mask = torch.full((self.context_length,) * 2, -1e4, device=inputs.device).triu(1)[None, None]
        for layer in self.transformer.encoder.layers:
            hidden_states = layer(hidden_states, causal_mask if self._text_modules.is_causal else None)
        return [self.projection(self.transformer.final_layer_norm(hidden_states))]

    def encode_phrases(self, phrases: Sequence[str], prompt_embeddings: Sequence[Tensor | None]) -> Tensor:
        """Return (B, D) embeddings, differentiable with respect to `prompt_embeddings`, which has one per phrase."""
        inputs, positions = zip(*map(self.embed_tokens, phrases, prompt_embeddings, strict=True), strict=True)
        (outputs,) = self(torch.stack(inputs).to(get_device()))
        return outputs[range(len(positions)), positions]


class CachedTextEncoder:
    """Caches embeddings in memory and on disk, and loads the `TextEncoder` only on a cache miss."""

    def __init__(self, backbone: Backbone, precision: Precision = "fp32") -> None:
        self.backbone, self._precision = backbone, precision
        self._config_hash = hash_values("text", backbone.revision, backbone.activation, get_runtime_name(precision))
        self._disk_cache = ArrayCache("phrases")
        self._memory_cache: dict[tuple[str, str], np.ndarray] = {}
        self._lock = threading.Lock()
        self.encoded_phrase_count = 0

    def __call__(self, phrases: Sequence[str], prompt_embeddings: Tensor | None = None) -> Tensor:
        """Return unnormalized (len(phrases), D) embeddings on the CPU."""
        with self._lock:
            return self._get_embeddings(phrases, prompt_embeddings)

    def embed_normalized(self, phrases: Sequence[str]) -> np.ndarray:
        """Return (len(phrases), D) embeddings of unit length."""
        return functional.normalize(self(phrases), dim=-1).numpy()

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.backbone)

    def _get_embeddings(self, phrases: Sequence[str], prompt_embeddings: Tensor | None) -> Tensor:
        prompt_hash = "" if prompt_embeddings is None else hash_arrays(prompt_embeddings.detach().cpu().numpy())
        if len(self._memory_cache) >= _MAX_MEMORY_CACHE_SIZE:
            self._memory_cache.clear()
        new_phrases = [phrase for phrase in dict.fromkeys(phrases) if (prompt_hash, phrase) not in self._memory_cache]

        def compute_entries(indices: list[int]) -> Iterator[CacheEntry]:
            for embedding in self._encode_phrases([new_phrases[index] for index in indices], prompt_embeddings):
                yield [embedding]

        keys = [hash_values(self._config_hash, prompt_hash, phrase) for phrase in new_phrases]
        for phrase, entry in zip(new_phrases, self._disk_cache.get_or_compute(keys, compute_entries), strict=True):
            self._memory_cache[prompt_hash, phrase] = entry[0]
        return torch.from_numpy(np.stack([self._memory_cache[prompt_hash, phrase] for phrase in phrases]))

    def _encode_phrases(self, phrases: Sequence[str], prompt_embeddings: Tensor | None) -> Iterator[np.ndarray]:
        # In torch, an embedding's last digits depend on the rest of its batch, and results must be reproducible.
        batch_size = _OPENVINO_BATCH_SIZE if uses_openvino(self._precision) else 1
        for batch in batched(phrases, batch_size, strict=False):
            inputs, positions = zip(
                *(self.encoder.embed_tokens(phrase, prompt_embeddings) for phrase in batch), strict=True
            )
            (outputs,) = self._inference_function(torch.stack(inputs).detach())
            self.encoded_phrase_count += len(batch)
            yield from outputs[range(len(batch)), positions].cpu().numpy()

    @cached_property
    def _inference_function(self) -> InferenceFunction:
        example_input = self.encoder.embed_tokens("part")[0].cpu().numpy()
        return create_inference_function(
            lambda: self.encoder, example_input, self._config_hash, self._precision, dynamic_batch=True
        )
