"""Measures the server's latency relative to the Python API, then its responses and memory under 16 concurrent clients.

python benchmarks/service.py [MODEL] [SECONDS]
"""

import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from harness import build_command, measure_interleaved, write_synthetic_images

import coevoad

CLIENT_COUNT, MEMORY_SAMPLE_COUNT = 16, 5
model, duration_seconds = (sys.argv[1:] or ["default"])[0], float((sys.argv[2:] or [300])[0])
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]


def create_client():
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)


def post_image(http, path):
    return http.post("/detect", files={"file": (path.name, path.read_bytes())})


def wait_for_server(http):
    for _ in range(240):
        try:
            http.get("/health")
            return
        except httpx.ConnectError:
            time.sleep(0.5)


def run_client(expected_rows, deadline):
    """Post the images until `deadline`, and count the responses that are correct, incorrect or 503."""
    outcomes = Counter()
    with create_client() as http:
        while time.monotonic() < deadline:
            for path, expected_row in expected_rows.items():
                response = post_image(http, path)
                is_correct = response.status_code == 200 and response.json() == {"path": path.name} | expected_row
                outcomes["correct" if is_correct else "503" if response.status_code == 503 else "incorrect"] += 1
                time.sleep(0 if is_correct else 0.3)
    return outcomes


with tempfile.TemporaryDirectory() as directory, create_client() as http:
    paths, detector = write_synthetic_images(Path(directory), 4, (1024, 1024)), coevoad.load(model)
    expected_rows = {path: detector.detect(path).to_dict() for path in paths}
    server = subprocess.Popen(build_command("serve", "--model", model, "--port", port))
    try:
        wait_for_server(http)
        calls = {"api": lambda: detector.detect(paths[0]), "server": lambda: post_image(http, paths[0])}
        seconds = measure_interleaved(calls, 20)
        ratio = seconds["server"] / seconds["api"]
        print(f"API {seconds['api']:.3f} s, server {seconds['server']:.3f} s: {ratio:.3f} x", flush=True)
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            deadline, rss_gb = time.monotonic() + duration_seconds, []
            futures = [executor.submit(run_client, expected_rows, deadline) for _ in range(CLIENT_COUNT)]
            for _ in range(MEMORY_SAMPLE_COUNT):
                time.sleep(duration_seconds / MEMORY_SAMPLE_COUNT)
                rss_gb.append(round(psutil.Process(server.pid).memory_info().rss / 1e9, 3))
            print(dict(sum((future.result() for future in futures), Counter())), "GB over time:", rss_gb)
    finally:
        server.terminate()
        server.wait()
