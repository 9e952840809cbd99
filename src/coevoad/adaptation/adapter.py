"""Adapts a model to one part: a few-shot state from its samples, and thresholds from their held-out scores."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from coevoad.adaptation.background_fitting import fit_background
from coevoad.adaptation.defect_heads import DefectHeadFitter, locate_defect
from coevoad.adaptation.duplicates import merge_samples
from coevoad.adaptation.image_limits import fit_blank_limits, fit_image_limits, merge_image_limits
from coevoad.adaptation.mark_fitting import add_marks, locate_mark
from coevoad.adaptation.perturbation import encode_perturbed_copy
from coevoad.adaptation.pseudo_labels import compute_mutual_scores, rank_samples
from coevoad.adaptation.sample_storage import restore_samples, serialize_samples
from coevoad.adaptation.samples import SupportSample, filter_by_label, filter_encoded
from coevoad.adaptation.state_fitting import fit_few_shot_state
from coevoad.adaptation.support_set import SupportSet
from coevoad.adaptation.thresholds import (
    DEFAULT_FALSE_REJECT,
    DEFAULT_MISSED,
    UNLABELED_FALSE_REJECT,
    calibrate_thresholds,
    find_outliers,
)
from coevoad.errors import CoevoadError
from coevoad.inference.encoded_image import EncodedImage
from coevoad.inference.predictor import Predictor, read_score
from coevoad.inference.quality_checks import find_quality_error
from coevoad.model.config import Adaptation
from coevoad.model.model import Model
from coevoad.progress import track_progress
from coevoad.scorers.few_shot import FewShotScorer
from coevoad.scorers.few_shot_state import FewShotState
from coevoad.scorers.score_stats import compute_logits

# Of unlabeled images, this fraction with the lowest scores is taken as normal. It is selected this many times.
_PSEUDO_NORMAL_FRACTION, _SELECTION_ROUNDS = 0.3, 2
_MAX_PERTURBED_COUNT = 32  # More references show the variation of the pose themselves.
_MAX_CROP_COUNT = 16  # The references whose crops give the mean normal one.
logger = logging.getLogger(__name__)


class FewShotAdapter:
    """A model's stored samples and new ones. The few-shot state is fitted once, so adapting again is quick.

    Each `predictor` has a model that `SupportSet.prepare_model` returned.

    Attributes:
        held_out_scores: By display name, after `adapt_model`.
        outliers: The display names of normal samples that were excluded, after `adapt_model`.
    """

    def __init__(self, predictor: Predictor, support_set: SupportSet, new_samples: Sequence[SupportSample]) -> None:
        model, self._is_unlabeled = predictor.model, support_set.is_unlabeled
        self._earlier = None if support_set.reset else model.config.adaptation
        self._earlier_limits, self._scorer = model.config.image_limits, cast(FewShotScorer, model.scorer)
        stored_samples = restore_samples(model) if self._earlier else []
        samples = merge_samples(stored_samples, new_samples, self._scorer.config.descriptors)
        normal = filter_by_label(samples, "good")
        # Without a plain normal image, nothing shows what is a mark.
        self._normal = [sample for sample in normal if not sample.record.defect_class] or [
            replace(sample, record=sample.record.replace_fields(defect_class=None)) for sample in filter_encoded(normal)
        ]
        is_plain = [not sample.record.defect_class for sample in normal]
        self._accepted = [sample for sample in normal if sample.record.defect_class and any(is_plain)]
        if not (images := [sample.get_image() for sample in filter_encoded(self._normal)]):
            raise CoevoadError(
                f"none of the model's {len(self._normal)} good images has stored features: "
                "give at least one new good image too"
            )
        unadapted = model.with_config(image_limits=fit_blank_limits(model, images))
        for sample in filter_encoded([*self._normal, *self._accepted]):
            if error := find_quality_error(unadapted, sample.get_image()):
                raise CoevoadError(f"{sample.display_name}: {error}")
        self._anomalous = [
            sample for sample in filter_by_label(samples, "bad") if _passes_quality_checks(unadapted, sample)
        ]
        self.held_out_scores: dict[str, float | None] = {}
        self.outliers: list[str] = []
        self._references: list[SupportSample] = []
        self._state: FewShotState | None = None

    def adapt_model(
        self, predictor: Predictor, name: str, false_reject: float | None = None, missed: float | None = None
    ) -> Model:
        """Return the predictor's model, adapted. A rate that is None keeps its earlier value, or takes the default."""
        base = replace(predictor.model, few_shot_state=None, sample_tensors={}).with_config(name=name)
        if self._state is None:
            self._state = (
                self._fit_unlabeled(predictor, base) if self._is_unlabeled else self._fit_normal(predictor, base)
            )
        model, held_out_states = self._fit_defect_heads(predictor, replace(base, few_shot_state=self._state))
        perturbed_images = [sample.perturbed_image for sample in self._references if sample.perturbed_image]
        perturbed_scores = _score_images(predictor, model, perturbed_images)
        model = self._fit_prompt_terms(predictor, model, perturbed_scores)
        samples, anomalous_scores = self._score_samples(predictor, model, held_out_states, perturbed_scores)
        self.held_out_scores = {sample.display_name: sample.score for sample in samples}
        normal_scores = sorted(sample.score for sample in filter_by_label(samples, "good") if sample.score is not None)
        default_rate = UNLABELED_FALSE_REJECT if self._is_unlabeled else DEFAULT_FALSE_REJECT
        adaptation = Adaptation(
            image_count=len(self._normal),
            is_unlabeled=self._is_unlabeled,
            false_reject=self._earlier.false_reject if self._earlier else default_rate,
            missed=self._earlier.missed if self._earlier else DEFAULT_MISSED,
            normal_scores=normal_scores,
            anomalous_scores=anomalous_scores,
            perturbed_scores=[] if self._is_unlabeled else sorted(perturbed_scores),
            samples=[] if self._is_unlabeled else [sample.record for sample in samples],
            scored_under=model.get_conditions(),
        )
        images = [sample.get_image() for sample in filter_encoded(self._normal)]
        limits = fit_image_limits(model, images)
        if self._earlier_limits and len(images) < len(self._normal):
            limits = merge_image_limits(limits, self._earlier_limits)
        if not self._is_unlabeled:
            model = replace(model, sample_tensors=serialize_samples(predictor.with_model(model).anomaly_model, samples))
        return calibrate_thresholds(model.with_config(adaptation=adaptation, image_limits=limits), false_reject, missed)

    def _fit_unlabeled(self, predictor: Predictor, base: Model) -> FewShotState:
        """The images with the lowest scores become references."""
        scores, count = compute_mutual_scores(self._normal, self._scorer), len(self._normal)
        for round_number in range(1, _SELECTION_ROUNDS + 1):
            lowest = rank_samples(self._normal, scores)[: max(round(_PSEUDO_NORMAL_FRACTION * count), 2)]
            state = self._fit_references(predictor, [self._normal[index] for index in lowest])
            if round_number < _SELECTION_ROUNDS:
                images = [sample.get_image() for sample in self._normal]
                scores = _score_images(predictor, replace(base, few_shot_state=state), images)
        return state

    def _fit_normal(self, predictor: Predictor, base: Model) -> FewShotState:
        """All normal images but the outliers become references, and so do acceptable ones that show no mark."""
        state, candidates = self._fit_references(predictor, self._normal), filter_encoded(self._normal)
        images = [sample.get_image() for sample in candidates]
        outliers = [
            candidates[index]
            for index in find_outliers(_score_images(predictor, replace(base, few_shot_state=state), images))
            if not candidates[index].record.force_include
        ]
        self.outliers = [sample.display_name for sample in outliers]
        for name in self.outliers:
            logger.warning("Left out, as it looks defective: %s. If it is good, add it with --keep-odd.", name)
        if outliers:
            self._normal = [sample for sample in self._normal if sample not in outliers]
            state = self._fit_references(predictor, self._normal)
        located = [locate_mark(sample, self._scorer, state) for sample in self._accepted]
        self._accepted = [sample for sample in located if sample.mark_residuals is not None]
        if unmarked := [sample for sample in located if sample.mark_residuals is None]:
            state = self._fit_references(predictor, [*self._normal, *unmarked])
        self._normal = self._references
        if len(encoded := filter_encoded(self._normal)) == len(self._normal):
            state = fit_background(state, [sample.get_image() for sample in encoded])
        return add_marks(state, self._accepted)

    def _fit_references(self, predictor: Predictor, samples: Sequence[SupportSample]) -> FewShotState:
        self._references = list(samples)
        free_count = max(_MAX_PERTURBED_COUNT - sum(bool(sample.perturbed_image) for sample in samples), 0)
        indices = [
            index for index, sample in enumerate(samples) if sample.encoded_image and sample.get_image().crop_source
        ][:free_count]
        for index in track_progress(indices, "Varying the pose"):
            copy = encode_perturbed_copy(predictor.anomaly_model, samples[index].get_image())
            self._references[index] = replace(samples[index], perturbed_image=copy)
        return fit_few_shot_state(self._references, self._scorer)

    def _fit_defect_heads(self, predictor: Predictor, model: Model) -> tuple[Model, list[FewShotState]]:
        """Return the model with its defect heads, and for each anomalous sample the state that holds it out."""
        if not self._anomalous:
            return model, []
        assert self._state is not None
        anomaly_model = predictor.with_model(model).anomaly_model
        self._anomalous = [locate_defect(anomaly_model, sample) for sample in self._anomalous]
        fitter = DefectHeadFitter(self._anomalous, self._references)
        held_out_states = [fitter.add_heads(self._state, index) for index in range(len(self._anomalous))]
        return replace(model, few_shot_state=fitter.add_heads(self._state)), held_out_states

    def _fit_prompt_terms(self, predictor: Predictor, model: Model, perturbed_scores: Sequence[float]) -> Model:
        """Set the part's mean embeddings, and put the prompt gate at the default review threshold."""
        images = [sample.get_image() for sample in filter_encoded(self._references)]
        means = {"mean_embedding": torch.stack([self._scorer.embed_image(image.outputs) for image in images]).mean(0)}
        if model.config.scorer.crops is None:
            return replace(model, scorer_weights=model.scorer_weights | means)
        logits = compute_logits([*_score_images(predictor, model, images), *perturbed_scores])
        gate = self._scorer.config.temperature * float(np.quantile(logits, 1 - DEFAULT_FALSE_REJECT))
        anomaly_model, images = predictor.with_model(model).anomaly_model, images[:_MAX_CROP_COUNT]
        cropped = anomaly_model.add_crops(images, [*map(anomaly_model.apply_few_shot_terms, images)])
        crops = [outputs.crop_embedding[outputs.crop_mask.flatten(1).any(1)].mean(0).cpu() for outputs in cropped]
        means["mean_crop_embedding"] = torch.stack(crops).mean(0)
        model = model.with_config(scorer=model.config.scorer.replace_fields(prompt_gate=gate))
        return replace(model, scorer_weights=model.scorer_weights | means)

    def _score_samples(
        self, predictor: Predictor, model: Model, held_out_states: Sequence[FewShotState], perturbed_scores: list[float]
    ) -> tuple[list[SupportSample], list[float]]:
        """Return all samples with their held-out scores, and the anomalous scores from which thresholds are set.

        The raw score of a wrong color is 1. Where the other terms detect that sample too, their score shows the gap.
        """
        encoded = filter_encoded(self._normal)
        normal_scores = _score_images(predictor, model, [sample.get_image() for sample in encoded])
        # A single reference has no other to be compared with, so its perturbed copy stands in for a new part.
        scores = dict(zip(encoded, (len(self._normal) == 1 and perturbed_scores) or normal_scores, strict=True))
        pair, anomalous_scores = predictor.with_model(model).route_rules().pair, []
        for sample, state in zip(self._anomalous, held_out_states, strict=True):
            if sample.encoded_image:
                held_out = predictor.with_model(replace(model, few_shot_state=state))
                scored = held_out.score_sample(sample.encoded_image, pair)
                score, scores[sample] = read_score(scored.score), read_score(scored.raw_score)
                anomalous_scores.append(score if score > max(normal_scores) else scores[sample])
        samples = [*self._normal, *self._accepted, *self._anomalous]
        return [replace(sample, score=scores.get(sample)) for sample in samples], sorted(anomalous_scores)


def _score_images(predictor: Predictor, model: Model, images: Sequence[EncodedImage]) -> list[float]:
    predictor = predictor.with_model(model)
    pair = predictor.route_rules().pair
    return [read_score(predictor.score_sample(image, pair).score) for image in images]


def _passes_quality_checks(model: Model, sample: SupportSample) -> bool:
    if error := sample.encoded_image and find_quality_error(model, sample.encoded_image):
        logger.warning("Not learnt, as such a frame is refused anyway: %s: %s", sample.display_name, error)
    return not error
