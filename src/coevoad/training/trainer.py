"""The interface through which `train` fits any scorer. Each preset names its implementation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from coevoad.datasets.training_samples import TrainingSample
from coevoad.encoders.config import Backbone
from coevoad.encoders.features import FeatureExtractor
from coevoad.scorers.registry import AnyScorerConfig
from coevoad.training.checkpoint import Checkpoint
from coevoad.training.source import SourceDataset


@dataclass(frozen=True)
class TrainingInputs:
    source: SourceDataset
    extractor: FeatureExtractor
    text_backbone: Backbone
    seed: int


@dataclass(frozen=True)
class TrainingResult:
    """All tensors are on the CPU. For each of `held_out_categories`, the weights include a scorer not trained on it."""

    scorer_config: AnyScorerConfig
    scorer_weights: dict[str, Tensor]
    held_out_categories: list[str]
    int8_ranges: dict[str, Tensor] = field(default_factory=dict)


class Trainer(ABC):
    @abstractmethod
    def list_cached_samples(self) -> list[TrainingSample]:
        """Return the samples whose features `fit_scorer` reads more than once."""

    @abstractmethod
    def fit_scorer(self, checkpoint: Checkpoint) -> TrainingResult:
        """Train the scorer, resuming from the steps in `checkpoint`."""
