"""A rule is a prompt template with a placeholder for the part's name. A pair has one rule for each role."""

import re
import unicodedata
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from coevoad.errors import CoevoadError

Role = Literal["normal", "abnormal"]
ROLES: tuple[Role, Role] = ("normal", "abnormal")
OTHER_ROLE: dict[Role, Role] = {"normal": "abnormal", "abnormal": "normal"}
NAME_PLACEHOLDER = "{name}"
PHRASE_PLACEHOLDER = "{mark}"
DEFAULT_NAME = "object"
MAX_NAME_LENGTH = 60
MAX_RULE_LENGTH = 200
MAX_PHRASE_COUNT = 32
_PHRASE_LIST_PATTERN = re.compile(r"\{([^{}]*\|[^{}]*)\}")


def normalize_name(name: str) -> str:
    """Return a part's `name` as it is inserted into rules, in training, the search and detection alike."""
    normalized = " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())
    if not normalized:
        raise CoevoadError(f"the part's name is empty: name={name!r}")
    if len(normalized) > MAX_NAME_LENGTH:
        raise CoevoadError(f"the part's name has {len(normalized)} characters; the limit is {MAX_NAME_LENGTH}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in normalized):
        raise CoevoadError(f"the part's name {normalized!r} contains a control character")
    return normalized


def compute_name_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spaces, underscores and hyphens."""
    return re.sub(r"[ -]", "", normalize_name(name).casefold())


def _validate_text(text: str) -> str:
    text = " ".join(text.split())
    if not 0 < len(text) <= MAX_RULE_LENGTH:
        raise ValueError(f"a rule needs 1 to {MAX_RULE_LENGTH} characters, not {len(text)}")
    filled_text = text.replace(NAME_PLACEHOLDER, "name").replace(PHRASE_PLACEHOLDER, "mark")
    if unknown_placeholder := re.search(r"\{[^{}]*\}|(?<!\S)_(?!\S)", filled_text):
        raise ValueError(f"unknown placeholder {unknown_placeholder[0]}: write {NAME_PLACEHOLDER} for the part's name")
    return text


def _validate_phrase(text: str) -> str:
    if re.search(r"[{|}]", text):
        raise ValueError(f"{text!r} must be one phrase, without braces or bars")
    return _validate_text(text)


Phrase = Annotated[str, AfterValidator(_validate_phrase)]


class Rule(BaseModel):
    """A prompt template. It is also validated from its string form, "a photo of {a scratch | a dent} on a {name}".

    Attributes:
        template: Without `NAME_PLACEHOLDER`, the rule is class-free.
        descriptors: Adjectives that are inserted before the part's name.
        marks: The phrase list. Each phrase replaces `PHRASE_PLACEHOLDER` once, and the embeddings are averaged.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    template: Annotated[str, AfterValidator(_validate_text)]
    descriptors: tuple[Annotated[str, AfterValidator(_validate_text)], ...] = ()
    marks: tuple[Phrase, ...] = Field((), max_length=MAX_PHRASE_COUNT)

    @model_validator(mode="before")
    @classmethod
    def _parse_string(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if match := _PHRASE_LIST_PATTERN.search(value):
            return {"template": value.replace(match[0], PHRASE_PLACEHOLDER, 1), "marks": match[1].split("|")}
        return {"template": value}

    @model_validator(mode="after")
    def _validate_placeholders(self) -> Rule:
        if self.descriptors and self.is_class_free:
            raise ValueError(f"descriptors need a template with {NAME_PLACEHOLDER}, but template={self.template!r}")
        if len(self.marks) == 1 or self.template.count(PHRASE_PLACEHOLDER) != bool(self.marks):
            raise ValueError(
                "a rule contains at most one list, of two or more phrases, such as {a scratch | a dent}; "
                f"got template={self.template!r} and marks={list(self.marks)}"
            )
        return self

    @property
    def is_class_free(self) -> bool:
        return NAME_PLACEHOLDER not in self.template

    def render_sentence(self, name: str) -> str:
        """Return one sentence for display, with a phrase list written as "a, b or c"."""
        return self.fill_template(name, f"{', '.join(self.marks[:-1])} or {self.marks[-1]}" if self.marks else "")

    def render_prompts(self, name: str) -> list[str]:
        """Return the text encoder's inputs: one for each phrase, or a single one if the rule has no phrase list."""
        return [self.fill_template(name, phrase) for phrase in self.marks or [""]]

    def fill_template(self, name: str, phrase: str) -> str:
        """Replace both placeholders, and change "a" to "an" before a name that starts with a vowel."""
        noun_phrase = " ".join((*self.descriptors, name))
        template = self.template.replace(PHRASE_PLACEHOLDER, phrase)
        if re.match(r"(?!uni|use|eu|one)[aeiou]", noun_phrase, re.IGNORECASE):
            template = re.sub(r"\b([aA]) \{name\}", r"\1n {name}", template)
        return template.replace(NAME_PLACEHOLDER, noun_phrase)

    def __str__(self) -> str:
        return self.fill_template(NAME_PLACEHOLDER, f"{{{' | '.join(self.marks)}}}")


class PromptPair(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    normal: Rule
    abnormal: Rule

    @classmethod
    def from_rules(cls, normal: str | Rule, abnormal: str | Rule) -> PromptPair:
        return cls.model_validate({"normal": normal, "abnormal": abnormal})

    def __getitem__(self, role: Role) -> Rule:
        return self.normal if role == "normal" else self.abnormal


class DefectClasses(BaseModel):
    """The user's phrases for the classes that are `defects`, and for those to `accept`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    defects: tuple[Phrase, ...] = Field((), max_length=MAX_PHRASE_COUNT)
    accept: tuple[Phrase, ...] = Field((), max_length=MAX_PHRASE_COUNT)

    @model_validator(mode="after")
    def _validate_distinct_phrases(self) -> DefectClasses:
        phrases = [phrase.casefold() for phrase in (*self.defects, *self.accept)]
        if duplicates := [phrase for phrase in phrases if phrases.count(phrase) > 1]:
            raise ValueError(f"{duplicates[0]!r} is listed twice")
        return self

    def __bool__(self) -> bool:
        return bool(self.defects or self.accept)


NAME_ONLY_RULE = Rule(template=NAME_PLACEHOLDER)
CONTROL_PAIR = PromptPair.from_rules("normal {name}", "abnormal {name}")
FALLBACK_PAIR = PromptPair.from_rules("normal object", "anomalous object")
FIXED_PAIR = PromptPair.from_rules("a photo of a flawless {name}", "a photo of a damaged {name}")
# The logits of equal prompts cancel, which leaves only the terms that depend on no prompt.
NO_RULES = PromptPair.from_rules(NAME_ONLY_RULE, NAME_ONLY_RULE)
