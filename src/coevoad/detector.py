"""The public API: load a model, inspect images, and adapt to a part."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np
import torch

from coevoad.adaptation.adapter import FewShotAdapter
from coevoad.adaptation.pseudo_labels import compute_zero_shot_scores
from coevoad.adaptation.sample_files import SampleFiles, find_sample_files
from coevoad.adaptation.samples import Defect
from coevoad.adaptation.support_set import SupportSet
from coevoad.adaptation.thresholds import calibrate_thresholds, validate_rates
from coevoad.encoders.hardware import Precision
from coevoad.errors import CoevoadError, ImageError, format_error
from coevoad.inference.predictor import Predictor
from coevoad.inference.results import Result
from coevoad.io.intensity import parse_intensity_range
from coevoad.io.masks import read_mask
from coevoad.io.reading import ImageInput
from coevoad.model.model import Model
from coevoad.model.serialization import ModelSource, read_model, write_model
from coevoad.preprocessing.ignore_mask import IgnoreMask
from coevoad.progress import track_progress
from coevoad.rules.rule import DEFAULT_NAME, DefectClasses, PromptPair


def load(
    model: ModelSource = "default",
    *,
    precision: Precision = "auto",
    tile: int | None = None,
    ignore: ImageInput | None = None,
    bits: int | None = None,
    value_range: tuple[float, float] | None = None,
    cache: bool = False,
) -> Detector:
    """Load a model. Its backbones are downloaded and compiled at the first image.

    Args:
        model: "default", "fast", a model's folder, a zip file of one, or what `train` or `evolve` returned.
        precision: "auto" for the fastest runtime here, or "fp32" for plain torch.
        tile: Cut any image that is larger than this many pixels into tiles of that size.
        ignore: A mask that is white where images are to be ignored.
        bits: The camera's depth, for images of more than 8 bits a sample.
        value_range: The values that are black and white in such images, as for a height map.
        cache: Keep features on disk, so that an image that was seen before skips the backbones.

    Example:
        >>> detector = coevoad.load("fast", bits=12)
    """
    if precision not in get_args(Precision):
        raise CoevoadError(f"precision must be auto or fp32, not {precision!r}")
    loaded_model = read_model(model).with_imaging(tile, parse_intensity_range(bits, value_range))
    detector = Detector(Predictor(loaded_model, precision, cache))
    return detector if ignore is None else detector.with_ignore_mask(ignore)


class Detector:
    """Inspects images. It never changes: `adapt` and the `with_` methods return a new one that shares the backbones.

    Example:
        >>> coevoad.load().detect("part.png", name="brake disc").verdict
        'pass'
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.model = predictor, predictor.model

    def detect(self, image: ImageInput, name: str | None = None) -> Result:
        """Inspect one image.

        Args:
            image: A path, an open file, a PIL image or an RGB array.
            name: What the part is, in a word or two. An adapted model knows its own.

        Raises:
            ImageError: The image can't be read, or shows nothing.

        Example:
            >>> detector.detect("part.png", name="gasket").regions
        """
        route = self.predictor.route_rules(name)
        return self.predictor.create_results([self.predictor.encode_image(image)], route, name)[0]

    def detect_many(self, images: Iterable[ImageInput], name: str | None = None) -> Iterator[Result | ImageError]:
        """Yield one item for each image, in order. An image that can't be inspected gives its error and stops nothing.

        Args:
            images: Each as for `detect`.
            name: What the part is.

        Example:
            >>> results = list(detector.detect_many(["a.png", "b.png"], name="gasket"))
        """
        yield from self.predictor.detect_images(images, name)

    def adapt(
        self,
        images: str | os.PathLike[str] | Sequence[ImageInput],
        name: str | None = None,
        *,
        bad: Sequence[Defect | ImageInput] = (),
        acceptable: Mapping[str, Sequence[ImageInput]] | None = None,
        false_reject: float | None = None,
        missed: float | None = None,
        unlabelled: bool = False,
        keep_odd: bool = False,
        afresh: bool = False,
    ) -> Detector:
        """Return a detector that has learnt from examples of this part, and keeps those that it had.

        Args:
            images: A list of images of good parts, or a folder of them, or a folder with good/ and bad/.
            name: What the part is. The model keeps it.
            bad: Defective examples. A `Defect` can also give the kind, and a mask.
            acceptable: Images of good parts that show an acceptable mark, by the mark's name, as in good/NAME/.
            false_reject: The fraction of good parts that may not pass: the earlier one, or else 0.4, and 0.5 if
                unlabelled.
            missed: The fraction of defective parts that may pass, if there are bad examples: 0.1, or the earlier one.
            unlabelled: Some of the images may be defective.
            keep_odd: Also learn from a good image that scores far above the others, and is else named and left out.
            afresh: Forget the model's earlier examples.

        Example:
            >>> detector.adapt("good-photos", "gasket").save("gasket-model")
        """
        validate_rates(false_reject, missed)
        files = (
            find_sample_files(images, unlabelled) if isinstance(images, str | os.PathLike) else SampleFiles([], [], {})
        )
        defects = files.anomalous + [item if isinstance(item, Defect) else Defect(item) for item in bad]
        accepted: dict[str, Sequence[ImageInput]] = dict(files.accepted)
        accepted |= {mark: [*accepted.get(mark, []), *examples] for mark, examples in (acceptable or {}).items()}
        normal = files.normal if isinstance(images, str | os.PathLike) else list(images)
        support_set = SupportSet(normal, defects, unlabelled, keep_odd, afresh, accepted)
        name = self.model.resolve_part_name(name)
        predictor = self.predictor.with_model(support_set.prepare_model(self.model.with_config(name=name)))
        encoded_images = predictor.encode_images(support_set.images, as_samples=True)
        samples = support_set.create_samples(
            track_progress(encoded_images, "Reading examples", len(support_set.images))
        )
        if unlabelled and not self.model.config.adaptation:
            zero_shot = self.model.with_config(name=name).with_imaging(
                None, predictor.model.config.imaging.intensity_range
            )
            scores = compute_zero_shot_scores(self.predictor.with_model(zero_shot), support_set.images)
            samples = [replace(sample, zero_shot_score=score) for sample, score in zip(samples, scores, strict=True)]
        adapter = FewShotAdapter(predictor, support_set, samples)
        return self.with_model(adapter.adapt_model(predictor, name, false_reject, missed))

    def with_rules(
        self,
        normal: str | None = None,
        abnormal: str | None = None,
        name: str | None = None,
        *,
        defects: Sequence[str] | None = None,
        accept: Sequence[str] | None = None,
    ) -> Detector:
        """Return a detector with other sentences or lists. What is None stays as it is.

        Args:
            normal: Describes a good part. `{name}` stands for the part's name.
            abnormal: Describes a defective part.
            name: The part that they are for. Without it, every part.
            defects: What counts as a defect, a short phrase item. Regions take their word from these.
            accept: Marks that are allowed. A part whose only regions are such phrases goes to review instead of
                failing. The list never makes a part pass.

        Example:
            >>> detector.with_rules(defects=["a crack", "rust"], accept=["printed ink"])
        """
        registry, current_pair = self.model.rules, self.predictor.route_rules(name).pair
        sentences = {role: text for role, text in (("normal", normal), ("abnormal", abnormal)) if text is not None}
        lists = {field: phrases for field, phrases in (("defects", defects), ("accept", accept)) if phrases is not None}
        try:
            if sentences:
                registry = registry.with_edit(PromptPair.model_validate(dict(current_pair) | sentences), name)
            if lists:
                registry = registry.with_defect_classes(
                    DefectClasses.model_validate(
                        dict(registry.get_defect_classes(self.model.resolve_part_name(name))) | lists
                    ),
                    name,
                )
        except ValueError as error:
            raise CoevoadError(format_error(error)) from error
        edited = self.with_model(replace(self.model, rules=registry))
        edited.predictor.validate_rules(name)
        return edited

    def with_thresholds(
        self,
        review: float | None = None,
        fail: float | None = None,
        region: float | None = None,
        false_reject: float | None = None,
        missed: float | None = None,
    ) -> Detector:
        """Return a detector with other thresholds. What is None stays as it is.

        Args:
            review: Scores from here up do not pass.
            fail: Scores from here up fail.
            region: The level of the map at which regions are cut.
            false_reject: Set review and fail for this rate, from the scores that `adapt` stored.
            missed: Likewise, for this fraction of defective parts that may pass. It needs bad examples.

        Example:
            >>> detector.with_thresholds(review=0.4, fail=0.7)
        """
        model = (
            self.model
            if false_reject is None and missed is None
            else calibrate_thresholds(self.model, false_reject, missed)
        )
        return self.with_model(model.with_thresholds(review, fail, region))

    def with_ignore_mask(self, mask: ImageInput | None) -> Detector:
        """Return a detector for which whatever the mask marks has no effect on score, verdict or map.

        Args:
            mask: White on black, or paint on a transparent layer, in the images' proportions. None removes the mask.

        Example:
            >>> detector.with_ignore_mask("label.png")
        """
        try:
            mask_array = np.zeros(0, bool) if mask is None else read_mask(mask)
        except ImageError as error:
            raise CoevoadError(f"the ignore mask: {error}") from error
        return self.with_model(replace(self.model, ignore_mask=IgnoreMask(mask_array) if mask_array.any() else None))

    def with_model(self, model: Model) -> Detector:
        """Return a detector for another model, which shares the backbones that both have.

        Args:
            model: Such as what `train` or `evolve` returned.

        Example:
            >>> detector.with_model(coevoad.evolve("my-parts", detector.model))
        """
        return Detector(self.predictor.with_model(model))

    def warm_up(self, with_text: bool = True) -> None:
        """Load the backbones now, and not at the first image.

        Args:
            with_text: Also the text encoder, which only a new name or rule needs.

        Example:
            >>> detector.warm_up()
        """
        view_size = self.model.config.imaging.view_size
        self.predictor.encoders.extract_features(
            torch.zeros(1, view_size, view_size, 3, dtype=torch.uint8), store=False
        )
        self.predictor.validate_rules()
        if with_text:
            self.predictor.text_encoder.encoder.embed_tokens(DEFAULT_NAME)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the model to a folder.

        Args:
            path: A new or empty folder.
            overwrite: Replace a model that is there. Other files in its folder stay.

        Example:
            >>> detector.save("gasket-model")
        """
        write_model(self.model, path, overwrite)
