"""A model: the configuration, rules and tensors that determine every result."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from coevoad.errors import CoevoadError, format_error
from coevoad.hashing import hash_arrays, hash_values
from coevoad.io.intensity import IntensityRange
from coevoad.model.config import Conditions, ModelConfig
from coevoad.preprocessing.ignore_mask import IgnoreMask
from coevoad.rules.routing import PromptRegistry
from coevoad.rules.rule import DEFAULT_NAME, normalize_name
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.scorer import MEAN_WEIGHT_NAMES, Scorer

Tensors = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Model:
    """It is immutable, so nothing that is derived from it can become stale. Its tensors are on the CPU."""

    config: ModelConfig
    rules: PromptRegistry
    scorer_weights: Tensors = field(repr=False)
    int8_ranges: Tensors = field(default_factory=dict, repr=False)
    few_shot_state: FewShotState | None = field(default=None, repr=False)
    ignore_mask: IgnoreMask | None = field(default=None, repr=False)
    history: str | None = field(default=None, repr=False)
    # What adapting again needs of the earlier samples. No result depends on it.
    sample_tensors: Tensors = field(default_factory=dict, repr=False)

    @classmethod
    def from_tensors(cls, config: ModelConfig, rules: PromptRegistry, tensors: Tensors, history: str | None) -> Model:
        groups: dict[str, Tensors] = {"scorer": {}, "int8": {}, "few_shot": {}, "ignore": {}, "samples": {}}
        for key, tensor in tensors.items():
            group, _, name = key.partition(".")
            groups[group][name] = tensor
        state = FewShotState.from_tensors(groups["few_shot"]) if groups["few_shot"] else None
        ignore_mask = IgnoreMask.from_tensors(groups["ignore"]) if groups["ignore"] else None
        return cls(config, rules, groups["scorer"], groups["int8"], state, ignore_mask, history, groups["samples"])

    def to_tensors(self) -> Tensors:
        groups = {
            "scorer": self.scorer_weights,
            "int8": self.int8_ranges,
            "few_shot": self.few_shot_state.to_tensors() if self.few_shot_state else {},
            "ignore": self.ignore_mask.to_tensors() if self.ignore_mask else {},
            "samples": self.sample_tensors,
        }
        return {f"{group}.{name}": tensor.contiguous() for group in groups for name, tensor in groups[group].items()}

    @cached_property
    def scorer(self) -> Scorer:
        """A shared scorer on the CPU."""
        return self.create_scorer()

    def create_scorer(self) -> Scorer:
        with torch.random.fork_rng(devices=[]):
            scorer = self.config.scorer.create_scorer()
        try:
            scorer.load_state_dict(self.scorer_weights)
        except RuntimeError as error:
            raise CoevoadError(f"model.json does not describe the model's weights: {format_error(error)}") from error
        return scorer.eval().requires_grad_(False)

    @cached_property
    def model_hash(self) -> str:
        """It changes with anything that could change a result."""
        weights = {name: hash_arrays(tensor.numpy()) for name, tensor in self.to_tensors().items()}
        return hash_values(self.config.model_dump(), self.rules.model_dump(), weights)

    @cached_property
    def feature_config_hash(self) -> str:
        """Models with the same hash can score each other's encoded images."""
        config = self.config
        heads = {name: tensor for name, tensor in self.scorer_weights.items() if name not in MEAN_WEIGHT_NAMES}
        weights = hash_arrays(*(tensor.numpy() for _, tensor in sorted((heads | self.int8_ranges).items())))
        mask_hash = self.ignore_mask and self.ignore_mask.digest
        return hash_values(
            config.imaging, config.encoders, config.scorer.kind, config.scorer.descriptors, weights, mask_hash
        )

    def resolve_part_name(self, name: str | None = None) -> str:
        """Return the name that fills the rules' slot: `name`, or else the model's own."""
        return normalize_name((self.config.name or DEFAULT_NAME) if name is None else name)

    def get_conditions(self, name: str | None = None) -> Conditions:
        """Return the conditions under which the part `name` would be scored now."""
        name, mask_hash = self.resolve_part_name(name), self.ignore_mask.digest if self.ignore_mask else None
        rules_hash = self.rules.compute_rules_hash(name)
        return Conditions(name=name, rules=rules_hash, imaging=self.config.imaging, ignore_mask=mask_hash)

    def is_adapted_under_rules(self, name: str) -> bool:
        """Return whether the support samples were scored under the present rules of the part `name`."""
        conditions = self.config.adaptation.scored_under if self.config.adaptation else None
        return conditions is not None and conditions.rules == self.rules.compute_rules_hash(name)

    def describe_stale_thresholds(self, name: str | None = None) -> str | None:
        conditions = self.config.thresholds_set_under
        if conditions and (changes := conditions.list_changes(self.get_conditions(name))):
            return f"Changed since the thresholds were set: {', '.join(changes)}. Check them on known parts."
        return None

    def list_warnings(self, name: str | None = None) -> list[str]:
        """Return what a reader of the model's results should know."""
        warnings = self.ignore_mask and self.ignore_mask.describe_coverage(), self.describe_stale_thresholds(name)
        return [warning for warning in warnings if warning]

    def with_config(self, **changes: Any) -> Model:
        try:
            return replace(self, config=self.config.replace_fields(**changes))
        except ValueError as error:
            raise CoevoadError(format_error(error)) from error

    def with_imaging(self, tile_size: int | None = None, intensity_range: IntensityRange | None = None) -> Model:
        """An argument that is None keeps its value."""
        imaging = dict(self.config.imaging)
        if tile_size is not None:
            imaging["tiling"] = dict(self.config.imaging.tiling) | {"tile_size": tile_size}
        if intensity_range is not None:
            imaging["intensity_range"] = intensity_range
        return self.with_config(imaging=imaging)

    def with_thresholds(
        self, review: float | None = None, fail: float | None = None, region: float | None = None
    ) -> Model:
        """An argument that is None keeps its value. A new `review` or `fail` records the current conditions."""
        requested = {"review": review, "fail": fail, "region": region}
        changes = {name: value for name, value in requested.items() if value is not None}
        model = self.with_config(thresholds=dict(self.config.thresholds) | changes)
        if review is None and fail is None:
            return model
        return model.with_config(thresholds_set_under=self.get_conditions().replace_fields(name=self.config.name))
