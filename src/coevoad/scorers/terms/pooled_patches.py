"""The logarithm of the patches' mean odds."""

import math
from typing import ClassVar

from pydantic import PositiveFloat
from torch import Tensor

from coevoad.scorers.term import PoolingInputs, Stage, Term


class PooledPatchesTerm(Term):
    stage: ClassVar[Stage] = "pooling"
    # At 1, an isolated peak outweighs a large but fainter defect.
    temperature: PositiveFloat = 1.5

    def compute_score(self, inputs: PoolingInputs) -> Tensor:
        patch_count = int(inputs.logits.shape[1])
        return self.temperature * ((inputs.logits / self.temperature).logsumexp(1) - math.log(patch_count))


TERM = PooledPatchesTerm
