"""A killed process, a full disk or a corrupt file gives the correct result or a clear error."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from miniatures import QUICK_CONFIG, QUICK_PAPER_CONFIG, create_surface, save_image

import coevoad
from coevoad.cluster import distribute_work
from coevoad.hashing import hash_values
from coevoad.io.atomic import write_atomically
from coevoad.io.cache import ArrayCache, reserve_cache_space
from coevoad.model.serialization import read_model, serialize_model
from coevoad.training.checkpoint import Checkpoint

KILL_COUNT = int(os.environ.get("COEVOAD_TEST_KILLS", 2))


def read_directory_contents(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def start_command(*arguments):
    return subprocess.Popen([sys.executable, "-m", "coevoad", *map(str, arguments)], stdout=subprocess.DEVNULL)


def wait_for_file(path, process):
    """Return the monotonic time at which `path` appeared or `process` exited."""
    while not path.exists() and process.poll() is None:
        time.sleep(0.002)
    return time.monotonic()


@pytest.fixture
def image_paths(tmp_path):
    images = (create_surface(seed, defect_box=(9, 9, 30, 30) if seed % 3 else None) for seed in range(24))
    return [save_image(tmp_path / "images" / f"{index:02}.png", image) for index, image in enumerate(images)]


@pytest.mark.parametrize(
    ("command", "first_file", "last_file"),
    [("detect", "{}/.coevoad-run.jsonl", "report.html"), ("evolve", "{}.unfinished/run.json", "model.json")],
    ids=["detect", "evolve"],
)
def test_killed_run_resumes_to_same_output(cli, command, first_file, last_file, tiny, source, image_paths, tmp_path):
    arguments = [command, image_paths[0].parent if command == "detect" else source, "--model", tiny, "--out"]
    expected_directory = tmp_path / "uninterrupted"
    assert cli(*arguments, expected_directory).status == 0  # This also fills the caches, so the timing is repeatable.
    process = start_command(*arguments, timed_directory := tmp_path / "timed")
    start_time = wait_for_file(Path(first_file.format(timed_directory)), process)
    duration = wait_for_file(timed_directory / last_file, process) - start_time
    assert process.wait() == 0
    for trial, fraction in enumerate(np.random.default_rng(0).random(KILL_COUNT)):
        process = start_command(*arguments, output_directory := tmp_path / f"killed{trial}")
        wait_for_file(Path(first_file.format(output_directory)), process)
        time.sleep(fraction * duration)
        process.send_signal(signal.SIGKILL)
        process.wait()
        rerun = cli(*arguments, output_directory)
        assert rerun.status == 0 or "already holds a model" in rerun.err
        assert read_directory_contents(output_directory) == read_directory_contents(expected_directory)


def test_detect_resumes_after_truncated_line_only_with_same_inputs(detector, image_paths, tmp_path, monkeypatch):
    expected_rows, output_directory = list(coevoad.detect_files(detector, image_paths)), tmp_path / "out"
    interrupted_run = coevoad.detect_files(detector, image_paths, out=output_directory)
    list(islice(interrupted_run, 20))
    with pytest.raises(coevoad.CoevoadError, match="another run"):
        next(coevoad.detect_files(detector, image_paths, out=output_directory))
    interrupted_run.close()
    journal_path = output_directory / ".coevoad-run.jsonl"
    journal_path.write_bytes(journal_path.read_bytes()[:-9])
    for other_detector, other_paths, message in (
        (detector.with_thresholds(0, 0), image_paths, "settings"),
        (detector, image_paths[1:], "inputs"),
    ):
        with pytest.raises(coevoad.CoevoadError, match=message):
            next(coevoad.detect_files(other_detector, other_paths, out=output_directory))
    inspected_paths, detect_many = [], detector.detect_many

    def record_and_detect(paths, name):
        inspected_paths.extend(paths)
        return detect_many(paths, name)

    monkeypatch.setattr(detector, "detect_many", record_and_detect)
    assert list(coevoad.detect_files(detector, image_paths, out=output_directory)) == expected_rows
    assert inspected_paths == image_paths[19:]


def test_training_resumes_from_last_epoch(source, backbones, tmp_path, monkeypatch):
    options = {"preset": "paper", "backbone": backbones["clip"], "config": QUICK_PAPER_CONFIG}
    write_step = Checkpoint.write_step

    def write_step_and_interrupt(*arguments):
        write_step(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write_step", write_step_and_interrupt)
        coevoad.train(source, out=tmp_path / "model", **options)
    with pytest.raises(coevoad.CoevoadError, match="differs in its settings"):
        coevoad.train(source, out=tmp_path / "model", seed=5, **options)
    resumed_model = coevoad.train(source, out=tmp_path / "model", **options)
    assert serialize_model(resumed_model) == serialize_model(coevoad.train(source, **options))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_corrupt_cache_changes_no_result(tiny, target, tmp_path, monkeypatch):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path))
    expected = coevoad.evaluate(target, tiny)
    cache_paths = [path for path in tmp_path.rglob("*") if path.suffix in (".npz", ".bin")]
    assert len(cache_paths) > 1
    for index, path in enumerate(cache_paths):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 0x7F
        path.write_bytes(content if index % 2 else content[: len(content) // 2])
    assert coevoad.evaluate(target, tiny) == expected


def test_flipped_bit_in_cache_entry_never_gives_wrong_values(tmp_path, monkeypatch):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path))
    cache, values = ArrayCache("test"), np.arange(3000.0)
    cache.store_entry(key := hash_values("key"), [values])
    assert np.array_equal(cache.load_entry(key), [values])
    (path,) = tmp_path.rglob("*.npz")
    content = path.read_bytes()
    for offset in (*range(200), *range(len(content) - 400, len(content))):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        entry = cache.load_entry(key)
        assert entry is None or np.array_equal(entry, [values])


def test_cache_respects_max_size_with_two_writers(tmp_path, monkeypatch):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path))
    monkeypatch.setenv("COEVOAD_CACHE_GB", "0.0002")

    def write_and_read_entries(_):
        """Return the number of cache hits."""
        cache, hit_count = ArrayCache("test"), 0
        for index in range(80):
            cache.store_entry(hash_values(index), [np.full(1000, index)])
            if (entry := cache.load_entry(hash_values(index // 2))) is not None:
                assert np.array_equal(entry, [np.full(1000, index // 2)])
                hit_count += 1
        return hit_count

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(write_and_read_entries, range(2))) >= 10
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.npz")) < 220_000


@pytest.mark.parametrize("has_user_limit", [False, True])
def test_reservation_raises_default_cache_limit_until_released(tmp_path, monkeypatch, caplog, has_user_limit):
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path))
    monkeypatch.setattr("coevoad.io.cache.DEFAULT_MAX_SIZE_GB", 0.0002)
    if has_user_limit:
        monkeypatch.setenv("COEVOAD_CACHE_GB", "0.0002")

    def can_store_all_entries():
        cache = ArrayCache("test")
        for index in range(60):
            cache.store_entry(hash_values(index), [np.full(1000, index)])
        return all(hash_values(index) in cache for index in range(60))

    with reserve_cache_space(60 * 8000):
        assert can_store_all_entries() != has_user_limit
    assert ("several times" in caplog.text) == has_user_limit
    assert not can_store_all_entries()


@pytest.mark.parametrize("is_directory", [False, True])
def test_atomic_write_syncs_content_before_rename(tmp_path, monkeypatch, is_directory):
    was_renamed_by_inode, path = {}, tmp_path / "new"

    def record_fsync(descriptor):
        was_renamed_by_inode[os.fstat(descriptor).st_ino] = path.exists()

    monkeypatch.setattr(os, "fsync", record_fsync)
    with write_atomically(path) as temporary_path:
        if is_directory:
            temporary_path.mkdir()
        (temporary_path / "inner" if is_directory else temporary_path).write_text("content")
    content_inodes = [written_path.stat().st_ino for written_path in (path, *path.rglob("*"))]
    assert was_renamed_by_inode == dict.fromkeys(content_inodes, False) | {tmp_path.stat().st_ino: True}


def test_full_disk_changes_no_result_and_no_stored_model(cli, tiny, target, tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    model_directory, expected = shutil.copytree(tiny, tmp_path / "model"), coevoad.evaluate(target, tiny)
    monkeypatch.setenv("COEVOAD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    monkeypatch.setattr(np, "savez", raise_disk_full)
    assert coevoad.evaluate(target, tiny) == expected
    run = cli("adapt", target / "sheet/train", "--model", model_directory, "--out", model_directory, "--overwrite")
    assert (run.status, "No space left" in run.err) == (2, True)
    assert read_directory_contents(model_directory) == read_directory_contents(tiny)


@pytest.mark.parametrize("file_name", ["model.json", "rules.json", "weights.safetensors"])
def test_load_error_names_truncated_file(tiny, tmp_path, file_name):
    path = shutil.copytree(tiny, tmp_path / "model") / file_name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(coevoad.CoevoadError, match=file_name):
        coevoad.load(tmp_path / "model")


def test_load_rejects_newer_format_version(tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "model") / "model.json").write_text(json.dumps({"format_version": 7}))
    with pytest.raises(coevoad.CoevoadError, match="format version is 7"):
        coevoad.load(tmp_path / "model")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The address of a Ray cluster with two CPUs."""
    import ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "the head would listen on an external address"
    # Without this file in its home, Ray's head queries cloud metadata servers, even with usage statistics disabled.
    home_directory = tmp_path_factory.mktemp("ray_home")
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home_directory))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        context = ray.init(
            "local", num_cpus=2, include_dashboard=False, object_store_memory=200_000_000, _node_ip_address="127.0.0.1"
        )
    assert context.address_info["gcs_address"].startswith("127.0.0.1:")
    with pytest.MonkeyPatch.context() as patch:  # Child processes need the token that Ray generated for this cluster.
        patch.setenv("RAY_AUTH_TOKEN_PATH", str(home_directory / ".ray" / "auth_token"))
        yield context.address_info["gcs_address"]
        ray.shutdown()


