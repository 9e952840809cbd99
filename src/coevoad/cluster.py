"""Maps a function over items, in this process or on a Ray cluster, and yields the results in input order."""

import logging
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from coevoad.errors import CoevoadError, format_error, require_extra

_MAX_RETRIES = 10
_PENDING_TASKS_PER_CPU = 4
# In a worker process: the function of the current job, by job ID.
_worker_functions: dict[str, Callable[[Any], Any]] = {}


def distribute_work[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], address: str | None
) -> Iterator[Output]:
    """Yield `function(item)` for each item, on the Ray cluster at `address`, or in this process if that is None.

    Each worker deserializes `function` once and reuses it, so it can load its encoders on the first call.
    """
    if address is None:
        yield from map(function, items)
        return
    ray = _connect_to_cluster(address)
    device = get_worker_device()
    if device == "cuda" and not ray.cluster_resources().get("GPU"):
        raise CoevoadError(f"COEVOAD_DEVICE requests CUDA, and the Ray cluster at {address} has no GPU")
    # max_calls=0 is unlimited. Ray's default for a GPU task is 1, which would reload the encoders for every item.
    task = ray.remote(max_calls=0, max_retries=_MAX_RETRIES, num_cpus=1, num_gpus=int(device == "cuda"))(_run_task)
    function_reference, job_id = ray.put(function), uuid.uuid4().hex
    max_pending_count = _PENDING_TASKS_PER_CPU * max(int(ray.cluster_resources().get("CPU", 1)), 1)
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(task.remote(job_id, [function_reference], device, item))
            if len(pending) >= max_pending_count:
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        raise CoevoadError(f"a Ray worker failed: {format_error(cause)}") from error


def get_worker_device() -> str:
    """Workers use a GPU only if COEVOAD_DEVICE requests one: each loads its own encoders, and a few would fill it."""
    return "cuda" if os.environ.get("COEVOAD_DEVICE", "").startswith("cuda") else "cpu"


def _run_task(job_id: str, function_references: list[Any], device: str, item: object) -> object:
    """The function's one reference is in a list, because Ray would resolve a bare reference for every item."""
    import ray
    import torch

    if job_id not in _worker_functions:
        os.environ["COEVOAD_DEVICE"] = device
        torch.set_num_threads(1)  # Ray starts one worker per core. OpenVINO follows this setting.
        _worker_functions.clear()
        _worker_functions[job_id] = ray.get(function_references[0])
    return _worker_functions[job_id](item)


def _connect_to_cluster(address: str) -> Any:
    """Return the `ray` module, initialized."""
    if address in ("", "local"):  # Ray would start a head, which queries the cloud metadata addresses.
        raise CoevoadError(f"ray must be auto or the address of a running cluster, not {address!r}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with require_extra("ray"):
        import ray
    if not ray.is_initialized():
        try:
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise CoevoadError(f"no Ray cluster answers at {address}: {format_error(error)}") from error
    return ray
