"""The samples that training and the rule search read: square images, with both labels for every source category."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage

from coevoad.datasets.category import Category, Sample
from coevoad.datasets.synthetic.generator import add_synthetic_defects, generate_object_image, generate_sheet_image
from coevoad.errors import CoevoadError, ImageError
from coevoad.hashing import hash_arrays, hash_values
from coevoad.io.cache import ArrayCache
from coevoad.io.masks import compute_mask_coverage, read_gt_mask, resize_mask
from coevoad.io.reading import read_image
from coevoad.preprocessing.resize import convert_to_tensor, resize_images
from coevoad.preprocessing.tiling import Box
from coevoad.seeding import create_rng

ImageMaskPair = tuple[np.ndarray, np.ndarray]
UNKNOWN_DEFECT_TYPE = 255
ASSORTED_CATEGORY = "assorted"  # A source category of this name contains normal images of many different objects.
SYNTHETIC_CATEGORY = "(drawn)"
_GENERATOR_VERSION = 1  # Part of the cache key. Increment it when the generator's output for a given seed changes.
_CROP_FRACTIONS = (0.7, 0.55, 0.4)
_CROP_CANDIDATE_COUNT = 60
_MIN_CROP_SIZE = 8


@dataclass(frozen=True)
class TrainingSample:
    """An image and its ground truth, which are loaded on demand.

    Attributes:
        load: Returns an (S, S, 3) uint8 image and an (S, S) uint8 mask. The mask is 0 on normal pixels, and elsewhere
            1 + the index of a synthetic defect type, or `UNKNOWN_DEFECT_TYPE`.
        use_for_evaluation: False if the sample is not comparable with those of the other label, and is only trained on.
        has_mask: False if the defect's location is unknown, in which case the mask must be ignored.
        load_unresized: Returns the image and mask at their original size. None if `load` already does.
    """

    category_name: str
    is_anomalous: bool
    load: Callable[[], ImageMaskPair]
    use_for_evaluation: bool = True
    has_mask: bool = True
    is_synthetic: bool = False
    load_unresized: Callable[[], ImageMaskPair] | None = None

    def load_original(self) -> ImageMaskPair:
        return (self.load_unresized or self.load)()


@dataclass(frozen=True)
class SquareResize:
    """Resizes an image and its mask to `image_size` squared.

    Without `keep_thin_defects`, a thin defect may disappear from the downsampled mask, as in the paper.
    """

    image_size: int
    keep_thin_defects: bool

    def __call__(self, image: np.ndarray, mask: np.ndarray) -> ImageMaskPair:
        size = self.image_size
        mask = (
            compute_mask_coverage(mask, size, size) > 0.3 if self.keep_thin_defects else resize_mask(mask, size, size)
        )
        (pixels,) = resize_images(convert_to_tensor(read_image(image))[None], size)
        return pixels.numpy(), mask.astype(np.uint8) * UNKNOWN_DEFECT_TYPE


def create_category_samples(
    category: Category, resize: SquareResize, samples_per_label: int, seed: int, synthetic_anomaly_count: int = 0
) -> list[TrainingSample]:
    """Return up to `samples_per_label` samples of each label, and `synthetic_anomaly_count` with synthetic defects.

    A category without normal images gets pairs of normal and anomalous crops. One without anomalous images gets a
    synthetic anomaly for each normal sample.
    """
    name, rng = category.name, create_rng(seed, "views", category.name)
    normal = [sample for sample in category.test_samples if not sample.is_anomalous]
    normal += [Sample(path, False) for path in category.reference_paths]
    anomalous = [sample for sample in category.test_samples if sample.is_anomalous]
    normal, anomalous = (
        [group[index] for index in rng.permutation(len(group))[:samples_per_label]] for group in (normal, anomalous)
    )
    samples = [
        _create_real_sample(name, sample, resize, use_for_evaluation=bool(normal)) for sample in normal + anomalous
    ]
    if not normal:
        return samples + [crop for sample in anomalous for crop in _create_crop_pair(name, sample, resize, seed)]
    for index, sample in enumerate(normal[:synthetic_anomaly_count] if anomalous else normal):
        load = partial(_load_synthetic_anomaly, sample, resize, (seed, "painted", name, index))
        samples.append(TrainingSample(name, True, load, use_for_evaluation=not anomalous, is_synthetic=True))
    return samples


def create_synthetic_samples(
    sample_count: int, image_size: int, seed: int, start_index: int = 0
) -> list[TrainingSample]:
    """Return distinct procedural images. Every fourth is a sheet and not an object, and every fifth is normal."""
    return [
        TrainingSample(
            SYNTHETIC_CATEGORY,
            index % 5 > 0,
            partial(_load_synthetic_image, seed, index, image_size),
            is_synthetic=True,
        )
        for index in range(start_index, start_index + sample_count)
    ]


def read_sample(sample: Sample) -> ImageMaskPair:
    """Return the (H, W, 3) uint8 image at its original size, and its (H, W) bool mask."""
    try:
        image = np.asarray(read_image(sample.path))
        return image, read_gt_mask(sample.mask_path) if sample.mask_path else np.zeros(image.shape[:2], bool)
    except ImageError as error:
        raise CoevoadError(f"{sample.path}{' or its mask' if sample.mask_path else ''}: {error}") from error


def _create_real_sample(
    category_name: str, sample: Sample, resize: SquareResize, box: Box | None = None, use_for_evaluation: bool = True
) -> TrainingSample:
    return TrainingSample(
        category_name,
        sample.is_anomalous,
        partial(_load_resized_crop, sample, resize, box),
        use_for_evaluation,
        has_mask=not sample.is_anomalous or sample.mask_path is not None,
        load_unresized=partial(_load_crop, sample, box),
    )


def _crop_array(array: np.ndarray, box: Box | None) -> np.ndarray:
    return array[box[1] : box[3], box[0] : box[2]] if box else array


def _load_crop(sample: Sample, box: Box | None) -> ImageMaskPair:
    image, mask = read_sample(sample)
    return _crop_array(image, box), _crop_array(mask, box)


def _load_resized_crop(sample: Sample, resize: SquareResize, box: Box | None = None) -> ImageMaskPair:
    return resize(*_load_crop(sample, box))


def _create_crop_pair(category_name: str, sample: Sample, resize: SquareResize, seed: int) -> Iterator[TrainingSample]:
    """Yield a normal and an anomalous crop, if both exist. They have one size, so that scale can't leak the label."""
    if sample.mask_path is None:
        return
    mask, rng = read_sample(sample)[1], create_rng(seed, "crops", category_name, sample.path.name)
    dilated_mask = ndimage.maximum_filter(mask, max(mask.shape) // 25 + 1)
    for fraction in _CROP_FRACTIONS:
        height, width = (max(round(fraction * length), _MIN_CROP_SIZE) for length in mask.shape)
        corner_limits = (mask.shape[0] - height + 1, mask.shape[1] - width + 1)
        corners = rng.integers(0, corner_limits, (_CROP_CANDIDATE_COUNT, 2)).tolist()
        boxes = [(left, top, left + width, top + height) for top, left in corners]
        normal_boxes = [box for box in boxes if not _crop_array(dilated_mask, box).any()]
        defect_box = next((box for box in boxes if _crop_array(mask, box).sum() > 0.5 * mask.sum()), None)
        if normal_boxes and defect_box:
            # The normal crop nearest to the defect is the most likely to show the part and not the background.
            distances = [np.hypot(box[0] - defect_box[0], box[1] - defect_box[1]) for box in normal_boxes]
            normal_box = normal_boxes[np.argmin(distances)]
            yield _create_real_sample(category_name, Sample(sample.path, False), resize, normal_box)
            yield _create_real_sample(category_name, sample, resize, defect_box)
            return


def _get_or_generate(key: tuple[object, ...], generate_pair: Callable[[], ImageMaskPair]) -> ImageMaskPair:
    cache_key = hash_values(_GENERATOR_VERSION, *key)
    ((image, gt_mask),) = ArrayCache("drawings").get_or_compute([cache_key], lambda _: [list(generate_pair())])
    return image, gt_mask


def _load_synthetic_anomaly(sample: Sample, resize: SquareResize, seed: tuple[object, ...]) -> ImageMaskPair:
    image, rng = _load_resized_crop(sample, resize)[0], create_rng(*seed)
    return _get_or_generate(
        (*seed, hash_arrays(image)), lambda: add_synthetic_defects(rng, image, int(rng.integers(1, 4)))
    )


def _load_synthetic_image(seed: int, index: int, image_size: int) -> ImageMaskPair:
    rng = create_rng(seed, "drawn", index)
    generate_image = generate_sheet_image if index % 4 == 3 else generate_object_image
    return _get_or_generate(
        (seed, index, image_size), lambda: generate_image(rng, image_size, int(rng.integers(1, 5)) if index % 5 else 0)
    )
