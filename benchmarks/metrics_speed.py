"""Times the pixel metrics against scikit-learn and anomalib, and measures their peak memory on 4,000 maps.

python benchmarks/metrics_speed.py [PYTHON_WITH_ANOMALIB]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from coevoad import metrics

MAP_SIZE = 518


class SyntheticArrays:
    """Maps or masks that are generated on access, as if read from disk.

    Three images in four have a defect, which covers 3% of the image on average.
    """

    def __init__(self, length, is_mask):
        self.length, self.is_mask = length, is_mask

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        rng, mask = np.random.default_rng(index), np.zeros((MAP_SIZE, MAP_SIZE), bool)
        top, left, height, width = *rng.integers(300, size=2), *rng.integers(10, 170, 2)
        mask[top : top + height, left : left + width] = index % 4
        return mask if self.is_mask else rng.random((MAP_SIZE, MAP_SIZE), np.float32) + np.float32(0.6) * mask

    def to_array(self):
        return np.stack([self[index] for index in range(self.length)])


def compare_implementations(anomalib_pythons):
    # These are imported here so that they do not count toward the peak memory of the --large child process.
    from harness import AnomalibProcess, measure_process, measure_seconds
    from sklearn.metrics import average_precision_score, roc_auc_score

    maps, masks = SyntheticArrays(100, is_mask=False).to_array(), SyntheticArrays(100, is_mask=True).to_array()
    coevoad_seconds = measure_seconds(lambda: print(metrics.pixel_metrics(maps, masks)))
    sklearn_seconds = measure_seconds(
        lambda: print([metric(masks.ravel(), maps.ravel()) for metric in (roc_auc_score, average_precision_score)])
    )
    print(
        f"100 maps: coevoad {coevoad_seconds:.2f} s; "
        f"scikit-learn's AUROC and AP {sklearn_seconds:.1f} s, {sklearn_seconds / coevoad_seconds:.0f} x"
    )
    for python in anomalib_pythons:
        with tempfile.TemporaryDirectory() as directory:
            np.savez(path := Path(directory) / "maps.npz", maps=maps, masks=masks)
            with AnomalibProcess(python, "AUPRO", path) as process:
                aupro_seconds = measure_seconds(process)
        speedup = (sklearn_seconds + aupro_seconds) / coevoad_seconds
        print(f"anomalib's AUPRO {aupro_seconds:.1f} s; both together {speedup:.0f} x")
    seconds, peak_gb = measure_process([sys.executable, __file__, "--large"])
    print(f"4,000 maps: {seconds:.0f} s, {peak_gb:.2f} GB")


if sys.argv[1:] == ["--large"]:
    metrics.pixel_metrics(SyntheticArrays(4000, is_mask=False), SyntheticArrays(4000, is_mask=True))
else:
    compare_implementations(sys.argv[1:])
