"""Rules, the search and routing, against evaluators whose fitness is a known function."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from coevoad.rules.ccto import TransferObjective
from coevoad.rules.mutation import create_initial_population, mutate_rule
from coevoad.rules.routing import PAPER_STEPS, PromptRegistry
from coevoad.rules.rule import CONTROL_PAIR, FALLBACK_PAIR, NAME_ONLY_RULE, ROLES, PromptPair, Rule
from coevoad.rules.search import search_category
from coevoad.rules.settings import SearchSettings
from coevoad.rules.transfer import build_registry
from coevoad.rules.vocabulary import ABNORMAL_WORDS, NORMAL_WORDS, ROLE_PHRASES, get_vocabulary
from coevoad.seeding import create_rng
from coevoad.training.presets import PRESETS

LIST_SETTINGS = PRESETS["default"].search
SENTENCE_SETTINGS = LIST_SETTINGS.replace_fields(lists=False)


class StubEvaluator:
    """Every metric is `compute_fitness(pair, category)`."""

    categories = ("a", "b", "c", "d")

    def __init__(self, compute_fitness):
        self.evaluate_in_category = self.evaluate_cross_category = self.evaluate_final = cache(compute_fitness)

    def embed_rule(self, rule, role, category):
        return embed_text(str(rule))


@cache
def embed_text(text):
    embedding = create_rng(text).normal(size=16) + 20
    return embedding / np.linalg.norm(embedding)


def embed_names(prompts):
    embeddings = {"nut": (1, 0, 0), "bolt": (0.8, 0.6, 0), "cloth": (0, 1, 0), "rag": (0, 0.9, 0.4)}
    return np.array([embeddings.get(prompt.split()[-1], (0, 0, 1)) for prompt in prompts])


def has_word(rule, word):
    return word in str(rule).split()


@pytest.mark.parametrize("real_pairs", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_search_converges_to_optimal_pair(seed, real_pairs):
    def compute_fitness(pair, category):
        normal_matches = has_word(pair.normal, "pristine") + has_word(pair.normal, "close-up")
        return 0.5 + 0.1 * (normal_matches + has_word(pair.abnormal, "cracked") + has_word(pair.abnormal, "damage"))

    settings = SENTENCE_SETTINGS.replace_fields(generations=40, real_pairs=real_pairs)
    result = search_category(StubEvaluator(compute_fitness), "a", settings, create_rng(seed))
    assert result.generations[0].best_fitness < 0.85
    assert compute_fitness(result.winner, "a") == pytest.approx(0.9)


@pytest.mark.parametrize("strategy", ["coevolution", "crossover"])
def test_search_converges_to_optimal_phrase_lists(strategy):
    expected = {role: set(ROLE_PHRASES[role][:9]) for role in ROLES}

    def compute_fitness(pair, category):
        return 0.9 - 0.01 * sum(
            len(set(pair[role].marks) ^ expected[role]) + 20 * (not pair[role].marks) for role in ROLES
        )

    settings = LIST_SETTINGS.replace_fields(strategy=strategy, generations=60)
    winner = search_category(StubEvaluator(compute_fitness), "a", settings, create_rng(0)).winner
    assert {role: set(winner[role].marks) for role in ROLES} == expected


def test_phrase_list_parses_renders_and_round_trips():
    rule = Rule.model_validate("a {name} with {a dent|rust | a cut}")
    assert rule.render_prompts("axle") == ["an axle with a dent", "an axle with rust", "an axle with a cut"]
    assert rule.render_sentence("axle") == "an axle with a dent, rust or a cut"
    assert Rule.model_validate(str(rule)) == rule
    for invalid_text in ("{a | b} and {c | d}", "{a dent |}", "a {mark}"):
        with pytest.raises(ValueError, match="validation error"):
            Rule.model_validate(invalid_text)


def test_ccto_selects_rule_with_higher_cross_category_fitness():
    def compute_fitness(pair, category):
        if str(pair.abnormal) == "damaged {name}":
            return 0.99 if category == "a" else 0.5
        return 0.85 if str(pair.abnormal) == "defective {name}" else 0.6

    evaluator = StubEvaluator(compute_fitness)
    winners = [
        search_category(evaluator, "a", SENTENCE_SETTINGS.replace_fields(ccto=ccto), create_rng(0)).winner
        for ccto in ("off", "role_aware")
    ]
    assert [str(winner.abnormal) for winner in winners] == ["damaged {name}", "defective {name}"]


def test_winning_abnormal_rule_has_state_word():
    def compute_fitness(pair, category):
        return 0.9 if pair.abnormal == NAME_ONLY_RULE else 0.7 if has_word(pair.abnormal, "damaged") else 0.5

    winner = search_category(StubEvaluator(compute_fitness), "a", SENTENCE_SETTINGS, create_rng(0)).winner
    assert has_word(winner.abnormal, "damaged")


def test_transfer_objective_matches_published_formulas():
    scores = {"a": 0.8, "b": 0.5, "c": 0.7, "d": None}
    evaluator = StubEvaluator(lambda pair, category: 0.9 if pair == CONTROL_PAIR else scores[category])
    pair = PromptPair.from_rules("good {name}", NAME_ONLY_RULE)
    role_aware, shared = (TransferObjective(evaluator, "a", SearchSettings(ccto=c)) for c in ("role_aware", "shared"))
    assert role_aware.compute_transfer_score(pair) == pytest.approx(0.6)
    assert role_aware.compute_role_fitness(pair, "normal", CONTROL_PAIR) == pytest.approx(0.65 * 0.8 + 0.35 * 0.6)
    assert role_aware.compute_role_fitness(pair, "abnormal", CONTROL_PAIR) == pytest.approx(1.2 * 0.8 - 0.2 * 0.6)
    assert shared.compute_role_fitness(pair, "normal", CONTROL_PAIR) == pytest.approx(0.6 * 0.8 + 0.4 * 0.6 - 0.1 - 0.3)


@pytest.mark.parametrize("settings", [SENTENCE_SETTINGS, SearchSettings()])
def test_control_pair_wins_ties(settings):
    evaluator = StubEvaluator(lambda pair, category: 0.7)
    assert search_category(evaluator, "a", settings, create_rng(0)).winner == CONTROL_PAIR


@pytest.mark.parametrize("strategy", ["coevolution", "crossover", "random", "single_population"])
def test_strategies_have_equal_budget_and_are_deterministic(strategy):
    evaluator = StubEvaluator(lambda pair, category: create_rng(str(pair), category).random())
    settings = SearchSettings(strategy=strategy)
    first, same_seed, other_seed = (search_category(evaluator, "a", settings, create_rng(seed)) for seed in (1, 1, 2))
    assert first.slots == settings.count_evaluations(1) == 2 * 16 * 6 + 2 * 8
    assert first == same_seed != other_seed


@pytest.mark.parametrize(("role", "other_role_words"), [("normal", ABNORMAL_WORDS), ("abnormal", NORMAL_WORDS)])
def test_mutation_preserves_role(role, other_role_words):
    rng, vocabulary = create_rng(role), get_vocabulary(role, use_defect_words=True)
    for rule in create_initial_population(rng, vocabulary, 16):
        for _ in range(60):
            rule = mutate_rule(rng, rule, vocabulary)
            assert len(rule.descriptors) <= 2
            assert not set(str(rule).split()) & set(other_role_words)


def test_search_does_not_import_torch():
    code = "import sys, coevoad.rules.search, coevoad.rules.transfer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_rendering_inserts_name_verbatim_and_adjusts_article():
    rule = Rule(template="a photo of a {name}", descriptors=("intact",))
    assert rule.render_sentence("{x} <b>") == "a photo of an intact {x} <b>"
    assert Rule(template="a {name}").render_sentence("photo") == "a photo"
    assert Rule(template="a clean surface").render_sentence("nut") == "a clean surface"


def test_paper_routing_applies_steps_in_order():
    nut_pair = PromptPair.from_rules("good {name}", "bent {name}")
    cloth_pair = PromptPair.from_rules("a regular pattern", "torn {name}")
    registry = PromptRegistry(transfer=PAPER_STEPS, parts={"metal nut": nut_pair, "cloth": cloth_pair})
    routes = [registry.select_route(name, embed_names) for name in ("Metal_Nut", "bolt", "rag", "glass")]
    assert [(route.step, route.donor, route.pair) for route in routes] == [
        ("same_name", "metal nut", nut_pair),
        ("nearest_name", "metal nut", nut_pair),
        ("nearest_name", "cloth", cloth_pair),
        ("template", None, nut_pair),
    ]
    class_free_registry = PromptRegistry(transfer=PAPER_STEPS, parts={"cloth": cloth_pair})
    assert class_free_registry.select_route("glass", embed_names).pair == FALLBACK_PAIR
    edited = registry.with_edit(CONTROL_PAIR, "rag")
    assert [edited.select_route(name, embed_names).pair for name in ("rag", "bolt")] == [CONTROL_PAIR, nut_pair]


def test_routing_policy_is_selected_on_held_out_categories():
    def compute_fitness(pair, category):
        return 0.9 if has_word(pair.abnormal, "damaged" if category in "ac" else "faulty") else 0.5

    evaluator, settings = StubEvaluator(compute_fitness), SENTENCE_SETTINGS.replace_fields(ccto="off", generations=0)
    class_names = {"a": "nut", "b": "cloth", "c": "bolt", "d": "rag"}
    results = [search_category(evaluator, category, settings, create_rng(category)) for category in class_names]
    registry, gains = build_registry(evaluator, results, class_names, SENTENCE_SETTINGS, embed_names)
    assert gains["nearest_name"] > gains["shared"]
    assert registry.transfer == PAPER_STEPS
    assert all(set(result.finalists) == set(ROLES) for result in results)


def test_template_step_selects_most_frequent_phrases():
    def create_list_pair(*phrases):
        return PromptPair.from_rules("a {name} with {a logo | a seam}", f"a {{name}} with {{{' | '.join(phrases)}}}")

    pairs = {
        "a": create_list_pair(*(f"rare phrase {index}" for index in range(12))),
        "b": create_list_pair("rust", "a cut"),
        "c": create_list_pair("rust", "a cut", "a dent"),
    }
    phrases = PromptRegistry(transfer=("template",), parts=pairs).select_route("nut", embed_names).pair.abnormal.marks
    assert (phrases[:2], len(phrases)) == (("rust", "a cut"), 12)
