"""Extracts an image's regions from its map, each with its class and the sentence that decided it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.inference.components import ConnectedComponent, find_components
from coevoad.inference.encoded_image import EncodedImage
from coevoad.inference.region_classifier import RegionClassification, mask_accepted_patches
from coevoad.inference.results import Region
from coevoad.scorers.map_ops import apply_linear_heads
from coevoad.scorers.outputs import ViewOutputs

_COLOR_CLASS, _COLOR_SENTENCE = "wrong color", "the color differs from that of the good images"
_MIN_WRONG_COLOR_FRACTION = 0.5  # Of a region, for it to take that class.


@dataclass(frozen=True)
class RegionExtractor:
    """`outputs` are those of `image` after the few-shot terms, with no accepted region removed.

    `classifications` is None for a scorer that takes no crops. `abnormal_rule` is the sentence of any region that no
    class's sentence has decided.
    """

    model: AnomalyModel
    image: EncodedImage
    outputs: ViewOutputs
    classifications: Sequence[RegionClassification] | None
    abnormal_rule: str

    def extract_defects(self, anomaly_map: np.ndarray, threshold: float) -> list[Region]:
        components = find_components(anomaly_map, threshold, self.image.grid.size)
        if self.classifications is None:
            regions = self._name_by_class_logits(components)
        else:
            defects = [classification for classification in self.classifications if not classification.is_accepted]
            regions = [self._name_by_crop(component, defects, is_accepted=False) for component in components]
        lists = self.model.model.rules.get_defect_classes(self.model.model.resolve_part_name())
        if self.outputs.wrong_color_mask.any() and not lists:
            (color_map,) = self.image.grid.merge_maps(self.outputs.wrong_color_mask.float()).cpu().numpy()
            for index, component in enumerate(components):
                if component.select_class({_COLOR_CLASS: color_map})[1] > _MIN_WRONG_COLOR_FRACTION:
                    regions[index] = replace(regions[index], defect=_COLOR_CLASS, sentence=_COLOR_SENTENCE)
        similarity_maps = self._compute_example_similarities()
        for index, component in enumerate(components if similarity_maps else []):
            class_name, similarity = component.select_class(similarity_maps)
            if similarity >= self.model.config.regions.min_example_similarity:
                regions[index] = replace(regions[index], defect=class_name, sentence=self.abnormal_rule)
        return regions

    def extract_accepted(self) -> list[Region]:
        accepted = [item for item in self.classifications or [] if item.is_accepted and item.region.patch_mask.any()]
        if not accepted:
            return []
        components = self._find_masked_components(
            self.outputs.patch_logits, mask_accepted_patches(accepted, self.outputs)
        )
        return [self._name_by_crop(component, accepted, is_accepted=True) for component in components]

    def extract_accepted_examples(self) -> list[Region]:
        """Return the regions that match examples of acceptable marks."""
        accepted_logits, adaptation = self.outputs.accepted_logits, self.model.config.adaptation
        if not (adaptation and accepted_logits.any()):
            return []
        discount, names = accepted_logits.sum(1, keepdim=True), adaptation.accepted_classes
        logits = self.outputs.patch_logits + discount
        # A patch counts as accepted if it has lost more than it keeps above the median.
        is_accepted = 2 * discount > (logits - logits.median()).clamp(min=0)
        example_maps = self.image.grid.merge_maps(accepted_logits).cpu().numpy()
        class_maps = {name: example_maps[[name == other for other in names]].sum(0) for name in names}
        components = self._find_masked_components(logits, is_accepted) if is_accepted.any() else []
        classes = [component.select_class(class_maps)[0] for component in components]
        return [
            self._create_region(component, name, f"like the acceptable examples of {name}", accepted=True)
            for component, name in zip(components, classes, strict=True)
        ]

    def _find_masked_components(self, logits: Tensor, patch_mask: Tensor) -> list[ConnectedComponent]:
        scorer, logits = self.model.scorer, logits.masked_fill(~patch_mask, float(logits.min()))
        maps = scorer.render_maps(logits, self.outputs, self.model.get_valid_mask(self.image), scorer.map_size)
        (anomaly_map,) = self.image.grid.merge_maps(maps).cpu().numpy()
        threshold = self.model.config.compute_region_threshold(float(anomaly_map.max()))
        return find_components(anomaly_map, threshold, self.image.grid.size)

    def _name_by_class_logits(self, components: Sequence[ConnectedComponent]) -> list[Region]:
        names = self.model.config.scorer.defect_classes
        if not names:
            return [self._create_region(component, None) for component in components]
        class_maps = dict(zip(names, self.image.grid.merge_maps(self.outputs.class_logits).cpu().numpy(), strict=True))
        return [self._create_region(component, component.select_class(class_maps)[0]) for component in components]

    def _name_by_crop(
        self, component: ConnectedComponent, classifications: Sequence[RegionClassification], is_accepted: bool
    ) -> Region:
        index = component.select_crop([item.crop_box for item in classifications], self.image.grid.size)
        if index is None and not is_accepted:
            return self._create_region(component, None)
        classification = classifications[index or 0]
        return self._create_region(component, classification.class_name, classification.sentence, is_accepted)

    def _create_region(
        self, component: ConnectedComponent, class_name: str | None, sentence: str | None = None, accepted: bool = False
    ) -> Region:
        sentence = sentence or self.abnormal_rule
        return Region(component.box, component.area, component.score, class_name, sentence, accepted)

    def _compute_example_similarities(self) -> dict[str, np.ndarray]:
        """Return, for each class of the anomalous samples, a map of the similarity with the nearest of them."""
        state, adaptation = self.model.few_shot_state, self.model.config.adaptation
        if not (state and adaptation and state.defect_class_heads is not None):
            return {}
        embeddings, maps = self.image.get_descriptors().embeddings.to(self.model.device), {}
        for class_name in dict.fromkeys(filter(None, adaptation.defect_classes)):
            heads = state.defect_class_heads[[name == class_name for name in adaptation.defect_classes]]
            planes = apply_linear_heads(embeddings, heads).amax(1, keepdim=True)
            (maps[class_name],) = self.image.grid.merge_maps(planes).cpu().numpy()
        return maps
