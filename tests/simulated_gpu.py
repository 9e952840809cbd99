"""A simulated CUDA device, which finds device mismatches on a machine without a GPU.

Fake and meta tensors have no values, and training and the search branch on values. So here every tensor stays on the
CPU, and one that was moved to CUDA only carries a flag, which operations propagate and check.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
_CROSS_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}


class SimulatedGpu(TorchFunctionMode):
    """Inside this context, an operation raises where it would on CUDA. `operation_count` counts those on the device."""

    operation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__ + name
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_on_device = any(map(is_on_gpu, tensors))
        if name in ("to", "cpu"):
            return _move_tensor(args[0], *([CPU] if name == "cpu" else args[1:]), **kwargs)
        if name == "data__set__":
            args[0].is_on_simulated_gpu = is_on_gpu(args[1])
            return function(*args)
        if is_on_device and name in ("device__get__", "is_cpu__get__"):
            return CUDA if name == "device__get__" else False
        if is_on_device and name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to NumPy")
        if name in _CROSS_DEVICE_FUNCTIONS:
            is_on_device = is_on_gpu(args[0])
        elif is_on_device:
            _validate_devices(name, tensors, args)
        if kwargs.get("device") is not None and name != "_parse_to":
            is_on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if is_on_device else kwargs["device"]
        result = function(*args, **kwargs)
        self.operation_count += is_on_device
        for leaf in tree_leaves(result) if is_on_device else ():
            if isinstance(leaf, Tensor):
                leaf.is_on_simulated_gpu = True
        return result


def is_on_gpu(tensor):
    return getattr(tensor, "is_on_simulated_gpu", False)


def _move_tensor(tensor, *args, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    is_on_device = is_on_gpu(tensor) if device is None else device.type == "cuda"
    if args and isinstance(args[0], Tensor):
        is_on_device = is_on_gpu(args[0])
    result = tensor.to(dtype or tensor.dtype, copy=is_on_device != is_on_gpu(tensor))
    result.is_on_simulated_gpu = is_on_device
    return result


def _validate_devices(name, tensors, args):
    """As on CUDA, a scalar may be on the CPU, and so may the indices into a tensor on the device."""
    if name == "__getitem__":
        tensors = args[:1]
    elif name == "__setitem__":  # An assignment to a slice copies between devices.
        tensors = [args[0], args[2]] if any(isinstance(leaf, Tensor) for leaf in tree_leaves(args[1])) else []
    if any(isinstance(tensor, Tensor) and tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda and cpu")
