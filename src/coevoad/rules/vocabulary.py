"""The words and templates of each role's rules. The two roles have no state word in common."""

from dataclasses import dataclass, replace
from itertools import chain

from coevoad.rules.rule import Role, Rule

NEUTRAL_TEMPLATES = (
    "{name}",
    "a {name}",
    "a photo of a {name}",
    "the {name}",
    "a close-up of a {name}",
    "an image of a {name}",
    "a picture of the {name}",
    "an inspection photo of a {name}",
    "a cropped photo of the {name}",
    "{name} surface",
    "{name} part",
    "this is a {name}",
)
_SHARED_SYNONYMS = (("photo", "picture", "image", "snapshot"), ("part", "item", "piece", "component"))

# The adjectives for each synthetic defect type. The key is the label that a region of that type gets.
DEFECT_WORDS = {
    "scratch": ("scratched", "scuffed", "scored"),
    "crack": ("cracked", "fractured", "split"),
    "stain": ("stained", "discoloured", "spotted"),
    "hole": ("punctured", "pitted", "pierced"),
    "dent": ("dented", "bulging", "bumpy"),
    "chip": ("chipped", "broken", "nicked"),
    "contamination": ("contaminated", "dirty", "soiled"),
    "deformation": ("deformed", "bent", "warped"),
    "gap": ("incomplete", "gapped", "unfinished"),
    "burr": ("burred", "frayed", "ragged"),
}

# The template of rules with a phrase list, which describe the crop of an anomalous region.
CROP_TEMPLATE = "a close-up photo of {mark} on a {name}"
# The region labels that apply if the user lists no defects, and the phrase that is encoded for each.
DEFECT_PHRASES = {
    **{word: f"a {word}" for word in ("scratch", "crack", "stain", "hole", "dent", "chip", "deformation", "burr")},
    "contamination": "dirt",
    "gap": "a missing piece",
}
ROLE_PHRASES: dict[Role, tuple[str, ...]] = {
    "normal": (
        *("a clean surface", "a smooth surface", "a flawless finish", "an even texture", "a regular pattern"),
        *("a neat edge", "a reflection", "a shadow", "printed text", "a logo", "a seam", "a groove", "fine detail"),
        *("an intact shape", "a perfect finish", "natural grain", "a rounded corner", "no defect", "intact material"),
        "a normal appearance",
    ),
    "abnormal": (
        *("a scratch", "a crack", "a stain", "a hole", "a dent", "a chip", "dirt", "a deformation", "a burr", "a cut"),
        *("damage", "a defect", "a broken edge", "a missing piece", "a bent part", "a tear", "a dark spot", "rust"),
        *("contamination", "a flaw", "a broken part", "a blemish", "a foreign object", "discoloration", "a burn mark"),
        "a rough patch",
    ),
}


@dataclass(frozen=True)
class Vocabulary:
    """What one role's rules are built from.

    Attributes:
        state_templates: Templates that contain a state word. The first is the control rule's.
        descriptors: Adjectives that may precede the part's name.
        class_free_phrases: Complete rules without a placeholder.
        synonyms: Groups of interchangeable words.
        class_free_probability: The probability that the "swap" mutation gives a class-free rule.
        initial_class_free_count: The number of class-free rules in an initial population of 16.
        list_phrases: If it is not empty, rules are lists of these phrases.
    """

    state_templates: tuple[str, ...]
    descriptors: tuple[str, ...]
    class_free_phrases: tuple[str, ...]
    synonyms: tuple[tuple[str, ...], ...]
    class_free_probability: float
    initial_class_free_count: int
    list_phrases: tuple[str, ...] = ()

    @property
    def templates(self) -> tuple[str, ...]:
        return self.state_templates + NEUTRAL_TEMPLATES

    def __add__(self, other: Vocabulary) -> Vocabulary:
        return Vocabulary(
            state_templates=tuple(chain.from_iterable(zip(self.state_templates, other.state_templates, strict=True))),
            descriptors=self.descriptors + other.descriptors,
            class_free_phrases=self.class_free_phrases + other.class_free_phrases,
            synonyms=self.synonyms + other.synonyms,
            class_free_probability=other.class_free_probability,
            initial_class_free_count=2,
            list_phrases=self.list_phrases + other.list_phrases,
        )


NORMAL_WORDS = (
    *("clean", "intact", "smooth", "perfect", "flawless", "pristine", "undamaged", "uniform"),
    *("new", "good", "spotless", "regular", "whole", "neat", "plain"),
)
ABNORMAL_WORDS = (
    *("damaged", "defective", "faulty", "flawed", "blemished", "imperfect", "irregular", "worn"),
    *("bad", "ruined", "marred", "spoiled", "rejected", "anomalous", "impaired"),
)
_NEUTRAL_WORDS = {word for words in (*map(str.split, NEUTRAL_TEMPLATES), *_SHARED_SYNONYMS) for word in words}


def has_state_word(rule: Rule) -> bool:
    """Return False for a neutral caption such as "a photo of a {name}", also with synonyms substituted."""
    return not set(str(rule).split()) <= _NEUTRAL_WORDS


def get_vocabulary(role: Role, use_defect_words: bool, use_phrase_lists: bool = False) -> Vocabulary:
    vocabulary = _build_sentence_vocabulary(role, use_defect_words)
    return replace(vocabulary, list_phrases=ROLE_PHRASES[role]) if use_phrase_lists else vocabulary


def _build_sentence_vocabulary(role: Role, use_defect_words: bool) -> Vocabulary:
    if role == "normal":
        return Vocabulary(
            state_templates=(
                *("normal {name}", "flawless {name}", "intact {name}", "a good {name}", "a perfect {name}"),
                *("a photo of a clean {name}", "a photo of a flawless {name}", "a close-up of a smooth {name}"),
                *("a {name} in good condition", "a brand new {name}"),
            ),
            descriptors=NORMAL_WORDS,
            class_free_phrases=(
                *("a clean surface", "a part in perfect condition", "an even texture", "a product fit for sale"),
                *("a smooth finish", "an intact item", "a regular pattern", "a well-made piece"),
            ),
            synonyms=(
                ("flawless", "perfect", "pristine", "spotless"),
                ("good", "fine", "sound", "excellent"),
                *_SHARED_SYNONYMS,
            ),
            class_free_probability=0.1,
            initial_class_free_count=1,
        )
    defect_words = (*(words[0] for words in DEFECT_WORDS.values()), "broken", "dirty", "bent", "torn")
    return Vocabulary(
        state_templates=(
            *("abnormal {name}", "damaged {name}", "defective {name}", "a faulty {name}", "a flawed {name}"),
            *("a photo of a damaged {name}", "a photo of a defective {name}", "a close-up of a damaged {name}"),
            *("a {name} with a defect", "a photo of a {name} with damage"),
        ),
        descriptors=ABNORMAL_WORDS + (defect_words if use_defect_words else ()),
        class_free_phrases=(
            *("a manufacturing defect", "a damaged item", "a rejected product", "a visible flaw", "signs of damage"),
            *("a faulty part", "a piece in poor condition", "something is wrong here"),
            *("a broken edge", "a missing piece", "a bent shape", "a hole in the material"),
            *("a scratch on the surface", "a dirty mark", "a thin crack", "a small dent"),
            *("a break in the pattern", "a loose thread", "an uneven patch", "a tear in the weave"),
        ),
        synonyms=(("damaged", "broken", "ruined", "marred"), ("defect", "flaw", "fault", "blemish"), *_SHARED_SYNONYMS),
        class_free_probability=0.2,
        initial_class_free_count=3,
    )
