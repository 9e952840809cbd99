"""Co-evolution of one category's normal and abnormal rules."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, ConfigDict

from coevoad.rules.ccto import TransferObjective, blend_scores
from coevoad.rules.fitness import FitnessEvaluator
from coevoad.rules.mutation import sample_item
from coevoad.rules.rule import CONTROL_PAIR, NAME_ONLY_RULE, NO_RULES, OTHER_ROLE, ROLES, PromptPair, Role, Rule
from coevoad.rules.settings import SearchSettings
from coevoad.rules.strategies import Populations, create_next_generation
from coevoad.rules.vocabulary import has_state_word

FitnessByRule = Mapping[Rule, float]


class Generation(BaseModel):
    """The fitness of each role's rules, by their text and in descending order."""

    normal: dict[str, float]
    abnormal: dict[str, float]

    @property
    def best_fitness(self) -> float:
        return (max(self.normal.values()) + max(self.abnormal.values())) / 2


class SearchResult(BaseModel):
    """One category's entry in history.json. `slots` is the number of rule evaluations."""

    model_config = ConfigDict(frozen=True)

    category: str
    winner: PromptPair
    finalists: dict[Role, list[Rule]]
    generations: list[Generation]
    slots: int


def search_category(
    evaluator: FitnessEvaluator, category: str, settings: SearchSettings, rng: Generator
) -> SearchResult:
    return _CategorySearch(evaluator, category, settings, rng).run_generations()


def create_pair(rule: Rule, role: Role, partner: Rule) -> PromptPair:
    """Return the pair with `rule` in `role`, and `partner` in the other role."""
    return PromptPair(normal=rule, abnormal=partner) if role == "normal" else PromptPair(normal=partner, abnormal=rule)


