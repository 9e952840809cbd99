"""Generates format-2/. It runs under commit 374f5af, with that commit's src/ and tests/ on PYTHONPATH."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from coevoad.model.folder import BUILTIN
from coevoad.storage import seeded
from miniatures import QUICK_PAPER, marked, save, write_part
from PIL import Image, ImageDraw

import coevoad
from coevoad.datasets.synthetic.materials import material

STORED = Path(__file__).parent
IMAGES, MODELS = STORED / "images", STORED / "format-2"
SHEET_SIZE = (1600, 896)  # A global view and two tiles.
os.environ["COEVOAD_BACKBONES"] = str(STORED / "backbones")


def draw_sheet(seed):
    albedo = material(seeded("large frames", 1), 1224, sheet=True).albedo.clip(0, 1)
    crop = (255 * albedo[3 * seed : 3 * seed + 448, 2 * seed : 2 * seed + 800]).astype(np.uint8)
    return Image.fromarray(crop).resize(SHEET_SIZE)


def draw_images():
    """Add to the images of make_format_1.py."""
    stained = Image.open(IMAGES / "good-3.jpg")
    ImageDraw.Draw(stained).ellipse((235, 180, 270, 210), (110, 60, 20))
    save(IMAGES / "stained.jpg", stained)
    save(IMAGES / "stained-mask.png", marked((235, 180, 271, 211), 448, 448))
    for seed in range(3):
        save(IMAGES / f"sheet-{seed}.jpg", draw_sheet(seed), quality=80)


def draw_skipped_hairline(screened, every_tile):
    """Save the first hairline that passes with tile screening and does not pass with every tile inspected."""
    for contrast in range(5, 12):
        for left in (1250, 250):
            pixels, line = np.array(draw_sheet(2)), Image.new("1", SHEET_SIZE)
            ImageDraw.Draw(line).line([(left, 400), (left + 70, 440)], 1, 3)
            pixels[np.asarray(line)] = (pixels[np.asarray(line)].astype(int) - contrast).clip(0)
            path = save(IMAGES / "sheet-hairline.jpg", pixels, quality=80)
            if screened.detect(path).verdict == "pass":
                result = every_tile.detect(path)
                if result.score > every_tile.model.spec.thresholds.review + 0.03:
                    return
    raise RuntimeError("tile screening changed the verdict of no hairline")


def save_without_history(detector, name):
    detector.save(MODELS / name)
    (MODELS / name / "history.json").unlink(missing_ok=True)


def store_models():
    for name in ("default", "fast"):
        shutil.copytree(BUILTIN / name, MODELS / name, ignore=shutil.ignore_patterns("history.json"))
    fast, normal_paths = load_stored("fast"), [IMAGES / f"good-{index}.jpg" for index in range(2)]
    defects = [
        coevoad.Defect(IMAGES / "damaged.jpg", "crack"),
        coevoad.Defect(IMAGES / "stained.jpg", "stain", IMAGES / "stained-mask.png"),
    ]
    listed = fast.with_rules(defects=["a crack", "a brown stain"])
    save_without_history(listed.adapt(normal_paths, "bracket", bad=defects), "defects")
    save_without_history(fast.with_ignore_mask(IMAGES / "ignore.png").adapt(normal_paths[:1], "bracket"), "masked")
    tiled = fast.adapt([IMAGES / f"sheet-{seed}.jpg" for seed in range(2)], "bracket")
    # Two normal images give a review threshold below their own scores, which no frame would pass.
    review = tiled.detect(IMAGES / "sheet-2.jpg").score + 0.15
    save_without_history(tiled.with_thresholds(review, max(review, tiled.model.spec.thresholds.fail)), "tiled")
    with tempfile.TemporaryDirectory() as source:
        for seed, category in ((100, "plate"), (200, "tile")):
            write_part(Path(source) / category, seed)
        trained = coevoad.train(source, preset="paper", backbone="tiny-clip", config=QUICK_PAPER)
        coevoad.evolve(source, trained, out=MODELS / "paper", config=QUICK_PAPER)


def load_stored(name, **options):
    return coevoad.load(MODELS / name, precision="fp32", **options)


def record_results(detector, image_names):
    results = {name: detector.detect(IMAGES / name, "bracket") for name in image_names}
    return {
        "thresholds": detector.model.spec.thresholds.model_dump(),
        "images": {
            name: result.to_dict()
            | {"map": np.array(Image.fromarray(result.map).resize((6, 6), Image.BOX), float).round(5).ravel().tolist()}
            for name, result in results.items()
        },
    }


shutil.rmtree(MODELS, ignore_errors=True)
draw_images()
store_models()
# An explicit tile size gives the automatic layout, and disables tile screening.
every_tile = load_stored("tiled", tile=896)
draw_skipped_hairline(load_stored("tiled"), every_tile)
small_names = ["good-2.jpg", "damaged.jpg"]
golden = {
    "default": record_results(load_stored("default"), small_names),
    "fast": record_results(load_stored("fast"), [*small_names, "speck.jpg"]),
    "fast, screened": record_results(load_stored("fast"), ["large.jpg"]),
    "fast, every tile": record_results(load_stored("fast", tile=896), ["large.jpg"]),
    "defects": record_results(load_stored("defects"), [*small_names, "stained.jpg"]),
    "masked": record_results(load_stored("masked"), small_names),
    "tiled, screened": record_results(load_stored("tiled"), ["sheet-hairline.jpg"]),
    "tiled, every tile": record_results(every_tile, ["sheet-hairline.jpg"]),
    "paper": record_results(load_stored("paper"), [*small_names, "large.jpg"]),
    "defects, 1 image added": record_results(load_stored("defects").adapt([IMAGES / "good-3.jpg"]), small_names),
    "tiled, 1 image added, every tile": record_results(
        coevoad.load(load_stored("tiled").adapt([IMAGES / "sheet-2.jpg"]).model, precision="fp32", tile=896),
        ["sheet-hairline.jpg"],
    ),
    "fast, adapted, every tile": record_results(
        coevoad.load(load_stored("fast").adapt([IMAGES / "sheet-0.jpg"], "bracket").model, precision="fp32", tile=896),
        ["sheet-hairline.jpg"],
    ),
}
(MODELS / "golden.json").write_text(json.dumps(golden) + "\n")
