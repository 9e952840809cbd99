"""Trains the prompt bank in the paper's two phases: the prompts and projections first, and then the image head."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from coevoad import metrics
from coevoad.datasets.training_samples import TrainingSample
from coevoad.encoders.config import EncoderConfig
from coevoad.encoders.hardware import get_compute_dtype, get_device
from coevoad.encoders.loading import get_modality_config, load_config
from coevoad.encoders.text import TextEncoder
from coevoad.io.masks import resize_mask
from coevoad.progress import track_progress
from coevoad.rules.rule import DEFAULT_NAME, ROLES, Role
from coevoad.scorers.outputs import ViewOutputs
from coevoad.scorers.prompt_bank import PromptBankConfig
from coevoad.seeding import create_rng
from coevoad.training.checkpoint import Checkpoint
from coevoad.training.losses import compute_classification_loss, compute_diversity_loss, compute_segmentation_loss
from coevoad.training.prompt_bank_data import PromptBankData
from coevoad.training.settings import PromptBankSettings
from coevoad.training.source import iterate_features
from coevoad.training.trainer import Trainer, TrainingInputs, TrainingResult

_ADAM_BETAS = (0.5, 0.999)
_WARMUP_FRACTION = 0.1
# In this fraction of the steps, the abnormal prompt is also trained with `DEFAULT_NAME` as its class name.
_GENERIC_NAME_PROBABILITY, _GENERIC_NAME_LOSS_WEIGHT = 0.2, 0.1
logger = logging.getLogger(__name__)


@dataclass
class _TrainingState:
    """`phase` is 3 once the second phase has stopped early. `best_ap` is the current phase's best validation AP."""

    epoch: int = 0
    phase: int = 1
    best_ap: float = -1.0
    best_phase: int = 1
    epochs_without_improvement: int = 0


