"""The built-in models, on the real backbones."""

from dataclasses import replace

import numpy as np
import pytest
from miniatures import create_mask, create_surface
from PIL import Image, ImageDraw

import coevoad
from coevoad.datasets.synthetic.generator import generate_object_image
from coevoad.datasets.synthetic.products import PRODUCTS
from coevoad.evaluation.category_metrics import EvaluationProtocol, evaluate_category
from coevoad.model.serialization import BUILTIN_DIRECTORY, BUILTIN_NAMES
from coevoad.rules.rule import PromptPair
from coevoad.seeding import create_rng


@pytest.fixture(scope="module")
def default_detector():
    return coevoad.load()


@pytest.fixture(scope="module")
def builtin_detectors(default_detector):
    """By name. They share one text encoder, so that it is loaded once and each phrase is embedded once."""
    return {name: default_detector.with_model(coevoad.load(name).model) for name in BUILTIN_NAMES}


def create_sheet(width, height, defect_box=None):
    """Return a uniform gray surface, with a dark disk in `defect_box`."""
    pixels = np.array(Image.fromarray(create_surface(0, width, height)).convert("L"))
    if defect_box:
        left, top, right, bottom = defect_box
        y, x = np.ogrid[-1 : 1 : (bottom - top) * 1j, -1 : 1 : (right - left) * 1j]
        pixels[top:bottom, left:right][np.hypot(x, y) <= 1.1] = 20
    return pixels


def assert_defect_localized(result, defect_box):
    left, top, right, bottom = result.regions[0].box
    assert left <= (defect_box[0] + defect_box[2]) / 2 <= right
    assert top <= (defect_box[1] + defect_box[3]) / 2 <= bottom
    assert right - left < 150


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_builtin_model_localizes_defect_and_passes_normal_image(name, builtin_detectors):
    detector, defect_box = builtin_detectors[name], (210, 380, 235, 400)
    normal, anomalous = (detector.detect(create_sheet(300, 500, box), "metal sheet") for box in (None, defect_box))
    assert (normal.verdict, normal.regions) == ("pass", [])
    assert anomalous.verdict != "pass"
    assert normal.map.max() < 0.75 * detector.model.config.thresholds.region
    assert_defect_localized(anomalous, defect_box)
    assert sum(path.stat().st_size for path in (BUILTIN_DIRECTORY / name).iterdir()) < 20e6


@pytest.mark.parametrize(
    ("size", "defect_box"),
    [
        ((1600, 1500), (1200, 350, 1212, 362)),
        ((8000, 500), (890, 240, 902, 252)),
        ((8000, 500), (7988, 240, 8000, 252)),
    ],
)
def test_small_defect_is_localized_in_large_image(default_detector, size, defect_box):
    assert_defect_localized(default_detector.detect(create_sheet(*size, defect_box), "metal sheet"), defect_box)


def test_elongated_normal_image_passes(default_detector):
    # The texture is upsampled, since a finer one is indistinguishable from sensor noise.
    image = Image.fromarray(create_sheet(2000, 125)).resize((8000, 500))
    assert default_detector.detect(image, "metal sheet").verdict == "pass"


def test_serial_number_under_ignore_mask_passes(default_detector):
    image, ignore_mask = Image.fromarray(create_sheet(500, 500)), create_mask((40, 40, 260, 110), 500, 500)
    ImageDraw.Draw(image).text((50, 50), "SN 4471-X", 10, font_size=40)
    result = default_detector.with_ignore_mask(ignore_mask).detect(image, "metal sheet")
    assert result.verdict == "pass"
    assert result.score < default_detector.detect(image, "metal sheet").score


def test_prompt_raises_anomaly_map_at_named_defect(default_detector):
    pixels, predictor = np.dstack([create_sheet(448, 448)] * 3), default_detector.predictor
    y, x = np.ogrid[:448, :448]
    scratch = (np.abs(y - 0.3 * x - 60) < 1.2) & (np.abs(x - 150) < 90)
    stain = np.clip(1.6 - np.hypot(x - 310, y - 330) / 22, 0, 1)
    pixels[scratch] = 235
    encoded_image = predictor.encode_image((pixels * (1 - stain[..., None] * (0.1, 0.3, 0.6))).astype(np.uint8))
    scratch_map, stain_map = (
        predictor.predict_image(encoded_image, PromptPair.from_rules("a {name}", f"a {word} {{name}}")).anomaly_map
        for word in ("scratched", "stained")
    )
    assert scratch_map[:64].max() > stain_map[:64].max() + 0.03
    assert stain_map[64:].max() > scratch_map[64:].max() + 0.03


