"""Explains why a part with only accepted regions is stopped. The command line imports this module at start-up."""

from collections.abc import Mapping
from typing import Any

# A region does not record whether a phrase or an example accepted it, so the note covers both.
ACCEPTED_ONLY_NOTE = (
    "an accepted phrase alone does not pass a part, and an accepted example does so only below the review threshold"
)


def is_stopped_by_accepted_regions(row: Mapping[str, Any]) -> bool:
    """Return whether `row`, from `Result.to_dict`, does not pass although each of its regions is accepted."""
    return row["verdict"] != "pass" and bool(row["regions"]) and all(region["accepted"] for region in row["regions"])
