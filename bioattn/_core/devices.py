"""Select and validate a torch device, and query its memory."""

import functools
import math
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from bioattn._core.errors import InputError, format_option, make_unknown_choice_error, summarize_error
from bioattn._core.logging import logger

CPU = torch.device("cpu")
NO_GPU_MESSAGE = "torch finds no CUDA device; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
NO_CUDA_BUILD_MESSAGE = (
    f"torch {torch.__version__} was built without CUDA, as PyPI's is on Windows; "
    "install a CUDA build with the command from https://pytorch.org/get-started/locally/"
)


class DeviceOutOfMemoryError(InputError):
    """A GPU has run out of memory."""


def find_device(name: str | None) -> torch.device:
    """Return the validated device called `name` or, by default, the first working GPU, or else the CPU."""
    if name in (None, "auto"):
        return _select_default_device()
    available = [*_list_gpus(), CPU]
    for device in available:
        if str(name) in (str(device), str(device).removesuffix(":0")):
            try:
                _validate_device(device)
            except InputError as error:
                raise InputError(f"{error}; give {format_option('device', 'cpu')}") from error
            return device
    if str(name).partition(":")[0] == "cuda" and not any(device.type == "cuda" for device in available):
        message = NO_GPU_MESSAGE if torch.backends.cuda.is_built() else NO_CUDA_BUILD_MESSAGE
        raise InputError(f"cannot use {name}: {message}; or give {format_option('device', 'cpu')}")
    raise make_unknown_choice_error("device", name, available)


def _list_gpus() -> list[torch.device]:
    """List the CUDA and MPS devices, including any that this build of torch has no kernels for."""
    with warnings.catch_warnings(action="ignore"):
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [*gpus, torch.device("mps", 0)] if torch.backends.mps.is_available() else gpus


@functools.cache  # so that a process uses one default and logs its reason once
def _select_default_device() -> torch.device:
    """Return the first GPU that passes validation, or else the CPU, and log why any GPU was skipped."""
    selected, notes = CPU, []
    for device in _list_gpus():
        try:
            _validate_device(device)
        except InputError as error:
            notes.append(str(error))
        else:
            selected = device
            break
    if not _list_gpus() and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        notes.append(NO_CUDA_BUILD_MESSAGE)
    if notes:
        logger.info(f"Running on {selected}, since {'; '.join(notes)}.")
    return selected


@functools.cache  # exceptions are not memoized, so a transient failure is retried
def _validate_device(device: torch.device) -> None:
    """Raise an InputError unless a small gradient on `device` is within 1% of the CPU's."""
    if device == CPU:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            actual = _compute_test_gradient(device)
    except Exception as error:  # torch raises several kinds for a missing driver, kernel or library
        raise InputError(f"{device} fails a trial pass ({summarize_error(error)})") from error
    expected = _compute_test_gradient(CPU)
    if not (actual - expected).norm() < 0.01 * expected.norm():
        raise InputError(f"{device} gives wrong numbers in a trial pass")


@torch.inference_mode(False)
@torch.enable_grad()
def _compute_test_gradient(device: torch.device) -> Tensor:
    """Differentiate a fixed convolution and matrix product, which exercise cuDNN and cuBLAS."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, generator=generator).to(device) for size in ((2, 8, 9, 9), (8, 8, 3, 3)))
    maps = functional.conv2d(x, weight.requires_grad_()).relu().flatten(1)
    return torch.autograd.grad((maps @ maps.T).sum(), weight)[0].cpu()


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return the fastest memory format that is correct on `device`."""
    # On MPS, channels-last gives wrong gradients in batch normalization and average pooling.
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def get_free_memory(device: torch.device) -> float:
    """Return the bytes that can still be allocated on a GPU, or infinity for the CPU."""
    if device.type == "cuda":
        unused_reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_reserve
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return math.inf


@contextmanager
def wrap_out_of_memory_errors() -> Iterator[None]:
    """Convert an out-of-memory error in the block, user code included, to a DeviceOutOfMemoryError."""
    try:
        yield
    except (RuntimeError, InputError) as error:
        if "out of memory" not in str(error):  # MPS raises a plain RuntimeError
            raise
        raise DeviceOutOfMemoryError(
            f"the GPU is out of memory; close whatever else uses it, or give {format_option('device', 'cpu')}"
        ) from error