class PromptBankTrainer(Trainer):
    """The scorer, the text encoder and every batch are on the compute device."""

    def __init__(self, inputs: TrainingInputs, settings: PromptBankSettings) -> None:
        self._extractor, self._settings, self._seed = inputs.extractor, settings, inputs.seed
        self._device, self._class_names = get_device(), inputs.source.class_names
        self._text_encoder = TextEncoder(inputs.text_backbone).to(self._device)
        config = _create_scorer_config(inputs.extractor.configs[0])
        with torch.random.fork_rng(devices=[]):  # Weights are initialized on the CPU, the same for every device.
            torch.default_generator.manual_seed(inputs.seed)
            self._scorer = config.create_scorer().to(self._device)
        self._data = PromptBankData(inputs.source, config.map_size, settings, inputs.seed)
        self._map_size = settings.loss_side or config.map_size

    def list_cached_samples(self) -> list[TrainingSample]:
        return self._data.list_cached_samples(self._settings.epochs)

    def fit_scorer(self, checkpoint: Checkpoint) -> TrainingResult:
        scorer, state = self._scorer, _TrainingState()
        optimizer, best_weights = self._create_optimizer(1), self._copy_weights()
        if step := checkpoint.read_step("epoch"):
            state = _TrainingState(**step.metadata)
            optimizer, best_weights = self._restore_snapshot(state.phase, step.tensors)
        while state.epoch < self._settings.epochs and state.phase < 3:
            scorer.phase = 1 if state.phase == 1 else 2
            loss = self._train_epoch(state.epoch, optimizer)
            pixel_ap, image_ap = self._validate_scorer()
            monitored_ap = pixel_ap if state.phase == 1 else image_ap
            state.epoch += 1
            logger.info("epoch %d, phase %d: loss %.3f, held-out AP %.3f", state.epoch, state.phase, loss, monitored_ap)
            if monitored_ap >= state.best_ap:
                best_weights = self._copy_weights()
                state = replace(state, best_ap=monitored_ap, best_phase=state.phase, epochs_without_improvement=0)
            else:
                state.epochs_without_improvement += 1
            if state.epochs_without_improvement == self._settings.patience:
                scorer.load_state_dict(best_weights)
                state = replace(state, phase=state.phase + 1, best_ap=-1.0, epochs_without_improvement=0)
                optimizer = self._create_optimizer(2)
            checkpoint.write_step("epoch", asdict(state), self._create_snapshot(optimizer, best_weights))
        scorer.load_state_dict(best_weights)
        scorer.phase = 1 if state.best_phase == 1 else 2  # If phase 2 never ran, its untrained head is not used.
        self._validate_scorer(update_source_range=True)
        weights = {name: tensor.cpu() for name, tensor in scorer.state_dict().items()}
        config = scorer.config.replace_fields(phase=scorer.phase)
        return TrainingResult(config, weights, list(self._data.validation_samples))

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._scorer.state_dict().items()}

    def _create_snapshot(self, optimizer: torch.optim.Adam, best_weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return all tensors of the run as GROUP/NAME. The optimizer's groups are its parameter indices."""
        groups = {"current": self._scorer.state_dict(), "best": best_weights} | optimizer.state_dict()["state"]
        return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}

    def _restore_snapshot(self, phase: int, snapshot: dict[str, Tensor]) -> tuple[torch.optim.Adam, dict[str, Tensor]]:
        """Load the current weights, and return the optimizer and the best weights."""
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in snapshot.items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = tensor
        self._scorer.load_state_dict(groups.pop("current"))
        best_weights, optimizer = groups.pop("best"), self._create_optimizer(phase)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {int(index): groups[index] for index in groups}})
        return optimizer, best_weights

    def _create_optimizer(self, phase: int) -> torch.optim.Adam:
        scorer, settings = self._scorer, self._settings
        groups = [([*scorer.classifier.parameters(), *scorer.fusion.parameters()], settings.linear_rate)]
        if phase == 1:
            linear_layers = scorer.projections, scorer.query, scorer.classifier
            groups = [
                ([scorer.context, scorer.state], settings.prompt_rate),
                ([scorer.pixel_temperature, scorer.image_temperature], settings.temperature_rate),
                ([parameter for layer in linear_layers for parameter in layer.parameters()], settings.linear_rate),
            ]
        param_groups = [{"params": parameters, "lr": lr, "peak_lr": lr} for parameters, lr in groups]
        return torch.optim.Adam(param_groups, betas=_ADAM_BETAS)

    def _train_epoch(self, epoch: int, optimizer: torch.optim.Adam) -> float:
        """Return the mean loss."""
        rng, batch_size, losses = create_rng(self._seed, "epoch", epoch), self._settings.batch, []
        order = rng.permutation(len(self._data.training_samples)).tolist()
        batches = list(batched(order, batch_size, strict=False))
        for step, indices in enumerate(track_progress(batches, f"Epoch {epoch + 1}"), epoch * len(batches)):
            if self._scorer.phase == 1:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * _compute_lr_factor(step, len(batches) * self._settings.epochs)
            samples = [self._data.create_augmented_sample(index, epoch) for index in indices]
            loss = self._compute_loss(samples, step, rng.random() < _GENERIC_NAME_PROBABILITY)
            self._scorer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return float(np.mean(losses))

    def _embed_prompts(self, class_names: Sequence[str], role: Role) -> Tensor:
        """Return (B, slots, C). Each distinct class name passes through the text encoder only once."""
        distinct_names, prefixes = list(dict.fromkeys(class_names)), self._scorer.get_prompt_prefixes(role)
        phrases = [name for name in distinct_names for _ in prefixes]
        with self._create_autocast(), torch.set_grad_enabled(torch.is_grad_enabled() and self._scorer.phase == 1):
            embeddings = self._text_encoder.encode_phrases(phrases, list(prefixes) * len(distinct_names))
        rows = [distinct_names.index(name) for name in class_names]
        return embeddings.float().unflatten(0, (len(distinct_names), -1))[rows]

    def _compute_loss(self, samples: Sequence[TrainingSample], step: int, use_generic_name: bool) -> Tensor:
        """Each `step` trains one prompt slot, in turn."""
        scorer, slot = self._scorer, [step % self._scorer.config.slot_count]
        images, gt_masks = zip(*(sample.load() for sample in samples), strict=True)
        pixels = torch.from_numpy(np.stack(images))
        features = self._extractor.extract_features(pixels, store=self._data.cached_variant_count > 0)
        labels = torch.tensor([[float(sample.is_anomalous)] for sample in samples], device=self._device)
        class_names = [self._class_names[sample.category_name] for sample in samples]
        normal, abnormal = (self._embed_prompts(class_names, role) for role in ROLES)
        outputs = ViewOutputs.create(scorer.embed_images(features))

        def compute_image_loss(normal: Tensor, abnormal: Tensor) -> Tensor:
            abnormal_logits = scorer.compute_image_logits(outputs, abnormal[:, slot])
            normal_logits = scorer.compute_image_logits(outputs, normal[:, slot])
            return compute_classification_loss(abnormal_logits - normal_logits, labels)

        loss = compute_image_loss(normal, abnormal)
        if scorer.phase == 2:
            return loss
        with self._create_autocast():
            patch_embeddings = scorer.embed_patches(features)
        outputs = replace(outputs, patch_embeddings=patch_embeddings.float())
        abnormal_logits = scorer.compute_pixel_logits(outputs, abnormal[:, slot])
        logit_difference = abnormal_logits - scorer.compute_pixel_logits(outputs, normal[:, slot])
        targets = torch.from_numpy(np.stack([*map(self._resize_gt_mask, gt_masks)])[:, None]).to(logit_difference)
        has_mask = [sample.has_mask for sample in samples]
        upsampled_logits = scorer.upsample_logits(logit_difference[has_mask], self._map_size)
        loss = loss + compute_segmentation_loss(upsampled_logits, targets[has_mask])
        loss = loss + compute_diversity_loss(normal, abnormal)
        if use_generic_name:
            generic_abnormal = self._embed_prompts([DEFAULT_NAME] * len(samples), "abnormal")
            loss = loss + _GENERIC_NAME_LOSS_WEIGHT * compute_image_loss(normal.detach(), generic_abnormal)
        return loss

    def _resize_gt_mask(self, gt_mask: np.ndarray) -> np.ndarray:
        return resize_mask(gt_mask > 0, self._map_size, self._map_size)

    def _score_validation_samples(self, category: str) -> Iterator[tuple[float, float, np.ndarray, np.ndarray]]:
        """Yield each sample's image score, map peak, unsmoothed map and mask, before `source_range` is applied."""
        scorer = self._scorer
        prompts = [self._embed_prompts([self._class_names[category]], role)[0] for role in ROLES]
        for _, features, gt_mask in iterate_features(self._extractor, self._data.validation_samples[category]):
            outputs = ViewOutputs.create(scorer.embed_images(features), patch_embeddings=scorer.embed_patches(features))
            normal, abnormal = (scorer.apply_prompt(outputs, prompt) for prompt in prompts)
            pooled_logits = scorer.pool_patches(outputs, None)
            score = scorer.compute_image_scores(pooled_logits, abnormal.image_logits - normal.image_logits)
            maps, peak = scorer.compute_raw_maps(abnormal.pixel_logits - normal.pixel_logits, None, self._map_size)
            yield score.item(), peak.item(), maps[0, 0].cpu().numpy(), self._resize_gt_mask(gt_mask)

    @torch.no_grad()
    def _validate_scorer(self, update_source_range: bool = False) -> tuple[float, float]:
        """Return the mean pixel AP and the mean image AP over the held-out categories."""
        pixel_aps, image_aps, scores_and_peaks = [], [], []
        for category, samples in self._data.validation_samples.items():
            if samples:
                scores, peaks, anomaly_maps, gt_masks = zip(*self._score_validation_samples(category), strict=True)
                pixel_aps.append(metrics.pixel_metrics(anomaly_maps, gt_masks, pro=False).ap)
                image_aps.append(metrics.compute_image_metrics(scores, [sample.is_anomalous for sample in samples]).ap)
                scores_and_peaks += list(zip(scores, peaks, strict=True))
        if update_source_range and scores_and_peaks:
            self._scorer.source_range.copy_(torch.stack(torch.tensor(scores_and_peaks).aminmax(dim=0), 1))
        return metrics.compute_defined_mean(pixel_aps) or 0.0, metrics.compute_defined_mean(image_aps) or 0.0

    def _create_autocast(self) -> torch.autocast:
        """Gradients underflow in float16, so mixed precision is used only with bfloat16."""
        is_enabled = get_compute_dtype(self._settings.precision) == torch.bfloat16
        return torch.autocast(self._device.type, torch.bfloat16, enabled=is_enabled)


def _create_scorer_config(encoder: EncoderConfig) -> PromptBankConfig:
    config = load_config(encoder.backbone)
    vision_config, text_config = get_modality_config(config, "image"), get_modality_config(config, "text")
    return PromptBankConfig(
        map_size=encoder.size,
        layer_count=len(encoder.layers),
        patch_dim=vision_config["hidden_size"],
        token_dim=text_config["hidden_size"],
        projection_dim=config.get("projection_dim") or vision_config["hidden_size"],
    )


def _compute_lr_factor(step: int, step_count: int) -> float:
    """Return a linear warm-up over `_WARMUP_FRACTION` of `step_count`, followed by a cosine decay."""
    decay_angle = math.pi * max(step / step_count - _WARMUP_FRACTION, 0) / (1 - _WARMUP_FRACTION)
    return min((step + 1) / (_WARMUP_FRACTION * step_count), (1 + math.cos(decay_angle)) / 2)
