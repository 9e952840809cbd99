"""A model's rules, and the routing that selects a pair of them for a part name."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from coevoad.errors import CoevoadError
from coevoad.hashing import hash_values
from coevoad.rules.rule import (
    CONTROL_PAIR,
    FALLBACK_PAIR,
    ROLES,
    DefectClasses,
    PromptPair,
    Role,
    Rule,
    compute_name_key,
    normalize_name,
)
from coevoad.rules.vocabulary import has_state_word

RoutingStep = Literal["same_name", "nearest_name", "template", "shared", "control"]
# From N prompts to their (N, C) text embeddings, of unit length and without learned tokens.
EmbedFunction = Callable[[Sequence[str]], np.ndarray]
PAPER_STEPS: tuple[RoutingStep, ...] = ("same_name", "nearest_name", "template")
WILDCARD_NAME = "*"
_CONSENSUS_PHRASE_COUNT = 12


@dataclass(frozen=True)
class Route:
    """The selected `pair` and the `step` that selected it. `donor` is the source category that it came from."""

    pair: PromptPair
    step: str
    donor: str | None = None
    similarity: float | None = None


class PromptRegistry(BaseModel):
    """The content of rules.json. The field names are its keys.

    Attributes:
        edits: The user's pairs, by part name or `WILDCARD_NAME`. They take precedence over `transfer`.
        lists: The user's defect classes, with the same keys.
        transfer: The routing steps, in the order in which they are tried.
        min_similarity: The lowest cosine similarity at which the step "nearest_name" accepts a donor.
        shared: The pair of the step "shared".
        parts: The winning pair of each source category.
        nouns: The class name of each source category whose own name differs from it. Categories may share one.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    edits: dict[str, PromptPair] = {}
    lists: dict[str, DefectClasses] = {}
    transfer: tuple[RoutingStep, ...] = ("control",)
    min_similarity: float = Field(0.45, ge=-1, le=1)
    shared: PromptPair | None = None
    parts: dict[str, PromptPair] = {}
    nouns: dict[str, str] = {}

    @field_validator("edits", "lists", "parts")
    @classmethod
    def _validate_distinct_names(cls, entries: dict[str, object]) -> dict[str, object]:
        try:
            key_counts = Counter(compute_name_key(name) for name in entries)
        except CoevoadError as error:
            raise ValueError(str(error)) from error
        if duplicates := [name for name in entries if key_counts[compute_name_key(name)] > 1]:
            raise ValueError(f"{' and '.join(map(repr, duplicates))} name the same part")
        return entries

    def with_edit(self, pair: PromptPair, name: str | None) -> PromptRegistry:
        """Set `pair` for the part `name`. If `name` is None, it applies to all parts and replaces all earlier edits."""
        return self.model_copy(update={"edits": _with_entry(self.edits, name, pair)})

    def with_defect_classes(self, defect_classes: DefectClasses, name: str | None) -> PromptRegistry:
        """Set `defect_classes` for the part `name`. None has the same meaning as in `with_edit`."""
        return self.model_copy(update={"lists": _with_entry(self.lists, name, defect_classes)})

    def get_defect_classes(self, name: str) -> DefectClasses:
        return _find_entry(self.lists, name) or DefectClasses()

    def get_class_name(self, category: str) -> str:
        return self.nouns.get(category, category)

    def exclude_class_name(self, class_name: str) -> PromptRegistry:
        """Return a copy without the source categories of `class_name`, which then routes as a held-out category."""
        key = compute_name_key(class_name)
        pairs = {name: pair for name, pair in self.parts.items() if compute_name_key(self.get_class_name(name)) != key}
        return self.model_copy(update={"parts": pairs})

    def find_nearest_category(self, name: str, embed: EmbedFunction) -> tuple[str, float]:
        """Return the first source category whose class name is most similar to `name`, and the cosine similarity."""
        categories = list(self.parts)
        class_names = name, *map(self.get_class_name, categories)
        prompts = [f"a photo of {normalize_name(class_name).lower().replace('-', ' ')}" for class_name in class_names]
        query, *embeddings = embed(prompts)
        similarities = np.array([embedding @ query for embedding in embeddings])
        return categories[int(similarities.argmax())], float(similarities.max())

    def compute_rules_hash(self, name: str) -> str:
        """Hash everything that could change the rules of the part `name`. Models store the result.

        The `accept` list is excluded, because it changes no raw score.
        """
        defect_classes = self.get_defect_classes(name).model_dump(exclude={"accept"}, exclude_defaults=True)
        if edit := _find_entry(self.edits, name):
            return hash_values(str(edit.normal), str(edit.abnormal), *defect_classes.items())
        return hash_values(self.model_dump(exclude={"edits", "lists"}, exclude_defaults=True), *defect_classes.items())

    def select_route(self, name: str, embed: EmbedFunction) -> Route:
        """Return the route of the part `name`. Only the step "nearest_name" calls `embed`."""
        if edit := _find_entry(self.edits, name):
            return Route(edit, "edited")
        for step in self.transfer:
            if step == "same_name" and (donor := self._find_category_by_name(name)):
                return Route(self.parts[donor], step, donor, 1.0)
            if step == "nearest_name" and self.parts:
                donor, similarity = self.find_nearest_category(name, embed)
                if similarity >= self.min_similarity:
                    return Route(self.parts[donor], step, donor, similarity)
            if step == "template" and (pair := self._compute_consensus_pair()):
                return Route(pair, step)
            if step == "shared" and self.shared:
                return Route(self.shared, step)
            if step == "control":
                return Route(CONTROL_PAIR, step)
        return Route(FALLBACK_PAIR, "default")

    def _find_category_by_name(self, name: str) -> str | None:
        """Return the source category called `name`, or else the first with that class name."""
        key = compute_name_key(name)
        matches = (category for category in self.parts if compute_name_key(self.get_class_name(category)) == key)
        return _find_key(self.parts, name) or next(matches, None)

    def _compute_consensus_pair(self) -> PromptPair | None:
        def is_transferable(rule: Rule, role: Role) -> bool:
            return not rule.is_class_free and (role == "normal" or has_state_word(rule))

        # A category has the control pair only if its search found nothing better.
        winners = [pair for pair in self.parts.values() if pair != CONTROL_PAIR]
        rules_by_role = [[pair[role] for pair in winners if is_transferable(pair[role], role)] for role in ROLES]
        return PromptPair.from_rules(*map(_compute_consensus_rule, rules_by_role)) if all(rules_by_role) else None


