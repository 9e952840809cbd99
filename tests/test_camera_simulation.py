"""A seeded, simulated camera against the real `watch` command, which is killed while it runs."""

import hashlib
import os
import random
import subprocess
import sys
import time
from collections import Counter

import pytest
from miniatures import create_surface
from stations import encode_image, wait_until

import coevoad
from coevoad.station.project import Project

KILL_COUNT = int(os.environ.get("COEVOAD_TEST_KILLS", 2))
MIN_FRAME_LIFETIME_SECONDS = 0.1
FRAMES_PER_RUN = 30


class SimulatedCamera:
    """For each path, it counts the frames that must have a record, and those that may."""

    def __init__(self, directory, seed):
        self._directory, self._rng, self._frame_count = directory, random.Random(seed), 1000 * seed
        self.required, self.optional = Counter(), Counter()
        self.normal_hashes, self.anomalous_hashes, self.persistent_hashes = set(), set(), set()

    def run_step(self):
        self._rng.choice(
            [self.write_persistent_frame, self._reuse_name, self._delete_frame, self._abort_frame, self._write_burst]
        )()

    def write_persistent_frame(self):
        path, content = self._create_frame()
        self._write_file(path, content)
        self.persistent_hashes.add(hashlib.sha256(content).hexdigest())
        self.required[path.name] += 1

    def _reuse_name(self):
        for _ in range(self._rng.randint(1, 4)):
            path, content = self._create_frame("current")
            self._write_file(path, content)
            self._hold_frame(path)

    def _delete_frame(self):
        path, content = self._create_frame(f"ring-{self._rng.randrange(3)}")
        self._write_file(path, content)
        self._hold_frame(path)
        path.unlink()

    def _abort_frame(self):
        path, content = self._create_frame()
        partial = content[: int(self._rng.uniform(0.3, 0.9) * len(content))]
        path.write_bytes(partial.ljust(self._rng.choice([0, len(content)]), b"\0"))
        self._hold_frame(path)
        path.unlink()

    def _write_burst(self):
        """These frames are overwritten too soon for any guarantee, but none may be recorded twice or pass unseen."""
        for _ in range(4):
            path, content = self._create_frame("burst")
            path.write_bytes(content)
            self.optional[path.name] += 1
            time.sleep(self._rng.uniform(0, 0.02))

    def _hold_frame(self, path):
        time.sleep(MIN_FRAME_LIFETIME_SECONDS)
        self.required[path.name] += 1

    def _create_frame(self, stem=None):
        self._frame_count += 1
        is_anomalous, file_format = self._rng.random() < 0.3, self._rng.choice(["bmp", "png", "tiff"])
        content = encode_image(
            create_surface(self._frame_count, defect_box=(9, 9, 40, 40) if is_anomalous else None), file_format
        )
        (self.anomalous_hashes if is_anomalous else self.normal_hashes).add(hashlib.sha256(content).hexdigest())
        return self._directory / f"{stem or self._frame_count}.{file_format}", content

    def _write_file(self, path, content):
        with path.open("wb", buffering=0) as file:
            if self._rng.random() < 0.5:
                file.truncate(len(content))
            file.write(content[: (split := self._rng.randrange(len(content)))])
            time.sleep(self._rng.choice([0, 0, 0.01, 0.4]))
            file.write(content[split:])


@pytest.mark.parametrize("seed", range(1, int(os.environ.get("COEVOAD_TEST_SEEDS", 1)) + 1))
def test_every_frame_has_exactly_one_record_and_only_normal_frames_pass(camera, project, detector, tmp_path, seed):
    detector.adapt([create_surface(index) for index in range(16)], "plate").save(tmp_path / "model")
    simulation, rng = SimulatedCamera(camera, seed), random.Random(seed)
    command = [sys.executable, "-m", "coevoad", "watch", camera, "--project", project, "--model", tmp_path / "model"]
    for run_index in range(KILL_COUNT + 1):
        spool_gb = 6e-5 if run_index % 2 else 1  # Two frames: an overload.
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen([*command, "--precision", "fp32", "--spool-gb", str(spool_gb)], **options) as watch:
            try:
                simulation.write_persistent_frame()  # No watch is running.
                assert any(b"Watching" in line for line in watch.stderr)
                for _ in range(FRAMES_PER_RUN // 2):
                    simulation.run_step()
                for _ in range(8):  # No watch can record what is overwritten at the moment when it is killed.
                    simulation.write_persistent_frame()
                    time.sleep(rng.uniform(0.03, 0.08))
                if run_index == KILL_COUNT:
                    wait_until(
                        lambda: simulation.persistent_hashes <= {row["sha256"] for row in coevoad.history(project)}
                    )
                    wait_until(lambda: not Project(project).query("SELECT 1 FROM spool"))
                assert watch.poll() is None
            finally:
                watch.kill()
    rows = list(coevoad.history(project))
    record_counts = Counter(os.path.basename(row["path"]) for row in rows)  # noqa: PTH119
    assert simulation.required - record_counts == Counter()
    assert record_counts - simulation.required - simulation.optional == Counter()
    inspected = [row for row in rows if "verdict" in row]
    assert len({row["sha256"] for row in inspected}) == len(inspected)
    assert (
        simulation.persistent_hashes
        <= {row["sha256"] for row in inspected}
        <= simulation.normal_hashes | simulation.anomalous_hashes
    )
    assert set() < {row["sha256"] for row in inspected if row["verdict"] == "pass"} <= simulation.normal_hashes
    assert (
        {"deleted", "overload"}
        <= {row["cause"] for row in rows if "error" in row}
        <= {"deleted", "overload", "overwritten"}
    )
