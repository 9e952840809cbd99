"""The device, data type and batch size that the encoders use, and the CPU's integer instructions."""

import os
from typing import Literal

import torch

Precision = Literal["auto", "fp32"]


def get_device() -> torch.device:
    return torch.device(os.environ.get("COEVOAD_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu"))


def get_compute_dtype(precision: Precision) -> torch.dtype:
    """Return a 16-bit type only if the hardware supports it natively. Emulation is slower than float32."""
    if precision == "fp32":
        return torch.float32
    if get_device().type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def has_vnni() -> bool:
    """Return whether the CPU accumulates products of 8-bit integers in 32 bits."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))


def has_int8() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2"))


def get_batch_size() -> int:
    return 16 if get_device().type == "cuda" else 1