class _CategorySearch:
    def __init__(self, evaluator: FitnessEvaluator, category: str, settings: SearchSettings, rng: Generator) -> None:
        self._evaluator, self._category, self._settings, self._rng = evaluator, category, settings, rng
        self._objective = TransferObjective(evaluator, category, settings)
        # Candidate partners are evaluated against this pair: each role's best rule so far, or the name-only rule.
        self._reference_pair = CONTROL_PAIR if settings.real_pairs else NO_RULES

    def run_generations(self) -> SearchResult:
        settings, generations, evaluation_count = self._settings, [], 0
        elites: Populations | None = None
        for _ in range(settings.generations + 1):
            populations = create_next_generation(self._rng, elites, settings)
            partners = {role: self._select_partners(populations[role], role) for role in ROLES}
            fitness = {role: self._rank_rules(populations[role], role, partners[OTHER_ROLE[role]]) for role in ROLES}
            elites = {
                role: self._select_diverse_rules(fitness[role], role, next(iter(fitness[role])), settings.elites)
                for role in ROLES
            }
            if settings.real_pairs:
                self._reference_pair = PromptPair.from_rules(elites["normal"][0], elites["abnormal"][0])
            evaluation_count += sum(map(len, populations.values()))
            generations.append(
                Generation(**{role: {str(rule): value for rule, value in fitness[role].items()} for role in ROLES})
            )
        finalists = {role: self._select_finalists(fitness[role], role) for role in ROLES}
        return SearchResult(
            category=self._category,
            winner=self._select_winner(finalists),
            finalists=finalists,
            generations=generations,
            slots=evaluation_count + sum(map(len, finalists.values())),
        )

    def _compute_role_fitness(self, rule: Rule, role: Role, partner: Rule) -> float:
        """Return the paper's psi. Without `real_pairs`, the name-only rule replaces `partner`."""
        if self._settings.real_pairs:
            return self._objective.compute_role_fitness(create_pair(rule, role, partner), role, CONTROL_PAIR)
        baseline = create_pair(CONTROL_PAIR[role], role, NAME_ONLY_RULE)
        return self._objective.compute_role_fitness(create_pair(rule, role, NAME_ONLY_RULE), role, baseline)

    def _compute_pair_fitness(self, rule: Rule, role: Role, partner: Rule) -> float:
        """Return the paper's omega: both rules' mean fitness, blended with the cosine distance between them."""
        if str(rule) == str(partner):
            return -1.0
        partner_role, weight = OTHER_ROLE[role], self._settings.separation
        rule_fitness = self._compute_role_fitness(rule, role, partner)
        mean_fitness = (rule_fitness + self._compute_role_fitness(partner, partner_role, rule)) / 2
        return (1 - weight) * mean_fitness + weight * (1 - self._compute_similarity(rule, role, partner, partner_role))

    def _compute_similarity(self, first: Rule, first_role: Role, second: Rule, second_role: Role) -> float:
        embed_rule = self._evaluator.embed_rule
        return float(embed_rule(first, first_role, self._category) @ embed_rule(second, second_role, self._category))

    def _select_partners(self, rules: Sequence[Rule], role: Role) -> list[Rule]:
        reference_rule, partner_count = self._reference_pair[OTHER_ROLE[role]], self._settings.partners
        fitness = {rule: self._compute_role_fitness(rule, role, reference_rule) for rule in rules}
        first_rule = sample_item(self._rng, sorted(fitness, key=lambda rule: -fitness[rule])[:partner_count])
        return self._select_diverse_rules(fitness, role, first_rule, partner_count)

    def _rank_rules(self, rules: Sequence[Rule], role: Role, partners: Sequence[Rule]) -> FitnessByRule:
        """Return each rule's mean pair fitness over `partners`, in descending order."""
        fitness = {
            rule: float(np.mean([self._compute_pair_fitness(rule, role, partner) for partner in partners]))
            for rule in rules
        }
        return dict(sorted(fitness.items(), key=lambda item: -item[1]))

    def _select_diverse_rules(self, fitness: FitnessByRule, role: Role, first_rule: Rule, count: int) -> list[Rule]:
        """Greedily select `count` rules by their fitness, less a penalty for similarity to those already selected."""
        selected_rules = [first_rule]

        def compute_penalized_fitness(rule: Rule) -> float:
            similarity = max(self._compute_similarity(rule, role, other, role) for other in selected_rules)
            return fitness[rule] - self._settings.diversity * similarity

        while len(selected_rules) < min(count, len(fitness)):
            candidates = (rule for rule in fitness if rule not in selected_rules)
            selected_rules.append(max(candidates, key=compute_penalized_fitness))
        return selected_rules

    def _select_finalists(self, fitness: FitnessByRule, role: Role) -> list[Rule]:
        """With `real_pairs`, users see the abnormal rule as a verdict's reason, so one without a state word is last."""
        needs_state_word = self._settings.real_pairs and role == "abnormal"
        ranked_rules = sorted(fitness, key=lambda rule: needs_state_word and not has_state_word(rule))
        return ranked_rules[: self._settings.finalists]

    def _select_winner(self, finalists: Mapping[Role, Sequence[Rule]]) -> PromptPair:
        """Return the best pair on all of the category's images. The control pair wins a tie."""
        if self._settings.real_pairs:
            abnormal_rules = [rule for rule in finalists["abnormal"] if has_state_word(rule)]
            pairs = [
                PromptPair.from_rules(normal, abnormal) for normal in finalists["normal"] for abnormal in abnormal_rules
            ]
        else:
            normal, abnormal = (self._select_best_rule(finalists[role], role) for role in ROLES)
            pairs = [PromptPair.from_rules(normal, abnormal if str(normal) != str(abnormal) else CONTROL_PAIR.abnormal)]
        distinct_pairs = [pair for pair in pairs if str(pair.normal) != str(pair.abnormal)]
        return max([CONTROL_PAIR, *distinct_pairs], key=self._compute_final_fitness)

    def _select_best_rule(self, rules: Sequence[Rule], role: Role) -> Rule:
        return max(rules, key=lambda rule: self._compute_final_fitness(create_pair(rule, role, NAME_ONLY_RULE)))

    def _compute_final_fitness(self, pair: PromptPair) -> float:
        category_score = self._evaluator.evaluate_final(pair, self._category) or 0.0
        if not self._settings.real_pairs:
            return category_score
        return blend_scores(category_score, self._objective.compute_transfer_score(pair), self._settings)
