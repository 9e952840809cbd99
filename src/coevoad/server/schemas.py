"""The response schemas of /detect, and the examples that /docs shows. The class names are public, in /openapi.json."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from coevoad.inference.results import Region, RuleUsed
from coevoad.model.config import Thresholds, Verdict
from coevoad.rules.rule import DefectClasses

EXAMPLE_REQUEST = 'curl -F file=@SN-4471.png -F name="brake disc" -F id=SN-4471 http://127.0.0.1:8000/detect'
_EXAMPLE_SENTENCE = "a close-up photo of a scratch on a brake disc"
EXAMPLE_RESPONSE: dict[str, Any] = {
    "path": "SN-4471.png",
    "score": 0.71,
    "verdict": "fail",
    "regions": [
        {
            "box": [412, 230, 468, 301],
            "area": 2210,
            "score": 0.93,
            "defect": "scratch",
            "sentence": _EXAMPLE_SENTENCE,
            "accepted": False,
        }
    ],
    "rule": {"normal": "a flawless brake disc", "abnormal": "a damaged brake disc", "donor": None, "route": "edited"},
    "ignored": 0.0,
    "model": "5a2cc8ec03121bb01b48c009f9c5d09a",
}


class Detection(BaseModel):
    """The fields from `number` on come from the history record, and are present only if the server has a project."""

    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE_RESPONSE]})

    path: str
    score: float
    verdict: Verdict
    regions: list[Region]
    rule: RuleUsed
    ignored: float
    model: str
    overlay: str | None = None
    number: int | None = None
    time: str | None = None
    id: str | None = None
    sha256: str | None = None
    version: int | None = None
    thresholds: Thresholds | None = None
    lists: DefectClasses | None = None
    decision: str | None = None


class Refusal(BaseModel):
    error: str


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": reason}
    for status, reason in {
        401: "The token is missing or wrong.",
        403: "A foreign Origin or Host.",
        408: "The upload stalled.",
        413: "The upload is over the size limit.",
        422: "The image, the name or the id can't be used.",
        503: "The queue is full.",
        507: "The inspection could not be recorded, so it has no verdict.",
    }.items()
}