def _compute_consensus_rule(rules: Sequence[Rule]) -> Rule:
    """Return the most frequent rule. Phrase lists rarely repeat, so they give their most frequent phrases instead."""
    list_rules = [rule for rule in rules if rule.marks]
    if not list_rules:
        return mode(rules)
    phrase_counts = Counter(phrase for rule in list_rules for phrase in rule.marks)
    phrases = tuple(phrase for phrase, _ in phrase_counts.most_common(_CONSENSUS_PHRASE_COUNT))
    return Rule(template=mode(rule.template for rule in list_rules), marks=phrases)


def _find_entry[Entry](entries: Mapping[str, Entry], name: str) -> Entry | None:
    """Return the entry for `name`, or else the one for `WILDCARD_NAME`."""
    key = _find_key(entries, name) or _find_key(entries, WILDCARD_NAME)
    return entries[key] if key else None


def _with_entry(entries: Mapping[str, object], name: str | None, entry: object) -> dict[str, object]:
    if name is None:
        return {WILDCARD_NAME: entry}
    other_entries = {key: value for key, value in entries.items() if compute_name_key(key) != compute_name_key(name)}
    return other_entries | {normalize_name(name): entry}


def _find_key(entries: Mapping[str, object], name: str) -> str | None:
    return next((key for key in entries if compute_name_key(key) == compute_name_key(name)), None)
