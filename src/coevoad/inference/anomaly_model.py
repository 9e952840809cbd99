"""The one definition of inference. `detect`, `evaluate`, the rule search, the page and the ONNX export all run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, count
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from coevoad.encoders.features import Features
from coevoad.inference.background import mask_background, match_background
from coevoad.inference.encoded_image import CropSource, EncodedImage
from coevoad.inference.quality_checks import run_quality_checks
from coevoad.model.model import Model
from coevoad.preprocessing.batching import list_chunks
from coevoad.preprocessing.resize import get_size_tensor
from coevoad.preprocessing.tiling import TileGrid
from coevoad.preprocessing.views import ImageViews, compute_crop_boxes, extract_crop, extract_views
from coevoad.scorers.descriptors import PatchDescriptors, compute_fingerprints
from coevoad.scorers.outputs import ViewOutputs
from coevoad.scorers.proposals import RegionProposals, mask_proposal_logits, propose_regions
from coevoad.scorers.score_stats import merge_view_scores

SCORE_ONLY_MAP_SIZE = 16  # For calls that discard the map.


class Encoders(Protocol):
    """The frozen image encoders, the only step with several backends. `pixels` is (B, S, S, 3) uint8."""

    @property
    def batch_size(self) -> int: ...

    def extract_features(self, pixels: Tensor) -> Features: ...

    def embed_images(self, pixels: Tensor) -> Tensor:
        """Return only the (B, C) embeddings, for which only the last encoder runs."""


@dataclass(frozen=True)
class PromptEmbeddings:
    """Each is (slots, C). `unlisted_abnormal` is `abnormal` without a defect list that no calibration has seen."""

    normal: Tensor
    abnormal: Tensor
    unlisted_abnormal: Tensor | None = None


@dataclass(frozen=True)
class ImageScore:
    """A scalar `score`, and an (h, w) `anomaly_map` in the image's proportions. Both are from 0 to 1.

    `raw_score` is the higher of `score` and the score under `PromptEmbeddings.unlisted_abnormal`. It is 1 if the
    scalar `has_wrong_color` is True, so that no threshold passes the image.
    """

    score: Tensor
    anomaly_map: Tensor
    raw_score: Tensor
    has_wrong_color: Tensor


class AnomalyModel(nn.Module):
    """Scores batches of images of any sizes. Tensors stay on `device`, and an image's score never depends on another's.

    `forward` runs every step. They are also public, so that an image that is encoded once can be scored many times.
    With `held_out_category`, it uses the scorer that was not trained on that source category.
    """

    def __init__(
        self, model: Model, encoders: Encoders, device: torch.device, held_out_category: str | None = None
    ) -> None:
        super().__init__()
        self.model, self.config, self.encoders, self.device = model, model.config, encoders, device
        scorer = model.scorer if device.type == "cpu" else model.create_scorer().to(device)
        self.scorer = scorer.hold_out_category(held_out_category) if held_out_category else scorer
        self.few_shot_state = model.few_shot_state and model.few_shot_state.to(device)

    def forward(
        self, images: Sequence[Tensor], grids: Sequence[TileGrid], prompts: PromptEmbeddings
    ) -> list[tuple[ImageScore, dict[str, Tensor]]]:
        """Return the score and the quality checks of each (H, W, 3) uint8 image."""
        views = [self.preprocess_image(image, grid) for image, grid in zip(images, grids, strict=True)]
        encoded_images = [*map(self.mask_background, self.encode_views(views))]
        checks = [run_quality_checks(self.model, encoded_image) for encoded_image in encoded_images]
        return list(zip(self.score_images(encoded_images, prompts), checks, strict=True))

    def preprocess_image(self, image: Tensor, grid: TileGrid) -> ImageViews:
        return extract_views(image.to(self.device), grid, self.config.imaging, self.model.ignore_mask)

    def encode_views(self, images: Sequence[ImageViews], as_samples: bool = False) -> list[EncodedImage]:
        """An adapted model always computes descriptors. Features exist for only one encoder batch at a time.

        Background tiles skip the encoder, except with `as_samples`: another few-shot state may score those images.
        """
        descriptor_config = self.config.scorer.descriptors if as_samples or self.few_shot_state else None
        skipped = [frozenset[int]() if as_samples else self._find_skipped_views(views) for views in images]
        pixels, outputs, embeddings = _concatenate([*map(_select_views, images, skipped, strict=True)]), [], []
        for rows in list_chunks(len(pixels), self.encoders.batch_size):
            features = self.encoders.extract_features(pixels[rows])
            outputs.append(self.scorer.encode_views(features, pixels[rows], self.config.imaging.edges))
            embeddings += [self.scorer.compute_descriptors(features)] if descriptor_config else []
        view_counts = [views.grid.view_count - len(indices) for views, indices in zip(images, skipped, strict=True)]
        descriptors: list[PatchDescriptors | None] = [None] * len(images)
        if descriptor_config:
            all_embeddings = _concatenate(embeddings)
            colors = self.scorer.compute_patch_colors(pixels, int(all_embeddings.shape[1]))
            columns = all_embeddings, compute_fingerprints(pixels, descriptor_config), colors
            split_columns = (column.split(view_counts) for column in columns if column is not None)
            descriptors = [*map(PatchDescriptors, *split_columns, strict=True)]
        image_outputs = ViewOutputs.concatenate(outputs).split_rows(view_counts)
        return [*map(_create_encoded_image, images, image_outputs, descriptors, skipped, strict=True)]

    def _find_skipped_views(self, views: ImageViews) -> frozenset[int]:
        """A trace can't branch on a tensor's value, so an export encodes the background too, and then ignores it."""
        if torch.compiler.is_exporting():
            return frozenset()
        is_background = match_background(views.pixels, views.grid, self.few_shot_state)
        return frozenset([] if is_background is None else is_background.nonzero().flatten().tolist())

    def mask_background(self, image: EncodedImage) -> EncodedImage:
        """Apply it to an image before any step that scores it."""
        return mask_background(image, self.few_shot_state)

    def apply_few_shot_terms(self, image: EncodedImage) -> ViewOutputs:
        """Return the image's outputs on this device. A zero-shot model leaves them unchanged."""
        outputs = image.outputs.to(self.device)
        if self.few_shot_state is None:
            return outputs
        descriptors = image.get_descriptors().to(self.device)
        return self.scorer.apply_few_shot_terms(outputs, descriptors, self.few_shot_state, self.get_valid_mask(image))

    def get_valid_mask(self, image: EncodedImage) -> Tensor | None:
        return None if image.valid_mask is None else image.valid_mask.to(self.device)

    def score_images(
        self,
        images: Sequence[EncodedImage],
        prompts: PromptEmbeddings,
        outputs: Sequence[ViewOutputs] | None = None,
        map_size: int | None = None,
    ) -> list[ImageScore]:
        """`outputs` replaces the results of `apply_few_shot_terms`, and `map_size` the size of a view's map."""
        outputs = outputs or [*map(self.apply_few_shot_terms, images)]
        needs_crops = [*map(self.scorer.needs_crops, outputs, map(self.get_valid_mask, images), strict=True)]
        cropped = iter(self.add_crops([*compress(images, needs_crops)], [*compress(outputs, needs_crops)]))
        batch = ViewOutputs.concatenate(
            [next(cropped) if is_cropped else plain for plain, is_cropped in zip(outputs, needs_crops, strict=True)]
        )
        valid_mask = self._concatenate_valid_masks(images)
        normal = self.scorer.apply_prompt(batch, prompts.normal.to(self.device))

        def score_prompt(prompt: Tensor, size: int | None) -> list[tuple[Tensor, Tensor]]:
            abnormal = self.scorer.apply_prompt(batch, prompt.to(self.device))
            scored = self.scorer.score_views(batch, normal, abnormal, valid_mask, size)
            scored_views = scored.split_rows([image.grid.view_count for image in images])
            return [
                (self._merge_scores(image, views.scores), views.maps)
                for image, views in zip(images, scored_views, strict=True)
            ]

        listed = score_prompt(prompts.abnormal, map_size)
        unlisted_prompt = prompts.unlisted_abnormal
        unlisted = listed if unlisted_prompt is None else score_prompt(unlisted_prompt, SCORE_ONLY_MAP_SIZE)
        return [
            _create_score(image, image_outputs, score, maps, torch.maximum(score, unlisted_score))
            for image, image_outputs, (score, maps), (unlisted_score, _) in zip(
                images, outputs, listed, unlisted, strict=True
            )
        ]

    def _concatenate_valid_masks(self, images: Sequence[EncodedImage]) -> Tensor | None:
        masks = [*map(self.get_valid_mask, images)]
        if (example := next((mask for mask in masks if mask is not None), None)) is None:
            return None
        return _concatenate(
            [
                example.new_ones(image.grid.view_count, *example.shape[1:]) if mask is None else mask
                for image, mask in zip(images, masks, strict=True)
            ]
        )

    def _merge_scores(self, image: EncodedImage, view_scores: Tensor) -> Tensor:
        scores = view_scores if image.valid_views is None else view_scores[image.valid_views]
        return merge_view_scores(scores, self.config.normal_logit_std)

    def add_crops(self, images: Sequence[EncodedImage], outputs: Sequence[ViewOutputs]) -> list[ViewOutputs]:
        """Return each image's `outputs` with the crops of its most anomalous regions, if the scorer takes crops."""
        if self.config.scorer.crops is None:
            return list(outputs)
        proposals = [*map(self.propose_regions, images, outputs, strict=True)]
        embeddings = self.encode_crops(images, proposals)
        return [*map(self._insert_crops, outputs, proposals, embeddings, strict=True)]

    def propose_regions(self, image: EncodedImage, outputs: ViewOutputs) -> RegionProposals:
        assert self.config.scorer.crops is not None
        logits = mask_proposal_logits(outputs.patch_logits, self.get_valid_mask(image))
        return propose_regions(logits, self.config.scorer.crops)

    def locate_crops(self, image: EncodedImage, proposals: RegionProposals) -> Tensor:
        """Return the (K, 4) boxes of the crops, in the image's pixels."""
        assert self.config.scorer.crops is not None and image.crop_source is not None
        view_boxes = image.crop_source.view_boxes.to(self.device).index_select(0, proposals.view_indices)
        roi, min_size = image.grid.roi and image.grid.roi.to(self.device), self.config.scorer.crops.min_size
        return compute_crop_boxes(proposals.centers, proposals.size_fraction, view_boxes, roi, min_size)

    def encode_crops(self, images: Sequence[EncodedImage], proposals: Sequence[RegionProposals]) -> list[Tensor]:
        """Return each image's (K, C) crop embeddings, of unit length. New crops of all images share batches."""
        keys, pending = [], []
        pixels: list[Tensor] = []
        for image, regions in zip(images, proposals, strict=True):
            image_keys, new_crops = self._extract_new_crops(image, regions)
            keys.append(image_keys)
            pending += [(image.crop_source, key) for key in new_crops]
            pixels += new_crops.values()
        for rows in list_chunks(len(pixels), self.encoders.batch_size):
            embeddings = normalize(self.encoders.embed_images(_concatenate(pixels[rows])))
            for (source, key), embedding in zip(pending[rows], embeddings, strict=True):
                assert source is not None
                source.embeddings[key] = embedding
        return [
            torch.stack([image.crop_source.embeddings[key] for key in image_keys])
            if image.crop_source
            else image.outputs.crop_embedding.to(self.device).index_select(0, regions.view_indices)
            for image, regions, image_keys in zip(images, proposals, keys, strict=True)
        ]

    def _extract_new_crops(
        self, image: EncodedImage, proposals: RegionProposals
    ) -> tuple[Sequence[object], dict[object, Tensor]]:
        """Return each crop's cache key, and by key the (1, S, S, 3) pixels of those that have no embedding yet."""
        if (source := image.crop_source) is None:
            return [], {}
        boxes, view_indices = self.locate_crops(image, proposals), proposals.view_indices
        keys: Sequence[object] = range(len(boxes))  # A trace can't read a tensor's values, and scores an image once.
        if not torch.compiler.is_exporting():
            keys = [*map(tuple, torch.cat([view_indices[:, None], boxes.long()], 1).tolist())]
        load_image, crops = cache(lambda: source.load_image().to(self.device)), {}
        for key, box, view_index in zip(keys, boxes, view_indices[:, None], strict=True):
            if key not in source.embeddings:
                view_box, mask = source.view_boxes.to(self.device).index_select(0, view_index)[0], source.visible_mask
                mask = None if mask is None else mask.to(self.device).index_select(0, view_index)
                crops[key] = extract_crop(load_image(), box, view_box, mask, self.config.imaging.view_size)
        return keys, crops

    def _insert_crops(self, outputs: ViewOutputs, proposals: RegionProposals, embeddings: Tensor) -> ViewOutputs:
        """Views without a proposal get the mean normal crop, which counts for nothing."""
        indices, defaults = proposals.view_indices, self.scorer.get_buffer("mean_crop_embedding")
        return replace(
            outputs,
            crop_embedding=defaults.expand_as(outputs.crop_embedding).index_copy(0, indices, embeddings),
            crop_mask=outputs.crop_mask.index_copy(0, indices, proposals.patch_masks[:, None].float()),
        )


