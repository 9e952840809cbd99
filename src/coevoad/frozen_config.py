"""The immutable, validated base class of every configuration that is stored as JSON."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class FrozenConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied. Unlike `model_copy`, this validates the result."""
        return self.model_validate(dict(self) | changes)
