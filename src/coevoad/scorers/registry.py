"""The kinds of scorer that a stored model can name."""

from typing import Annotated

from pydantic import Field

from coevoad.scorers.few_shot import FewShotConfig
from coevoad.scorers.linear_probe import LinearProbeConfig
from coevoad.scorers.prompt_bank import PromptBankConfig

AnyScorerConfig = Annotated[LinearProbeConfig | FewShotConfig | PromptBankConfig, Field(discriminator="kind")]
