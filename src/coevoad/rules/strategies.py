"""How each search strategy creates the next generation. All share the same evaluation, and so the same budget."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from numpy.random import Generator

from coevoad.rules.mutation import (
    create_initial_population,
    cross_rules,
    fill_population,
    mutate_rule,
    sample_item,
    sample_rule,
)
from coevoad.rules.rule import ROLES, Role, Rule
from coevoad.rules.settings import SearchSettings, Strategy
from coevoad.rules.vocabulary import Vocabulary, get_vocabulary

Populations = Mapping[Role, Sequence[Rule]]
_CROSSOVER_PROBABILITY = 0.5


def _mutate_elite(rng: Generator, elites: Sequence[Rule], vocabulary: Vocabulary) -> Rule:
    return mutate_rule(rng, sample_item(rng, elites), vocabulary)


def _cross_or_mutate_elites(rng: Generator, elites: Sequence[Rule], vocabulary: Vocabulary) -> Rule:
    if rng.random() < _CROSSOVER_PROBABILITY:
        return cross_rules(rng, sample_item(rng, elites), sample_item(rng, elites), vocabulary)
    return _mutate_elite(rng, elites, vocabulary)


_CHILD_FACTORIES: dict[Strategy, Callable[[Generator, Sequence[Rule], Vocabulary], Rule]] = {
    "coevolution": _mutate_elite,
    "crossover": _cross_or_mutate_elites,
    "random": lambda rng, elites, vocabulary: sample_rule(rng, vocabulary),
    "single_population": _mutate_elite,
}


def create_next_generation(rng: Generator, elites: Populations | None, settings: SearchSettings) -> Populations:
    """Return each role's `elites` and their children. If `elites` is None, return the initial populations."""
    vocabularies = {role: get_vocabulary(role, settings.defect_words, settings.lists) for role in ROLES}

    def create_population(parents: Sequence[Rule], vocabulary: Vocabulary) -> list[Rule]:
        if not parents:
            return create_initial_population(rng, vocabulary, settings.population)
        create_child = partial(_CHILD_FACTORIES[settings.strategy], rng, parents, vocabulary)
        population = fill_population(parents, settings.population, create_child)
        return fill_population(population, settings.population, partial(sample_rule, rng, vocabulary))

    if settings.strategy == "single_population":  # It uses both vocabularies, and evaluates each rule in both roles.
        parents = [rule for role in ROLES for rule in elites[role][: (settings.elites + 1) // 2]] if elites else []
        return dict.fromkeys(ROLES, create_population(parents, vocabularies["normal"] + vocabularies["abnormal"]))
    return {role: create_population(elites[role] if elites else [], vocabularies[role]) for role in ROLES}
