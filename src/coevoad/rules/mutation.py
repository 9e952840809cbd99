"""Initialization, mutation and crossover. Each uses only one role's vocabulary, so a child keeps its parent's role."""

from collections.abc import Callable, Sequence

from numpy.random import Generator

from coevoad.rules.rule import NAME_PLACEHOLDER, Rule
from coevoad.rules.vocabulary import CROP_TEMPLATE, NEUTRAL_TEMPLATES, Vocabulary

MAX_DESCRIPTOR_COUNT = 2
# Shorter phrase lists fit the source equally well, but transfer worse to other categories.
MIN_LIST_LENGTH, MAX_LIST_LENGTH = 8, 12
_MAX_ATTEMPTS_PER_RULE = 20


def sample_item[Item](rng: Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def compose_rule(template: str, descriptors: Sequence[str]) -> Rule:
    """Return a rule with up to `MAX_DESCRIPTOR_COUNT` distinct `descriptors` that `template` doesn't contain."""
    new_descriptors = [word for word in dict.fromkeys(descriptors) if word not in template.split()]
    return Rule(template=template, descriptors=tuple(new_descriptors[:MAX_DESCRIPTOR_COUNT]))


def create_initial_population(rng: Generator, vocabulary: Vocabulary, size: int) -> list[Rule]:
    """Return the control rule, the name-only rule, some class-free phrases and then templates, `size` in total.

    If `vocabulary` has `list_phrases`, return the control rule and random phrase lists instead.
    """
    control_template, *state_templates = vocabulary.state_templates
    templates = [control_template]
    if not vocabulary.list_phrases:
        phrases = _shuffle_items(rng, vocabulary.class_free_phrases)[: vocabulary.initial_class_free_count * size // 16]
        templates += [NAME_PLACEHOLDER, *phrases, *_shuffle_items(rng, state_templates), *NEUTRAL_TEMPLATES[1:]]
    rules = [Rule(template=template) for template in templates[:size]]
    return fill_population(rules, size, lambda: sample_rule(rng, vocabulary))


def fill_population(rules: Sequence[Rule], size: int, create_rule: Callable[[], Rule]) -> list[Rule]:
    """Extend `rules` to `size` rules with distinct text. The attempts are bounded, so the result may be smaller."""
    rules_by_text = {str(rule): rule for rule in rules}
    for _ in range(_MAX_ATTEMPTS_PER_RULE * size):
        if len(rules_by_text) >= size:
            break
        rule = create_rule()
        rules_by_text.setdefault(str(rule), rule)
    return list(rules_by_text.values())


def sample_rule(rng: Generator, vocabulary: Vocabulary) -> Rule:
    if vocabulary.list_phrases:
        return _sample_list_rule(rng, vocabulary.list_phrases)
    if rng.random() < vocabulary.class_free_probability / 2:
        return Rule(template=sample_item(rng, vocabulary.class_free_phrases))
    descriptors = [sample_item(rng, vocabulary.descriptors) for _ in range(rng.integers(MAX_DESCRIPTOR_COUNT + 1))]
    return compose_rule(sample_item(rng, vocabulary.templates), descriptors)


def mutate_rule(rng: Generator, parent: Rule, vocabulary: Vocabulary) -> Rule:
    """Apply one of six operators. Each changes the descriptors or the template, so the child resembles `parent`."""
    if vocabulary.list_phrases:
        return _mutate_list_rule(rng, parent, vocabulary) if parent.marks else sample_rule(rng, vocabulary)
    template = sample_item(rng, vocabulary.templates) if parent.is_class_free else parent.template
    descriptors, new_descriptor = parent.descriptors, sample_item(rng, vocabulary.descriptors)
    match sample_item(rng, ("replace", "insert", "drop", "mix", "synonym", "swap")):
        case "replace":
            return compose_rule(template, [new_descriptor])
        case "insert":
            return compose_rule(template, [*descriptors, new_descriptor])
        case "drop":
            return compose_rule(template, descriptors[:-1])
        case "mix":
            inherited = [sample_item(rng, descriptors)] if descriptors else []
            return compose_rule(template, [*inherited, new_descriptor])
        case "synonym" if child := _substitute_synonym(rng, parent, vocabulary):
            return child
        case "swap" if rng.random() < vocabulary.class_free_probability:
            return Rule(template=sample_item(rng, vocabulary.class_free_phrases))
    return compose_rule(sample_item(rng, vocabulary.templates), descriptors)


def cross_rules(rng: Generator, first: Rule, second: Rule, vocabulary: Vocabulary) -> Rule:
    """Return a child whose phrases, or else descriptors, are sampled from those of both parents."""
    if vocabulary.list_phrases:
        if not first.marks:
            return sample_rule(rng, vocabulary)
        return _sample_list_rule(rng, sorted({*first.marks, *second.marks}))
    candidates = _shuffle_items(rng, list(dict.fromkeys(first.descriptors + second.descriptors)))
    descriptors = candidates[: rng.integers(1, MAX_DESCRIPTOR_COUNT + 1)]
    return compose_rule(sample_item(rng, vocabulary.templates), descriptors)


def _shuffle_items(rng: Generator, items: Sequence[str]) -> list[str]:
    return [items[index] for index in rng.permutation(len(items))]


def _sample_list_rule(rng: Generator, phrases: Sequence[str]) -> Rule:
    length = rng.integers(MIN_LIST_LENGTH, MAX_LIST_LENGTH + 1)
    return _create_list_rule(_shuffle_items(rng, phrases)[:length])


def _mutate_list_rule(rng: Generator, parent: Rule, vocabulary: Vocabulary) -> Rule:
    new_phrase = sample_item(rng, [phrase for phrase in vocabulary.list_phrases if phrase not in parent.marks])
    dropped_phrase = sample_item(rng, parent.marks)
    remaining_phrases = [phrase for phrase in parent.marks if phrase != dropped_phrase]
    match sample_item(rng, ("replace", "insert", "drop")):
        case "insert" if len(parent.marks) < MAX_LIST_LENGTH:
            return _create_list_rule([*parent.marks, new_phrase])
        case "drop" if len(remaining_phrases) >= MIN_LIST_LENGTH:
            return _create_list_rule(remaining_phrases)
    return _create_list_rule([*remaining_phrases, new_phrase])


def _create_list_rule(phrases: Sequence[str]) -> Rule:
    """The phrases are sorted, because their order doesn't change the rule's embedding."""
    return Rule(template=CROP_TEMPLATE, marks=tuple(sorted(phrases)))


def _substitute_synonym(rng: Generator, parent: Rule, vocabulary: Vocabulary) -> Rule | None:
    """Replace the first word of `parent` that has synonyms. Return None if it has no such word."""
    tokens = parent.template.split()
    for synonyms in vocabulary.synonyms:
        for old_word in synonyms:
            if old_word not in tokens and old_word not in parent.descriptors:
                continue
            new_word = sample_item(rng, [word for word in synonyms if word != old_word])
            if old_word not in tokens:
                descriptors = [new_word if word == old_word else word for word in parent.descriptors]
                return compose_rule(parent.template, descriptors)
            index = tokens.index(old_word)
            tokens[index] = new_word
            if index and tokens[index - 1] in ("a", "an"):
                tokens[index - 1] = "an" if new_word[0] in "aeiou" else "a"
            return compose_rule(" ".join(tokens), parent.descriptors)
    return None
