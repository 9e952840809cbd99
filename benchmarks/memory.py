"""Measures the peak memory of `detect --out` on 500 and 5,000 small images, and the memory growth of `watch`.

python benchmarks/memory.py [MODEL]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from harness import build_command, measure_process, write_synthetic_images

model = (sys.argv[1:] or ["fast"])[0]
with tempfile.TemporaryDirectory() as temporary_directory:
    root, peak_gb = Path(temporary_directory), {}
    for count in (1, 500, 5000):  # The first run compiles the graph.
        image_directory, output_directory = root / f"images{count}", root / f"output{count}"
        write_synthetic_images(image_directory, count, (128, 128))
        command = build_command("detect", image_directory, "--model", model, "--out", output_directory)
        seconds, peak_gb[count] = measure_process(command)
        report_mb = (output_directory / "report.html").stat().st_size / 1e6
        print(f"{count}: {seconds:.0f} s, {peak_gb[count]:.3f} GB, report {report_mb:.1f} MB")
    print(f"peak memory, 5,000 images relative to 500: {peak_gb[5000] / peak_gb[500]:.3f} x")
    command = build_command("watch", image_directory, "--project", root / "project", "--model", model)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for inspected_count in range(1, 5001):
            process.stdout.readline()
            if inspected_count in (500, 2000, 5000):
                resident_gb = psutil.Process(process.pid).memory_info().rss / 1e9
                print(f"watch, after {inspected_count}: {resident_gb:.3f} GB", flush=True)
        process.terminate()
