"""What a model stores of its samples, so that more can be added without the earlier images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from coevoad.adaptation.samples import PatchRows, SupportSample, filter_by_label, filter_encoded
from coevoad.inference.anomaly_model import AnomalyModel
from coevoad.inference.encoded_image import EncodedImage
from coevoad.model.model import Model, Tensors
from coevoad.preprocessing.image_stats import ImageQualityStats
from coevoad.scorers.descriptors import PatchDescriptors
from coevoad.scorers.few_shot import FewShotScorer
from coevoad.scorers.map_ops import apply_valid_mask
from coevoad.scorers.outputs import ViewOutputs

# For each label, the features of this many views are stored. Those samples are scored again when others are added.
_MAX_STORED_VIEWS = 16
_STORED_OUTPUTS = ("patch_logits", "class_logits", "crop_embedding", "guidance_image", "score_offset")
_PERTURBED = "perturbed_"


def restore_samples(model: Model) -> list[SupportSample]:
    """Return the samples that `model` was adapted to. Its memory bank numbers the references in this order."""
    adaptation, state = model.config.adaptation, model.few_shot_state
    if adaptation is None or state is None:
        return []
    tensors_by_index: defaultdict[int, Tensors] = defaultdict(dict)
    for key, tensor in model.sample_tensors.items():
        index_text, _, name = key.partition(".")
        tensors_by_index[int(index_text)][name] = tensor
    bank, layout_bank, samples = state.memory_bank, state.layout_bank, []
    unknown = torch.full((len(bank.embeddings), 3), torch.nan)
    rows = PatchRows(
        bank.restore_descriptors(),
        unknown[:, 0] if state.row_logits is None else state.row_logits,
        unknown if state.row_colors is None else state.row_colors,
    )
    for index, record in enumerate(adaptation.samples):
        tensors = tensors_by_index[index]
        fingerprints = tensors.get("fingerprints", bank.fingerprints[bank.fingerprint_image_indices == index].byte())
        perturbed = {name.removeprefix(_PERTURBED): tensors[name] for name in tensors if name.startswith(_PERTURBED)}
        sample = SupportSample(
            record,
            record.name,
            fingerprints,
            _restore_image(model, tensors, fingerprints),
            _restore_image(model, perturbed, fingerprints),
            defect_descriptor=tensors.get("defect_descriptor"),
            mark_residuals=tensors.get("mark_residuals"),
        )
        if "fingerprints" not in tensors and not sample.encoded_image:
            sample = replace(
                sample,
                rows=rows.select_rows((bank.image_indices == index).nonzero().flatten().tolist()),
                layout_cells=layout_bank.cells.permute(2, 0, 1)[layout_bank.image_indices == index]
                if layout_bank
                else None,
            )
        samples.append(sample)
    return samples


def serialize_samples(model: AnomalyModel, samples: Sequence[SupportSample]) -> Tensors:
    """`samples` have their scores under `model`, and the references come first."""
    scored = [sample for sample in samples if sample.mark_residuals is None]
    selected = {*_select_by_score(filter_by_label(scored, "good")), *_select_by_score(filter_by_label(scored, "bad"))}
    serialized: Tensors = {}
    for index, sample in enumerate(samples):
        tensors = {}
        if sample in selected:
            image = sample.get_image()
            (with_crops,) = model.add_crops([image], [model.apply_few_shot_terms(image)])
            tensors = _serialize_image(image) | {"crop_embedding": with_crops.crop_embedding.cpu().clone()}
            if copy := sample.perturbed_image:
                tensors |= {_PERTURBED + name: tensor for name, tensor in _serialize_image(copy).items()}
        for name in ("defect_descriptor", "mark_residuals"):
            if (tensor := getattr(sample, name)) is not None:
                tensors |= {"fingerprints": sample.fingerprints.clone(), name: tensor.clone()}
        serialized |= {f"{index}.{name}": tensor for name, tensor in tensors.items()}
    return serialized


def _select_by_score(samples: Sequence[SupportSample]) -> list[SupportSample]:
    """Return as many samples as may keep their features, evenly spaced from the lowest score to the highest."""
    if not (ranked := sorted(filter_encoded(samples), key=lambda sample: sample.score or 0.0)):
        return []
    count = min(_MAX_STORED_VIEWS // max(len(sample.fingerprints) for sample in ranked), len(ranked))
    return [ranked[index] for index in np.linspace(0, len(ranked) - 1, count).round().astype(int)]


def _serialize_image(image: EncodedImage) -> Tensors:
    """A view of `default` takes about 0.5 MB."""
    descriptors = image.get_descriptors()
    scale = descriptors.embeddings.float().abs().amax((0, 1)).clamp(min=1e-6) / 127
    tensors = {name: getattr(image.outputs, name).clone() for name in _STORED_OUTPUTS} | {
        "descriptors": (descriptors.embeddings / scale).round().char(),
        "descriptor_scale": scale,
        "size": torch.tensor(image.grid.size),
        "image_stats": torch.stack(list(image.stats.get_tensors().values())),
    }
    if descriptors.colors is not None:
        tensors["colors"] = descriptors.colors.clone()
    if image.valid_mask is not None:
        tensors["valid_mask"] = apply_valid_mask(torch.ones_like(image.outputs.patch_logits), image.valid_mask)
    return tensors


def _restore_image(model: Model, tensors: Tensors, fingerprints: Tensor) -> EncodedImage | None:
    if "descriptors" not in tensors:
        return None
    grid, valid_mask = model.config.imaging.tiling.create_grid(*tensors["size"].tolist()), tensors.get("valid_mask")
    is_tiled = torch.full((len(fingerprints),), bool(grid.tiles))
    embeddings = (tensors["descriptors"] * tensors["descriptor_scale"]).half()
    outputs = {name: tensors[name] for name in _STORED_OUTPUTS}
    return EncodedImage(
        grid,
        tensors["size"].float(),
        ImageQualityStats(*tensors["image_stats"]),
        ViewOutputs.create(
            cast(FewShotScorer, model.scorer).embed_descriptors(embeddings), is_tiled=is_tiled, **outputs
        ),
        PatchDescriptors(embeddings, fingerprints, tensors.get("colors")),
        crop_source=None,
        valid_mask=valid_mask,
        valid_views=None if valid_mask is None else valid_mask.flatten(1).any(1).nonzero().flatten().tolist(),
    )
