"""Times the commands `train` with an empty cache, `evolve` with an empty phrase cache, and `evaluate`.

python benchmarks/research.py SOURCE TARGET PRESET WORK_DIRECTORY

WORK_DIRECTORY must not exist. It receives the models, and a cache of up to 20 GB.
"""

import os
import shutil
import sys
from pathlib import Path

from harness import build_command, measure_paper_encoder, measure_process

source, target, preset, work_directory = *sys.argv[1:4], Path(sys.argv[4])
work_directory.mkdir()
os.environ["COEVOAD_CACHE"] = str(work_directory / "cache")
paper_seconds = measure_paper_encoder()


def measure_command(label, *arguments):
    seconds, gigabytes = measure_process(build_command(*arguments))
    pass_count = seconds / paper_seconds
    print(f"{label:20} {seconds:6.0f} s {gigabytes:5.2f} GB = {pass_count:5.1f} passes of the paper's image encoder")


trained_directory, evolved_directory = work_directory / "trained", work_directory / "evolved"
measure_command("train", "train", source, "--preset", preset, "--out", trained_directory)
shutil.rmtree(work_directory / "cache" / "phrases")
measure_command("evolve", "evolve", source, "--model", trained_directory, "--out", evolved_directory)
for label in ("evaluate", "evaluate again"):
    measure_command(label, "evaluate", target, "--model", evolved_directory)