def test_optimized_runtime_matches_fp32_scores(default_detector):
    images = [generate_object_image(create_rng("tests", index), 448, index)[0] for index in range(3)]
    fp32_detector = coevoad.load(precision="fp32")
    fp32_detector.predictor.text_encoder = default_detector.predictor.text_encoder  # It always runs in fp32.
    expected_scores = [fp32_detector.detect(image).score for image in images]
    assert [default_detector.detect(image).score for image in images] == pytest.approx(expected_scores, abs=0.03)


@pytest.fixture(scope="module")
def adapted_to_tablets(builtin_detectors):
    images = [PRODUCTS["tablet"].render_image(create_rng("tests", index)) for index in range(8)]
    return builtin_detectors["fast"].adapt(images, "tablet")


def test_examples_of_a_mark_pass_it_but_no_touching_crack(adapted_to_tablets):
    def render_inked(index, defect_type=None):
        return PRODUCTS["tablet"].render_image(create_rng("tests", "inked", index), defect_type, has_ink_dot=True)

    accepting = adapted_to_tablets.adapt([], acceptable={"ink": [*map(render_inked, range(3))]})
    assert adapted_to_tablets.detect(render_inked(3)).verdict == "fail"
    inked = list(accepting.detect_many(map(render_inked, range(3, 7))))
    assert "pass" in [result.verdict for result in inked]
    assert {(result.regions[-1].defect, result.regions[-1].accepted) for result in inked} == {("ink", True)}
    assert "pass" not in [accepting.detect(render_inked(index, "crack")).verdict for index in range(3, 7)]


def test_crack_touching_accepted_region_fails(adapted_to_tablets):
    adapted, tablet = adapted_to_tablets, PRODUCTS["tablet"]
    inked, cracked = adapted.with_rules(accept=["a blue ink dot"]).detect_many(
        tablet.render_image(create_rng("demo", 0, "tablet", "inked", 2), defect_type, has_ink_dot=True)
        for defect_type in (None, "crack")
    )
    assert inked.regions[-1].accepted
    assert inked.verdict != "fail"
    assert cracked.verdict == "fail"


def test_accepted_phrase_does_not_pass_gouged_impeller(builtin_detectors, real_data):
    directory = real_data / "dev/impeller"
    adapted = builtin_detectors["fast"].adapt(sorted((directory / "train/good").iterdir())[:16], "impeller")
    detector, gouged_path = adapted.with_rules(defects=["a crack", "rust"]), directory / "test/defect/017.jpg"
    assert detector.detect(gouged_path).verdict == "fail"
    assert detector.with_rules(accept=["printed ink"]).detect(gouged_path).verdict != "pass"


@pytest.mark.parametrize("indices", [[1], [0, 1], [0, 1, 3]])
def test_few_atypical_normal_images_let_no_broken_bottle_pass(builtin_detectors, real_data, indices):
    normal_paths = [real_data / f"dev/bottle/test/good/{index:03}.jpg" for index in indices]
    adapted = builtin_detectors["fast"].adapt(normal_paths, "bottle")
    paths = sorted((real_data / "dev/bottle/test/broken_small").iterdir())[::4]
    assert "pass" not in [result.verdict for result in adapted.detect_many(paths)]


def test_zero_shot_metrics_on_real_bottles_exceed_minimum(default_detector, real_data):
    (category,), predictor = coevoad.read_dataset(real_data / "dev/bottle").parts, default_detector.predictor
    subset, pair = replace(category, test_samples=category.test_samples[::7]), predictor.route_rules("bottle").pair
    (metrics,) = evaluate_category(predictor, subset, [pair], EvaluationProtocol(256)).metrics
    assert min(metrics["image_auroc"], metrics["pixel_auroc"], metrics["pro"]) > 0.85
