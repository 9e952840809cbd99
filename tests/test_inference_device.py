"""`detect` and `adapt` keep each operation's tensors on one device, and give the CPU's results on a GPU."""

from concurrent.futures import Executor, Future

import numpy as np
import pytest
import torch
from miniatures import create_mask, create_surface, fill_box
from simulated_gpu import SimulatedGpu, is_on_gpu

import coevoad

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="all other tests already run on the real GPU")

DEFECT_BOX = (10, 10, 40, 40)


class InlineExecutor(Executor):
    """The simulated GPU exists only in the thread that entered it."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def adapt_and_detect(model, size):
    """Return the adapted model, and the zero-shot and adapted results of a defective image."""
    detector = coevoad.load(model, precision="fp32").with_ignore_mask(create_mask((60, 60, 90, 90), *size))
    detector = detector.with_rules(defects=["a crack"], accept=["ink"]).with_thresholds(0, 0)
    image = create_surface(9, *size, DEFECT_BOX)
    marks = {"ink": [fill_box(create_surface(5, *size), (100, 20, 130, 50), (30, 40, 200))]}
    adapted = detector.adapt([create_surface(seed, *size) for seed in range(2)], bad=[image], acceptable=marks)
    return adapted.model, [detector.detect(image), adapted.with_thresholds(0, 0).detect(image)]


@pytest.mark.parametrize("size", [(300, 200), (700, 100)], ids=["one view", "tiled"])
def test_detect_and_adapt_on_gpu_match_cpu(tiny, monkeypatch, size):
    _, expected_results = adapt_and_detect(tiny, size)
    monkeypatch.setenv("COEVOAD_DEVICE", "cuda")
    monkeypatch.setattr("coevoad.inference.predictor.ThreadPoolExecutor", lambda _: InlineExecutor())
    with SimulatedGpu() as gpu:
        model, results = adapt_and_detect(tiny, size)
        assert gpu.operation_count > 0
        assert not any(map(is_on_gpu, model.to_tensors().values()))
    for result, expected in zip(results, expected_results, strict=True):
        assert result.score == pytest.approx(expected.score, abs=0.002)
        assert np.abs(result.coarse_map - expected.coarse_map).max() < 0.01
