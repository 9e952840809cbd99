"""The settings of the rule search. The field names are keys of the [search] table and of model.json."""

from typing import Literal

from pydantic import Field, model_validator

from coevoad.frozen_config import FrozenConfig

Strategy = Literal["coevolution", "crossover", "random", "single_population"]


class SearchSettings(FrozenConfig):
    """The defaults are the paper's values."""

    strategy: Strategy = "coevolution"
    population: int = Field(16, ge=2, le=512)
    generations: int = Field(5, ge=0, le=1000)
    elites: int = Field(4, ge=1)
    partners: int = Field(3, ge=1)
    finalists: int = Field(8, ge=1)
    # True evaluates both rules of a pair together. False evaluates each against the name-only rule.
    real_pairs: bool = False
    # True adds adjectives for specific defect types to the abnormal vocabulary.
    defect_words: bool = False
    # True makes rules phrase lists, of defects and of harmless features. False makes them single sentences.
    lists: bool = False
    ccto: Literal["role_aware", "shared", "off"] = "role_aware"
    normal_transfer: float = 0.35
    abnormal_transfer: float = -0.2
    shared_weight: float = Field(0.6, ge=0, le=1)
    bottom_k: int = Field(3, ge=1)
    separation: float = Field(0.15, ge=0, le=1)
    diversity: float = Field(0.2, ge=0)
    transfer: Literal["paper", "best_held_out"] = "paper"
    images_per_label: int = Field(40, ge=1)
    # The subset sizes of the in-category and the cross-category evaluation, and their number of bootstrap resamples.
    own_images: int = Field(10, ge=2)
    cross_images: int = Field(40, ge=2)
    resamples: int = Field(2, ge=0, le=100)
    # The width and height of the anomaly maps and masks that are compared.
    map_side: int = Field(256, ge=8, le=1024)
    # True keeps a thin defect's most covered cells when its mask is downsampled. In the paper it may vanish.
    keep_thin_defects: bool = False
    precision: Literal["auto", "fp32"] = "fp32"

    @model_validator(mode="after")
    def _validate_elite_count(self) -> SearchSettings:
        if self.elites >= self.population:
            raise ValueError(f"elites ({self.elites}) must be fewer than the population ({self.population})")
        return self

    def count_evaluations(self, category_count: int) -> int:
        """Return the number of rule evaluations in a search. This budget is the same for all strategies."""
        return 2 * (self.population * (self.generations + 1) + min(self.finalists, self.population)) * category_count