def _create_score(
    image: EncodedImage, outputs: ViewOutputs, score: Tensor, maps: Tensor, raw_score: Tensor
) -> ImageScore:
    color_mask = outputs.wrong_color_mask
    has_wrong_color = color_mask.float().max() > 0 if color_mask.ndim > 2 else score < 0
    raw_score = torch.where(has_wrong_color, 1.0, raw_score)
    return ImageScore(score, image.grid.merge_maps(maps)[0], raw_score, has_wrong_color)


def _select_views(views: ImageViews, skipped: frozenset[int]) -> Tensor:
    return views.pixels[sorted(set(range(len(views.pixels))) - skipped)] if skipped else views.pixels


def _create_encoded_image(
    views: ImageViews, outputs: ViewOutputs, descriptors: PatchDescriptors | None, skipped: frozenset[int]
) -> EncodedImage:
    """`outputs` and `descriptors` lack the `skipped` views, which get the first view's as placeholders."""
    masks, image = views.masks, views.image
    if skipped and descriptors:
        encoded_rows = count()
        rows = [0 if index in skipped else next(encoded_rows) for index in range(len(views.pixels))]
        outputs, colors = outputs.select_rows(rows), None if descriptors.colors is None else descriptors.colors[rows]
        descriptors = PatchDescriptors(descriptors.embeddings[rows], descriptors.fingerprints[rows], colors, skipped)
    return EncodedImage(
        views.grid,
        get_size_tensor(image),
        views.stats,
        replace(outputs, is_tiled=torch.full_like(outputs.is_tiled, bool(views.grid.tiles))),
        descriptors,
        CropSource(lambda: image, views.boxes, masks.visible_mask if masks else None),
        masks.valid_mask if masks else None,
        masks.valid_views if masks else None,
        views.pixels if views.grid.tiles else None,
    )


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
