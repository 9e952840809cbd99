"""Runs a torch module in the fastest available runtime: OpenVINO on a CPU that it supports, and torch otherwise."""

import gc
import importlib.metadata
import importlib.util
import logging
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from coevoad.encoders.hardware import Precision, get_compute_dtype, get_device
from coevoad.errors import CoevoadError
from coevoad.hashing import DIGEST_PATTERN, hash_values
from coevoad.io.atomic import write_atomically
from coevoad.io.paths import get_cache_root

InferenceFunction = Callable[[Tensor], Sequence[Tensor]]
ModuleFactory = Callable[[], nn.Module]
_GRAPH_VERSION = 4  # Increment this when a traced module changes what it computes.
_MAX_CACHED_GRAPH_COUNT = 12
logger = logging.getLogger(__name__)


def get_runtime_name(precision: Precision) -> str:
    """Return the runtime and data type, such as "torch float32". Cache keys include it, since it affects results."""
    is_openvino = precision == "auto" and get_device().type == "cpu" and importlib.util.find_spec("openvino")
    return f"{'openvino' if is_openvino else 'torch'} {str(get_compute_dtype(precision)).removeprefix('torch.')}"


def uses_openvino(precision: Precision) -> bool:
    return get_runtime_name(precision).startswith("openvino")


def create_inference_function(
    build_module: ModuleFactory,
    example_input: np.ndarray,
    cache_key: str,
    precision: Precision,
    dynamic_batch: bool = False,
) -> InferenceFunction:
    """Return a function from a batch of inputs to the module's float32 outputs on the current device.

    Args:
        build_module: Creates the module. It is not called if a compiled graph is cached under `cache_key`.
        example_input: One input, without the batch dimension.
        cache_key: Identifies the module that `build_module` creates.
        precision: "fp32" selects torch in float32, and "auto" the fastest runtime and data type.
        dynamic_batch: Compile for any batch size. Otherwise OpenVINO runs one input at a time, which suits images.
    """
    if uses_openvino(precision):
        return _load_or_compile_graph(build_module, example_input[None], cache_key, dynamic_batch)
    module, dtype = build_module().to(get_device()), get_compute_dtype(precision)

    def run_module(batch: Tensor) -> list[Tensor]:
        with torch.no_grad(), torch.autocast(get_device().type, dtype, enabled=dtype != torch.float32):
            return [output.float() for output in module(batch.to(get_device()))]

    return run_module


def import_openvino() -> Any:
    # OpenVINO sends usage data on import, unless this package is missing and it falls back to a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def _load_or_compile_graph(
    build_module: ModuleFactory, example_batch: np.ndarray, cache_key: str, dynamic_batch: bool
) -> InferenceFunction:
    core, input_shape = import_openvino().Core(), [-1 if dynamic_batch else 1, *example_batch.shape[1:]]
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if get_compute_dtype("auto") == torch.bfloat16 else "f32",
    }
    cpu_properties = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    graph_key = hash_values(
        cache_key, input_shape, _GRAPH_VERSION, importlib.metadata.version("openvino"), cpu_properties
    )
    directory = get_cache_root() / "graphs" / graph_key
    blob = _read_cached_graph(directory)
    if blob is None:
        logger.info("Compiling a backbone for this processor. That is done once, and takes a few seconds.")
        stream = core.compile_model(
            _convert_module(core, build_module, example_batch, input_shape), "CPU", options
        ).export_model()
        blob = np.frombuffer(stream.getbuffer(), np.uint8)
        with suppress(OSError):  # If the cache is not writable, the next process compiles again.
            _write_cached_graph(blob, directory)
    return _CompiledGraph(core, blob, options, dynamic_batch)


class _CompiledGraph:
    """Deserializes `blob` in a background thread. That uses one core, so the next graph can load concurrently."""

    def __init__(self, core: Any, blob: np.ndarray, options: dict[str, Any], dynamic_batch: bool) -> None:
        # The compiled model reads its weights from `blob` without copying them, so this reference must outlive it.
        self._blob, self._dynamic_batch = import_openvino().Tensor(blob, shared_memory=True), dynamic_batch
        self._deserialize_model = partial(core.import_model, self._blob, "CPU", options)
        self._future = ThreadPoolExecutor(1).submit(self._deserialize_model)

    @cached_property
    def compiled_model(self) -> Any:
        # A failed attempt is retried, so that one out-of-memory error does not fail every later image.
        return self._deserialize_model() if self._future.exception() else self._future.result()

    @cached_property
    def _infer_request(self) -> Any:
        return self.compiled_model.create_infer_request()

    def __call__(self, batch: Tensor) -> list[Tensor]:
        if self._dynamic_batch or len(batch) == 1:
            return [torch.from_numpy(output) for output in self._infer_request.infer([batch.numpy()]).to_tuple()]
        outputs_per_item = [self(item[None]) for item in batch]
        return [torch.cat(outputs) for outputs in zip(*outputs_per_item, strict=True)]


def _convert_module(core: Any, build_module: ModuleFactory, example_batch: np.ndarray, input_shape: list[int]) -> Any:
    # A round trip through OpenVINO's file format changes a graph's rounding, and the published figures include it.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _save_traced_module(build_module(), torch.tensor(example_batch), input_shape, directory / "graph.xml")
        gc.collect()  # A trace is a reference cycle that holds several copies of the weights.
        return core.read_model((directory / "graph.xml").read_bytes(), (directory / "graph.bin").read_bytes())


def _save_traced_module(module: nn.Module, example_batch: Tensor, input_shape: list[int], path: Path) -> None:
    openvino = import_openvino()
    dynamic_shape = {0: Dim.DYNAMIC} if input_shape[0] == -1 else None
    if dynamic_shape:
        example_batch = torch.cat([example_batch, example_batch])  # torch.export specializes a dimension of size 1.
    with torch.no_grad():
        program = torch.export.export(module.eval(), (example_batch,), dynamic_shapes=[dynamic_shape])
    graph = openvino.convert_model(program, input=[input_shape])
    try:
        openvino.save_model(graph, path, compress_to_fp16=False)
    except RuntimeError as error:
        raise CoevoadError(f"not enough disk space in {path.parent} to compile the model") from error


def _read_cached_graph(directory: Path) -> np.ndarray | None:
    """Return the memory-mapped blob, or None if it is missing or corrupt."""
    with suppress(OSError, ValueError):
        blob = np.memmap(directory / "graph.bin", np.uint8, "c")
        if (directory / "checksum").read_text() == str(zlib.crc32(blob.data)):
            with suppress(OSError):
                os.utime(directory)
            return blob
    return None


def _write_cached_graph(blob: np.ndarray, directory: Path) -> None:
    """Store `blob`, and evict the least recently used graphs."""
    with write_atomically(directory, durable=False) as temporary_directory:
        temporary_directory.mkdir()
        (temporary_directory / "graph.bin").write_bytes(blob.data)
        (temporary_directory / "checksum").write_text(str(zlib.crc32(blob.data)))
    newest_first = sorted(directory.parent.glob(DIGEST_PATTERN), key=lambda path: -path.stat().st_mtime)
    for stale_directory in newest_first[_MAX_CACHED_GRAPH_COUNT:]:
        shutil.rmtree(stale_directory, ignore_errors=True)
