"""Made the files beside it. It runs under commit 72ea809, with that commit's src/ and tests/ on PYTHONPATH."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from coevoad.data.synthetic.parts import draw_object, draw_sheet
from coevoad.storage import seeded
from miniatures import QUICK_PAPER, marked, save, save_backbone, write_part
from PIL import Image, ImageDraw

import coevoad
from coevoad.model import BUILTIN

HERE = Path(__file__).parent
IMAGES, MODELS = HERE / "images", HERE / "format-1"
os.environ["COEVOAD_BACKBONES"] = str(HERE / "backbones")


def draw_images():
    good, bad = (Image.fromarray(draw_object(seeded("stored", 3), 448, defects)[0]) for defects in (0, 2))
    for index, angle in enumerate((0, 2, -3, 5)):
        save(IMAGES / f"good-{index}.jpg", good.rotate(angle, fillcolor=good.getpixel((3, 3))))
    ImageDraw.Draw(bad).line([(170, 190), (205, 222), (228, 218), (270, 265)], (25, 15, 10), 4)
    save(IMAGES / "damaged.jpg", bad)
    sheet = Image.fromarray(draw_sheet(seeded("stored", 1), 448, 1)[0])
    save(IMAGES / "large.jpg", sheet.resize((1300, 800)), quality=40)
    speck = np.random.default_rng(0).normal(130, 3, (300, 400)).astype(np.uint8)
    speck[200:208, 90:98] = 20
    save(IMAGES / "speck.jpg", speck)
    save(IMAGES / "ignore.png", marked((20, 20, 150, 90), 448, 448))


def store_models():
    shutil.copytree(BUILTIN / "default", MODELS / "default", ignore=shutil.ignore_patterns("history.json"))
    masked = coevoad.load("fast", precision="fp32", ignore=IMAGES / "ignore.png")
    adapted = masked.adapt([IMAGES / "good-0.jpg", IMAGES / "good-1.jpg"], "bracket")
    adapted.with_rules(abnormal="a scratched {name}").with_thresholds(region=0.55).save(MODELS / "adapted")
    save_backbone("clip", HERE / "backbones/tiny-clip")
    with tempfile.TemporaryDirectory() as source:
        for seed, part in ((100, "plate"), (200, "tile")):
            write_part(Path(source) / part, seed)
        trained = coevoad.train(source, preset="paper", backbone="tiny-clip", config=QUICK_PAPER)
        coevoad.evolve(source, trained, out=MODELS / "paper", config=QUICK_PAPER)


def answers(detector, images):
    results = {image: detector.detect(IMAGES / image, "bracket") for image in images}
    return {
        "thresholds": detector.model.spec.thresholds.model_dump(),
        "images": {
            image: result.to_dict()
            | {"map": np.array(Image.fromarray(result.map).resize((6, 6), Image.BOX), float).round(5).ravel().tolist()}
            for image, result in results.items()
        },
    }


draw_images()
store_models()
default, adapted, paper = (coevoad.load(MODELS / name, precision="fp32") for name in ("default", "adapted", "paper"))
golden = {
    "default": answers(default, ["good-2.jpg", "damaged.jpg", "speck.jpg", "large.jpg"]),
    "adapted": answers(adapted, ["good-0.jpg", "good-2.jpg", "damaged.jpg"]),
    "paper": answers(paper, ["good-2.jpg", "damaged.jpg", "large.jpg"]),
    "default, 1 good image": answers(default.adapt([IMAGES / "good-0.jpg"], "bracket"), ["damaged.jpg"]),
    "adapted again, unlabelled": answers(
        adapted.adapt([IMAGES / f"{name}.jpg" for name in ("good-0", "good-1", "good-3", "damaged")], unlabelled=True),
        ["good-2.jpg", "damaged.jpg"],
    ),
}
(HERE / "golden.json").write_text(json.dumps(golden) + "\n")
