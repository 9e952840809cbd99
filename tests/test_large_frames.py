"""Small defects in 5-megapixel frames, on the real backbones of the `fast` model."""

import numpy as np
from PIL import Image, ImageDraw

import coevoad

WIDTH, HEIGHT = 2448, 2048
HAIRLINES = [(2100, 1700, 2170, 1740), (1750, 1350, 1820, 1390)]  # Start x, start y, end x, end y.
HAIRLINE_WIDTH, HAIRLINE_CONTRAST = 3, 22


def draw_plate(noise_seed, hairlines=()):
    """Return a gray plate with a fixed grain, sensor noise, and a dark line for each of `hairlines`."""
    grain = np.random.default_rng(0).normal(130, 8, (HEIGHT // 8, WIDTH // 8)).astype(np.uint8)
    noise = np.random.default_rng(noise_seed).integers(0, 5, (HEIGHT, WIDTH), np.uint8)
    darkening = Image.new("L", (WIDTH, HEIGHT))
    for hairline in hairlines:
        ImageDraw.Draw(darkening).line(hairline, HAIRLINE_CONTRAST, HAIRLINE_WIDTH)
    return np.asarray(Image.fromarray(grain).resize((WIDTH, HEIGHT))) + noise - np.asarray(darkening)


def test_plate_with_faint_hairlines_does_not_pass():
    detector = coevoad.load("fast").adapt([draw_plate(0)], "plate")
    normal, scratched = detector.detect_many([draw_plate(1), draw_plate(1, HAIRLINES)])
    assert normal.verdict == "pass"
    assert scratched.verdict != "pass"
    assert any(scratched.mask[top:bottom, left:right].any() for left, top, right, bottom in HAIRLINES)
