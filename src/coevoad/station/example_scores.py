"""Computes threshold-independent scores of a project's images, so that the page can apply any thresholds."""

from dataclasses import dataclass
from pathlib import Path

from coevoad.detector import Detector
from coevoad.errors import ImageError
from coevoad.inference.encoded_image import EncodedImage
from coevoad.model.config import Thresholds
from coevoad.station.example_store import Label


@dataclass(frozen=True)
class ExampleScores:
    """`raw` and `discounted` give the score of `detect`. `held_out` is the leave-one-out raw score."""

    raw: float
    discounted: float
    held_out: float | None = None

    def combine_scores(self, thresholds: Thresholds) -> float:
        return thresholds.combine_scores(self.raw, self.discounted)

    def estimate_unseen_scores(self, label: Label | None) -> ExampleScores:
        """Return the scores for error rates: the held-out score or that of `detect`, whichever is worse for `label`."""
        if self.held_out is None:
            return self
        raw = (min if label == "bad" else max)(self.raw, self.held_out)
        return ExampleScores(raw, raw if self.discounted == self.raw else min(self.discounted, raw))


def encode_example(detector: Detector, path: Path) -> EncodedImage | ImageError:
    (encoded_image,) = detector.predictor.encode_images([path], as_samples=True)
    return encoded_image


def score_example(
    detector: Detector, encoded_image: EncodedImage | ImageError, held_out_score: float | None = None
) -> ExampleScores | ImageError:
    predictor = detector.predictor
    if isinstance(checked := predictor.check_quality(encoded_image), ImageError):
        return checked
    prediction = predictor.predict_image(checked, predictor.route_rules().pair, score_only=True)
    return ExampleScores(prediction.raw_score, prediction.discounted_score, held_out_score)
