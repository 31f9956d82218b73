"""Select a device's fastest dtype, and make its float32 arithmetic exact and deterministic."""

import functools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import functional

from bioattn._core.devices import get_free_memory, get_memory_format


@contextmanager
def enforce_strict_arithmetic(cudnn: bool = True) -> Iterator[None]:
    """Use deterministic kernels and IEEE float32 (not TF32) in the block. `cudnn=False` disables cuDNN."""
    backends: Any = torch.backends
    operations = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    operations += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
    with ExitStack() as stack:
        for operation in operations:
            _override_attribute(stack, operation, "fp32_precision", "ieee")
        _override_attribute(stack, backends.cudnn, "deterministic", True)
        _override_attribute(stack, backends.cudnn, "benchmark", False)
        if not cudnn:
            _override_attribute(stack, backends.cudnn, "enabled", False)
        yield


@contextmanager
def use_exportable_flags() -> Iterator[None]:
    """Make cuDNN's TF32 flags consistent in the block, since `torch.export` raises if they conflict."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        try:
            cudnn.allow_tf32  # noqa: B018
        except RuntimeError:
            for operation in (cudnn.conv, cudnn.rnn):
                _override_attribute(stack, operation, "fp32_precision", "tf32")
        yield


def _override_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Set the attribute `name` of `owner` to `value`, and restore it when `stack` is closed."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@functools.cache
def measure_throughput(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the multiply-accumulates per second of a typical 3 × 3 convolution."""
    is_cpu, memory_format = device.type == "cpu", get_memory_format(device)
    batch_size = 1 if is_cpu else int(min(256, 1 + get_free_memory(device) // 1e7))
    x = torch.ones(batch_size, 128, 32, 32, dtype=dtype, device=device).to(memory_format=memory_format)
    weight = x.new_ones(128, 128, 3, 3).to(memory_format=memory_format)
    # Measure one thread's CPU time, so that other load on the machine does not affect the choice of dtype.
    clock = time.thread_time if is_cpu else time.perf_counter
    thread_count, seconds = torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        for _ in range(3):
            start, repeats = clock(), 0
            while clock() - start < 0.015:
                functional.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()
                repeats += 1
            seconds.append((clock() - start) / repeats)
    finally:
        torch.set_num_threads(thread_count)
    return x.numel() * 128 * 9 / min(seconds) * (thread_count if is_cpu else 1)


def select_fastest_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return bfloat16 if `precision` allows it and `device` runs it clearly faster, and otherwise float32."""
    if precision == "float32" or device.type not in ("cuda", "cpu"):
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float32
    # A CPU that only emulates bfloat16 is slower in it.
    speedup = measure_throughput(device, torch.bfloat16) / measure_throughput(device, torch.float32)
    return torch.bfloat16 if speedup > 1.25 else torch.float32


def has_amx() -> bool:
    """Return whether the CPU has AMX, Intel's matrix multiplication instructions."""
    return bool(torch.cpu.get_capabilities().get("amx_tile", False))


def can_train_in_bfloat16(device: torch.device, min_map_width: int) -> bool:
    """Return whether bfloat16 gradients are reliable for feature maps at least `min_map_width` wide."""
    # On a CPU, torch 2.14 computes a wrong weight gradient for a 7 × 7 convolution on a map under 3 wide.
    return device.type != "cpu" or min_map_width >= 3