def test_ray_gives_same_rows_when_worker_is_killed(cluster, detector, image_paths):
    import psutil

    rows = coevoad.detect_files(detector, image_paths, ray=cluster)
    first_row = next(rows)
    workers = [
        child
        for child in psutil.Process().children(recursive=True)
        if child.name().startswith("ray::") and "Agent" not in child.name()
    ]
    max(workers, key=lambda worker: worker.memory_info().rss).kill()
    assert [first_row, *rows] == list(coevoad.detect_files(detector, image_paths))


def test_ray_worker_uses_one_thread_and_no_gpu(cluster, tiny, monkeypatch):
    def get_worker_resources(model):
        import ray
        import torch

        detector = coevoad.load(model)
        detector.warm_up()
        runners = detector.predictor.encoders.runners
        compiled_models = [getattr(runner.inference_function, "compiled_model", None) for runner in runners]
        thread_counts = {model.get_property("INFERENCE_NUM_THREADS") for model in compiled_models if model}
        return thread_counts | {torch.get_num_threads()}, os.environ["COEVOAD_DEVICE"], ray.get_gpu_ids()

    assert list(distribute_work(get_worker_resources, [tiny], cluster)) == [({1}, "cpu", [])]
    monkeypatch.setenv("COEVOAD_DEVICE", "cuda")
    with pytest.raises(coevoad.CoevoadError, match="has no GPU"):
        list(distribute_work(get_worker_resources, [tiny], cluster))


def test_evolve_on_ray_matches_local_result(cluster, trained, tiny, source):
    model = coevoad.evolve(source, trained, config=QUICK_CONFIG, ray=cluster)
    assert serialize_model(model) == serialize_model(read_model(tiny))


def test_train_command_on_ray_matches_local_result(cluster, source, backbones, tmp_path):
    config_path, names = tmp_path / "quick.toml", [backbones["siglip"], backbones["dinov2"]]
    config_path.write_text("drawn = 2\npainted = 0\nint8_images = 0")
    options = ["--backbone", names[0], "--backbone", names[1], "--config", config_path, "--seed", 7]
    assert start_command("train", source, "--out", tmp_path / "model", "--ray", cluster, *options).wait() == 0
    local_model = coevoad.train(source, backbone=names, config=config_path, seed=7)
    assert serialize_model(read_model(tmp_path / "model")) == serialize_model(local_model)
