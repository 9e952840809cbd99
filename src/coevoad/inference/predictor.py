"""Connects an `AnomalyModel` to files, text and results: decoding, batching, prompts, errors and regions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from coevoad.encoders.features import FeatureExtractor
from coevoad.encoders.hardware import Precision, get_device
from coevoad.encoders.text import CachedTextEncoder
from coevoad.errors import CoevoadError, ImageError
from coevoad.inference.anomaly_model import SCORE_ONLY_MAP_SIZE, AnomalyModel, ImageScore, PromptEmbeddings
from coevoad.inference.class_prompts import ClassPrompts
from coevoad.inference.encoded_image import EncodedImage
from coevoad.inference.quality_checks import find_quality_error
from coevoad.inference.region_classifier import RegionClassification, RegionClassifier, mask_accepted_patches
from coevoad.inference.region_extractor import RegionExtractor
from coevoad.inference.results import Result, RuleUsed
from coevoad.io.intensity import IntensityRange
from coevoad.io.reading import ImageInput, read_image
from coevoad.model.model import Model
from coevoad.preprocessing.resize import convert_to_tensor
from coevoad.preprocessing.views import ImageViews
from coevoad.rules.routing import Route
from coevoad.rules.rule import PromptPair
from coevoad.scorers.outputs import ViewOutputs


@dataclass(frozen=True)
class RawPrediction:
    """An image's scores and map, before regions are extracted.

    Attributes:
        score: The reported score, `Thresholds.combine_scores(raw_score, discounted_score)`.
        raw_score: The score before any phrase lowers it: without the accept list, and at least the score without a
            defect list under which the model was not adapted. It alone decides whether the part passes, and is 1
            for a part with a wrong color.
        discounted_score: The score with both lists applied. It is never above `raw_score`.
        anomaly_map: At the scorer's resolution, with the accepted regions removed.
        classifications: The regions that were classified against a user's lists.
        wrong_color_score: For a part with a wrong color, its `score` without the accept list.
    """

    score: float
    raw_score: float
    discounted_score: float
    anomaly_map: np.ndarray
    classifications: Sequence[RegionClassification] = ()
    wrong_color_score: float | None = None

    @property
    def ranking_score(self) -> float:
        """For metrics. A wrong color ranks a part at the review threshold, and not above all defects."""
        return self.raw_score if self.wrong_color_score is None else self.wrong_color_score


class Predictor:
    """A model with its encoders, which load on first use. A `name` of None stands for the model's own part name."""

    def __init__(self, model: Model, precision: Precision, cache: bool) -> None:
        self.model, self.precision, self._cache = model, precision, cache
        self.encoders = FeatureExtractor(model.config.encoders, precision, cache=cache, int8_ranges=model.int8_ranges)
        self.text_encoder = CachedTextEncoder(model.config.text)
        self._encoders_by_hash = {self.encoders.feature_config_hash: self.encoders}

    @cached_property
    def anomaly_model(self) -> AnomalyModel:
        return AnomalyModel(self.model, self.encoders, get_device())

    def with_model(self, model: Model) -> Predictor:
        """Predictors that derive from one another share their loaded encoders, and nothing else."""
        predictor = Predictor(model, self.precision, self._cache)
        predictor._encoders_by_hash, encoders = self._encoders_by_hash, predictor.encoders
        predictor.encoders = self._encoders_by_hash.setdefault(encoders.feature_config_hash, encoders)
        if predictor.text_encoder.backbone == self.text_encoder.backbone:
            predictor.text_encoder = self.text_encoder
        return predictor

    def route_rules(self, name: str | None = None) -> Route:
        return self.model.rules.select_route(self.model.resolve_part_name(name), self.text_encoder.embed_normalized)

    def describe_rules(self, route: Route, name: str | None = None) -> RuleUsed:
        name = self.model.resolve_part_name(name)
        return RuleUsed(
            route.pair.normal.render_sentence(name), route.pair.abnormal.render_sentence(name), route.donor, route.step
        )

    def embed_prompts(self, pair: PromptPair, name: str | None = None) -> PromptEmbeddings:
        """A user's defect classes join the abnormal prompt."""
        name, scorer = self.model.resolve_part_name(name), self.model.scorer
        normal = scorer.embed_prompt(self.text_encoder, pair.normal.render_prompts(name), "normal")
        embed_abnormal = partial(scorer.embed_prompt, self.text_encoder)
        phrases = pair.abnormal.render_prompts(name)
        if not (self.model.rules.get_defect_classes(name).defects and (classes := self.embed_class_prompts(name))):
            return PromptEmbeddings(normal, embed_abnormal(phrases, "abnormal"))
        unlisted = None if self.model.is_adapted_under_rules(name) else embed_abnormal(phrases, "abnormal")
        return PromptEmbeddings(normal, embed_abnormal([*phrases, *classes.defects.sentences], "abnormal"), unlisted)

    def embed_class_prompts(self, name: str | None = None) -> ClassPrompts | None:
        """Return None for a scorer that takes no crops."""
        lists = self.model.rules.get_defect_classes(name := self.model.resolve_part_name(name))
        if self.model.config.scorer.crops:
            return ClassPrompts.embed_lists(lists, name, self.text_encoder)
        if lists:
            raise CoevoadError("this model reads no regions, so lists can't apply: start again from default or fast")
        return None

    def validate_rules(self, name: str | None = None) -> None:
        """Raise now, and not at the next image, for a sentence that is too long or for lists that can't apply."""
        self.embed_prompts(self.route_rules(name).pair, name)
        self.embed_class_prompts(name)

    def detect_images(self, sources: Iterable[ImageInput], name: str | None = None) -> Iterator[Result | ImageError]:
        route = self.route_rules(name)
        for batch in self._encode_batches(sources, as_samples=False):
            checked = [self.check_quality(item) for item in batch]
            results = iter(
                self.create_results([item for item in checked if isinstance(item, EncodedImage)], route, name)
            )
            yield from (item if isinstance(item, ImageError) else next(results) for item in checked)

    def encode_image(self, source: ImageInput) -> EncodedImage:
        """Raise `ImageError` for an image that can't be read or fails a quality check."""
        (item,) = map(self.check_quality, self._encode_batch([source], [self._preprocess_source(source)], False))
        if isinstance(item, ImageError):
            raise item
        return item

    def encode_images(
        self, sources: Iterable[ImageInput], as_samples: bool = False
    ) -> Iterator[EncodedImage | ImageError]:
        """Run no quality check. With `as_samples`, images get descriptors, and are offloaded for keeping."""
        for batch in self._encode_batches(sources, as_samples):
            yield from batch

    def check_quality(self, item: EncodedImage | ImageError) -> EncodedImage | ImageError:
        """Return an error in place of an image in which this model can't see its part."""
        return item if isinstance(item, ImageError) else find_quality_error(self.model, item) or item

    def score_sample(self, image: EncodedImage, pair: PromptPair, name: str | None = None) -> ImageScore:
        """Return the scores that the model gives once it is adapted under its present rules. The map is not usable."""
        image = self.anomaly_model.mask_background(image)
        prompts = replace(self.embed_prompts(pair, name), unlisted_abnormal=None)
        return self.anomaly_model.score_images([image], prompts, map_size=SCORE_ONLY_MAP_SIZE)[0]

    def predict_image(
        self, image: EncodedImage, pair: PromptPair, name: str | None = None, score_only: bool = False
    ) -> RawPrediction:
        """With `score_only`, the map is not usable, and regions are classified only if some may be accepted."""
        image = self.anomaly_model.mask_background(image)
        outputs = self.anomaly_model.apply_few_shot_terms(image)
        return self._predict_batch([image], [outputs], pair, name, score_only)[0]

    def create_results(self, images: Sequence[EncodedImage], route: Route, name: str | None = None) -> list[Result]:
        images = [*map(self.anomaly_model.mask_background, images)]
        outputs = [self.anomaly_model.apply_few_shot_terms(image) for image in images]
        predictions = self._predict_batch(images, outputs, route.pair, name, score_only=False) if images else []
        create_result = partial(self._create_result, self.describe_rules(route, name), self.embed_class_prompts(name))
        return [*map(create_result, images, outputs, predictions, strict=True)]

    def _predict_batch(
        self,
        images: Sequence[EncodedImage],
        outputs: Sequence[ViewOutputs],
        pair: PromptPair,
        name: str | None,
        score_only: bool,
    ) -> list[RawPrediction]:
        model, prompts = self.anomaly_model, self.embed_prompts(pair, name)
        map_size = SCORE_ONLY_MAP_SIZE if score_only else None
        class_prompts = self.embed_class_prompts(name) if self.model.rules.lists else None
        predictions = []
        for image, image_outputs, scored in zip(
            images, outputs, model.score_images(images, prompts, outputs, map_size), strict=True
        ):
            raw_score, discounted_score = read_score(scored.raw_score), read_score(scored.score)
            combine_scores, classifications = self.model.config.thresholds.combine_scores, []
            color_score = combine_scores(raw_score, discounted_score) if scored.has_wrong_color else None
            if class_prompts and (class_prompts.accepted if score_only else class_prompts.has_user_lists):
                classifications = RegionClassifier(model, class_prompts, image, image_outputs).classify_peaks()
                if (patch_mask := mask_accepted_patches(classifications, image_outputs)).any():
                    suppressed = model.scorer.suppress_patches(image_outputs, patch_mask)
                    (scored,) = model.score_images([image], prompts, [suppressed], map_size)
                    # Removing a region moves the crop, which can raise the score. An accept list must not stop a part.
                    discounted_score = min(read_score(scored.score), discounted_score)
            score = combine_scores(raw_score, discounted_score)
            details = scored.anomaly_map.cpu().numpy(), classifications, color_score
            predictions.append(RawPrediction(score, raw_score, discounted_score, *details))
        return predictions

    def _create_result(
        self,
        rule: RuleUsed,
        class_prompts: ClassPrompts | None,
        image: EncodedImage,
        outputs: ViewOutputs,
        prediction: RawPrediction,
    ) -> Result:
        config, model = self.model.config, self.anomaly_model
        threshold = config.compute_region_threshold(float(prediction.anomaly_map.max()))
        classifications = prediction.classifications if class_prompts else None
        extractor = RegionExtractor(model, image, outputs, classifications, rule.abnormal)
        regions = extractor.extract_accepted()
        # A part that is in review only for its accepted regions has no other region to report.
        defect_score = prediction.discounted_score if regions else prediction.score
        if config.thresholds.classify_score(defect_score) != "pass" and threshold > 0:
            if class_prompts and not classifications:
                proposed = RegionClassifier(model, class_prompts, image, outputs).classify_proposals()
                extractor = replace(extractor, classifications=proposed)
            regions = extractor.extract_defects(prediction.anomaly_map, threshold) + regions
        return Result(
            score=prediction.score,
            verdict=config.thresholds.classify_score(prediction.score),
            rule=rule,
            size=image.grid.size,
            regions=regions + extractor.extract_accepted_examples(),
            ignored=self.model.ignore_mask.masked_fraction if self.model.ignore_mask else 0.0,
            model=self.model.model_hash,
            coarse_map=prediction.anomaly_map,
            region_level=threshold,
        )

    def _encode_batches(
        self, sources: Iterable[ImageInput], as_samples: bool
    ) -> Iterator[list[EncodedImage | ImageError]]:
        """The next batch is decoded while this one passes the encoders."""
        batches = (
            (batch, [*map(self._preprocess_source, batch)])
            for batch in batched(sources, self.encoders.batch_size, strict=False)
        )
        with ThreadPoolExecutor(1) as executor:
            prefetched = executor.submit(next, batches, None)
            while batch := prefetched.result():
                prefetched = executor.submit(next, batches, None)
                yield self._encode_batch(*batch, as_samples)

    def _preprocess_source(self, source: ImageInput) -> ImageViews | ImageError:
        imaging, ignore_mask = self.model.config.imaging, self.model.ignore_mask

        def preprocess_image() -> ImageViews:
            image = load_image_tensor(source, imaging.intensity_range)
            height, width = image.shape[:2]
            if ignore_mask:
                ignore_mask.validate_size(width, height)
            return self.anomaly_model.preprocess_image(image, imaging.tiling.create_grid(width, height))

        return _catch_image_errors(preprocess_image, "read")

    def _encode_batch(
        self, sources: Sequence[ImageInput], items: Sequence[ImageViews | ImageError], as_samples: bool
    ) -> list[EncodedImage | ImageError]:
        views = [item for item in items if isinstance(item, ImageViews)]
        encode_views = partial(self.anomaly_model.encode_views, views, as_samples)
        encoded = _catch_image_errors(encode_views, "inspect") if views else []
        if isinstance(encoded, ImageError):
            return [item if isinstance(item, ImageError) else encoded for item in items]
        images, intensity_range = iter(encoded), self.model.config.imaging.intensity_range
        results = [item if isinstance(item, ImageError) else next(images) for item in items]
        return [
            result.offload_tensors(partial(load_image_tensor, source, intensity_range))
            if as_samples and isinstance(result, EncodedImage)
            else result
            for source, result in zip(sources, results, strict=True)
        ]


def load_image_tensor(source: ImageInput, intensity_range: IntensityRange | None) -> Tensor:
    """Return (H, W, 3) uint8 on the CPU."""
    return convert_to_tensor(read_image(source, intensity_range))


def _catch_image_errors[T](function: Callable[[], T], action: str) -> T | ImageError:
    try:
        return function()
    except ImageError as error:
        return ImageError(str(error))  # The raised error's traceback would keep the pixels alive.
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate" not in str(error):  # As torch and OpenVINO word it.
            raise
        return ImageError(f"there is not enough memory to {action} this image")


def read_score(score: Tensor) -> float:
    if not torch.isfinite(score):
        raise CoevoadError("the model gave a score that is not a number; try --precision fp32")
    return float(score)
