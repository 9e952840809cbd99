"""The candidate model that is fitted in the background from a project's edits and examples. It is not active."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from coevoad.adaptation.adapter import FewShotAdapter
from coevoad.adaptation.samples import Defect, SupportSample
from coevoad.adaptation.support_set import SupportSet
from coevoad.detector import Detector
from coevoad.errors import CoevoadError, ImageError, format_error
from coevoad.inference.encoded_image import EncodedImage
from coevoad.model.config import SampleRecord
from coevoad.station.edits import Edits
from coevoad.station.example_scores import ExampleScores, encode_example, score_example
from coevoad.station.example_store import StoredExample
from coevoad.station.service import InspectionService

_MAX_VIEW_COUNT = 1000  # The features of one view take 1.7 MB of memory.
_Encoded = EncodedImage | ImageError
_ReportProgress = Callable[[str], None]


class _SupersededError(Exception):
    """A newer revision has been requested, so the current fit is canceled."""


@dataclass(frozen=True)
class DraftResult:
    """`encoded_images`, `scores` and `outliers` are keyed by the SHA-256 of the image file."""

    detector: Detector
    encoded_images: dict[str, _Encoded] = field(default_factory=dict)
    scores: dict[str, ExampleScores | ImageError] = field(default_factory=dict)
    outliers: frozenset[str] = frozenset()
    error_message: str = ""
    revision: int = 0


class Draft:
    def __init__(self, service: InspectionService) -> None:
        self._service, self._project = service, service.project
        self._executor, self._lock = ThreadPoolExecutor(1), threading.RLock()
        self._job: Future[None] | None = None
        self._requested_inputs: object = None
        self._revision, self.progress = 0, ""
        self._base: tuple[int | None, Detector] | None = None
        self._feature_cache: tuple[object, dict[str, EncodedImage]] = None, {}
        self._adapter: tuple[object, FewShotAdapter] | None = None
        self._result: DraftResult | None = None

    @property
    def edits(self) -> Edits:
        return Edits.model_validate(self._project.get_setting("edits", {}))

    def apply_edits(self, changes: dict[str, Any]) -> None:
        """Validate `changes` against the base model and store them. Raise `CoevoadError` if they are invalid."""
        with self._lock:
            try:
                edits = (previous := self.edits).replace_fields(**changes)
            except ValueError as error:
                raise CoevoadError(format_error(error)) from error
            if (edits.review is None) != (edits.fail is None):
                raise CoevoadError(f"set both thresholds, or neither: review={edits.review}, fail={edits.fail}")
            edits.apply_to(self.get_base_detector()).with_thresholds(edits.review, edits.fail)
            if edits != previous:
                with self._project.transaction():
                    self._project.set_setting("edits", edits.model_dump(mode="json"))
                    self._project.append_log("edit", edits.describe_changes(previous))

    def get_base_detector(self) -> Detector:
        with self._lock:
            versions = self._service.versions
            if self._base is None or self._base[0] != versions.base_version:
                model = versions.load_model(version := versions.base_version)
                self._base = version, self._service.get_active_detector()[1].with_model(model)
            return self._base[1]

    def get_result(self) -> tuple[DraftResult, bool]:
        """Return the latest result, and whether it is stale. A newer one is then being fitted."""
        with self._lock:
            base, edits = self.get_base_detector(), self.edits.replace_fields(review=None, fail=None)
            examples = self._service.examples.list_examples()
            if self._requested_inputs != (base, edits, examples):
                self._requested_inputs, self._revision = (base, edits, examples), self._revision + 1
                self._job = self._executor.submit(self._update_result, base, edits, examples, self._revision)
            result = self._result or DraftResult(base)
            return result, result.revision != self._revision

    def wait_for_result(self) -> DraftResult:
        """Return an up-to-date result, with the manual thresholds applied."""
        while True:
            result, is_stale = self.get_result()
            if not is_stale:
                break
            assert self._job is not None
            self._job.result()
        if result.error_message:
            raise CoevoadError(result.error_message)
        return self.apply_thresholds(result)

    def apply_thresholds(self, result: DraftResult) -> DraftResult:
        edits = self.edits
        if edits.review is None:
            return result
        return replace(result, detector=result.detector.with_thresholds(edits.review, edits.fail))

    def retry_example(self, sha256: str) -> None:
        """Fit again if this example could not be read, since an upload may have repaired its file."""
        with self._lock:
            if self._result and isinstance(self._result.encoded_images.get(sha256), ImageError):
                self._requested_inputs = None

    def encode_image(self, detector: Detector, sha256: str, path: Path) -> _Encoded:
        """Return an image's features, from the draft's cache if `detector` has the same `feature_config_hash`."""
        feature_hash, cache = self._feature_cache
        cached = cache.get(sha256) if feature_hash == detector.model.feature_config_hash else None
        return cached or encode_example(detector, path)

    def close(self) -> None:
        self._revision += 1
        self._executor.shutdown(cancel_futures=True)

    def _update_result(self, base: Detector, edits: Edits, examples: list[StoredExample], revision: int) -> None:
        def report_progress(progress: str) -> None:
            if revision != self._revision:
                raise _SupersededError
            self.progress = progress

        result = DraftResult(base, revision=revision)
        try:
            report_progress("Starting")
            result = replace(result, detector=edits.apply_to(base))
            result = self._fit_examples(result, edits, examples, report_progress)
        except _SupersededError:
            return
        except Exception as error:  # Without a result, the page would poll indefinitely.
            if not isinstance(error, CoevoadError):
                logging.getLogger(__name__).exception("The draft could not be fitted.")
            result = replace(result, error_message=format_error(error))
        self._result = result

    def _fit_examples(
        self, result: DraftResult, edits: Edits, examples: list[StoredExample], report_progress: _ReportProgress
    ) -> DraftResult:
        detector, labeled = result.detector, [example for example in examples if example.annotation.label]
        normal = [example.path for example in labeled if example.annotation.label == "good"]
        anomalous = [Defect(example.path) for example in labeled if example.annotation.label == "bad"]
        support_set = SupportSet(normal, anomalous, reset=edits.afresh)
        # Anomalous examples alone can't adapt a zero-shot model, but they are scored to count false negatives.
        should_adapt = bool(normal or (labeled and detector.model.config.adaptation and not edits.afresh))
        if should_adapt:
            detector = detector.with_model(support_set.prepare_model(detector.model))
        encoded_images = self._encode_examples(detector, examples, report_progress)
        held_out_scores, outliers = {}, frozenset[str]()
        if should_adapt:
            report_progress(f"Learning from {len(labeled)} examples")
            adapter = self._get_adapter(detector, support_set, labeled, encoded_images)
            detector = detector.with_model(adapter.adapt_model(detector.predictor, detector.model.resolve_part_name()))
            sample_keys = {example.sha256: _format_sample_key(example) for example in labeled}
            held_out_scores = {sha256: adapter.held_out_scores.get(key) for sha256, key in sample_keys.items()}
            outliers = frozenset(sha256 for sha256, key in sample_keys.items() if key in adapter.outliers)
        scores = {}
        for index, (sha256, encoded_image) in enumerate(encoded_images.items(), 1):
            report_progress(f"Scoring {index} of {len(encoded_images)}")
            scores[sha256] = score_example(detector, encoded_image, held_out_scores.get(sha256))
        return replace(result, detector=detector, encoded_images=encoded_images, scores=scores, outliers=outliers)

    def _encode_examples(
        self, detector: Detector, examples: list[StoredExample], report_progress: _ReportProgress
    ) -> dict[str, _Encoded]:
        feature_hash, cache = self._feature_cache
        hashes = (
            {example.sha256 for example in examples} if feature_hash == detector.model.feature_config_hash else set()
        )
        cache = {sha256: cache[sha256] for sha256 in hashes & set(cache)}
        self._feature_cache, view_count = (detector.model.feature_config_hash, cache), 0
        encoded_images: dict[str, _Encoded] = {}
        for index, example in enumerate(examples, 1):
            report_progress(f"Reading {index} of {len(examples)}")
            if view_count >= _MAX_VIEW_COUNT:
                encoded_images[example.sha256] = ImageError(
                    f"the examples make over {_MAX_VIEW_COUNT} tiles: delete some"
                )
                continue
            encoded_image = encoded_images[example.sha256] = self.encode_image(detector, example.sha256, example.path)
            if isinstance(encoded_image, EncodedImage):
                cache[example.sha256] = encoded_image
                view_count += encoded_image.grid.view_count
        return encoded_images

    def _get_adapter(
        self, detector: Detector, support_set: SupportSet, labeled: list[StoredExample], encoded: dict[str, _Encoded]
    ) -> FewShotAdapter:
        """Return the cached adapter. A rule edit invalidates it only if the base model has scored support samples."""
        model = detector.model
        readable = {example: image for example in labeled if isinstance(image := encoded[example.sha256], EncodedImage)}
        conditions = model.config.adaptation and model.get_conditions()
        cache_key = self._base, model.feature_config_hash, list(readable), support_set.reset, conditions
        if self._adapter is None or self._adapter[0] != cache_key:
            samples = [
                SupportSample.from_image(_create_sample_record(example), _format_sample_key(example), encoded_image)
                for example, encoded_image in readable.items()
            ]
            self._adapter = cache_key, FewShotAdapter(detector.predictor, support_set, samples)
        return self._adapter[1]


def _create_sample_record(example: StoredExample) -> SampleRecord:
    annotation = example.annotation
    assert annotation.label is not None
    return SampleRecord(
        name=example.name,
        label=annotation.label,
        defect_class=annotation.defect_class,
        force_include=annotation.force_include,
    )


def _format_sample_key(example: StoredExample) -> str:
    """Cameras reuse file names, so the key starts with the hash."""
    return f"{example.sha256[:8]}/{example.name}"
