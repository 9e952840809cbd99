"""The prompts by which a region's crop is classified: one for each defect class and each accepted class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from coevoad.encoders.text import CachedTextEncoder
from coevoad.rules.rule import DefectClasses, Rule
from coevoad.rules.vocabulary import CROP_TEMPLATE, DEFECT_PHRASES, ROLE_PHRASES


@dataclass(frozen=True)
class ClassEmbeddings:
    """`directions` is (classes, C), of unit length, from the mean normal sentence to each class's sentence."""

    names: Sequence[str]
    sentences: Sequence[str]
    directions: Tensor

    @classmethod
    def embed_phrases(
        cls, phrases: Mapping[str, str], part_name: str, text_encoder: CachedTextEncoder
    ) -> ClassEmbeddings:
        """`phrases` maps each class's name to the phrase that stands for it in a sentence."""
        normal_rule = Rule(template=CROP_TEMPLATE, marks=ROLE_PHRASES["normal"])
        sentences = [normal_rule.fill_template(part_name, phrase) for phrase in phrases.values()]
        origin = normalize(
            torch.from_numpy(text_encoder.embed_normalized(normal_rule.render_prompts(part_name))).mean(0), dim=0
        )
        return cls(
            list(phrases), sentences, normalize(torch.from_numpy(text_encoder.embed_normalized(sentences)) - origin)
        )


@dataclass(frozen=True)
class ClassPrompts:
    """`defects` are the user's if the user lists any, and else the built-in classes."""

    defects: ClassEmbeddings
    accepted: ClassEmbeddings | None
    has_user_lists: bool

    @classmethod
    def embed_lists(cls, lists: DefectClasses, part_name: str, text_encoder: CachedTextEncoder) -> ClassPrompts:
        defects, accepted = ({phrase: phrase for phrase in phrases} for phrases in (lists.defects, lists.accept))
        return cls(
            ClassEmbeddings.embed_phrases(defects or DEFECT_PHRASES, part_name, text_encoder),
            ClassEmbeddings.embed_phrases(accepted, part_name, text_encoder) if accepted else None,
            has_user_lists=bool(lists),
        )
