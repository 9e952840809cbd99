"""The protocol of a score's terms. Each module of `scorers.terms` defines one, and is its name in a stored model."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor

from coevoad.frozen_config import FrozenConfig
from coevoad.scorers.descriptors import DescriptorConfig, PatchDescriptors
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.outputs import ViewOutputs
from coevoad.scorers.reconstruction import Reconstruction


@dataclass(frozen=True)
class PatchInputs:
    """For the stages "patches" and "floors", which run on the views of one image, and only in an adapted model."""

    outputs: ViewOutputs
    descriptors: PatchDescriptors
    state: FewShotState
    descriptor_config: DescriptorConfig
    reconstruction: Reconstruction | None = None


@dataclass(frozen=True)
class PoolingInputs:
    """For the stage "pooling". `logits` is (B, N), after the patch terms, with `masked_logit` on ignored patches."""

    outputs: ViewOutputs
    logits: Tensor
    masked_logit: float


@dataclass(frozen=True)
class PromptInputs:
    """For the stage "prompt", which runs for each prompt. What counts is the abnormal one's result less the normal's.

    `prompt` is (C,), of unit length, and `weights` holds the scorer's tensors by name.
    """

    outputs: ViewOutputs
    prompt: Tensor
    weights: Mapping[str, Tensor]


Stage = Literal["patches", "floors", "pooling", "prompt"]


class Term(FrozenConfig):
    """One summand of a view's score logit, of its map's logits, or of both. Its fields are its stored configuration.

    A method takes the inputs of the term's `stage`, and returns None to add nothing. The map of a "patches" term is
    added to the patch logits, so it also reaches the score through the "pooling" terms. The map of a
    "floors" term is a lower bound of that sum.
    """

    stage: ClassVar[Stage]

    def compute_score(self, inputs: Any) -> Tensor | None:
        """Return (B,) logits."""
        return None

    def compute_map(self, inputs: Any) -> Tensor | None:
        """Return (B, 1, h, w) logits, on a grid of any size."""
        return None


@cache
def discover_terms() -> dict[str, type[Term]]:
    """Return each term's class by its name, sorted."""
    package = importlib.import_module("coevoad.scorers.terms")
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    return {name: importlib.import_module(f"{package.__name__}.{name}").TERM for name in names}


def _parse_terms(stored: Any) -> dict[str, Term]:
    """Sort by name, so that the order of a sum doesn't depend on the order in a file."""
    classes = discover_terms()
    if not isinstance(stored, Mapping):
        raise ValueError(f"expected an object of terms by name, not {stored!r}")
    if unknown := sorted(set(stored) - set(classes)):
        raise ValueError(f"unknown term {unknown[0]!r}: the terms are {', '.join(classes)}")
    return {name: term_class.model_validate(stored[name]) for name, term_class in classes.items() if name in stored}


TermConfigs = Annotated[dict[str, SerializeAsAny[Term]], BeforeValidator(_parse_terms)]
