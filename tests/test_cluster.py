"""The options of the Ray task. No test here starts a cluster."""

import pytest
import ray
from ray.remote_function import RemoteFunction

from coevoad.cluster import distribute_work
from coevoad.errors import CoevoadError


@pytest.mark.parametrize(("device", "gpu_count"), [("cpu", 0), ("cuda", 1)])
def test_ray_worker_is_reused_for_all_items(monkeypatch, device, gpu_count):
    def get_effective_options(task, *_, **__):
        return task._num_gpus, task._max_calls

    monkeypatch.setenv("COEVOAD_DEVICE", device)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 1, "GPU": 1})
    monkeypatch.setattr(ray, "put", lambda value: value)
    monkeypatch.setattr(ray, "get", lambda value: value)
    monkeypatch.setattr(RemoteFunction, "_remote", get_effective_options)
    # A worker exits after `max_calls` tasks, unless that is 0.
    assert list(distribute_work(str, range(3), "mocked")) == [(gpu_count, 0)] * 3


@pytest.mark.parametrize("address", ["", "local"])
def test_address_that_would_start_a_cluster_is_rejected(monkeypatch, address):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))
    with pytest.raises(CoevoadError, match="address of a running cluster"):
        list(distribute_work(str, range(3), address))
