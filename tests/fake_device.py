"""A fake GPU: tensors stay on the CPU, and those on the device are tracked by their storage.

Like a GPU, it raises on mixed devices, on conversion to NumPy, and when out of memory. As `mps` it also
rejects float64, and channels-last tensors where MPS computes wrong gradients. It runs no GPU kernel.
"""

import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bioattn._core import devices, precision

aten, CPU = torch.ops.aten, torch.device("cpu")
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
"""Operators whose indices may be on the CPU."""
MPS_CHANNELS_LAST_BUGS = {
    aten.native_batch_norm_backward,
    aten.avg_pool2d_backward,
    aten._adaptive_avg_pool2d_backward,
}


class FakeDevice:
    """The state of the fake device. `kind` is `cuda` or `mps`."""

    def __init__(self, kind):
        self.device, self.paused = torch.device(kind, 0), False
        self.free_bytes = 5e7
        """The free memory that it reports."""
        self.max_tensor_bytes = float("inf")
        """Allocating a larger tensor raises an out-of-memory error."""
        self.errors = []
        """The message of every error raised, in case the code under test catches it."""
        self._storages = weakref.WeakSet()

    def contains(self, tensor):
        with torch._C.DisableTorchFunction():
            return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.untyped_storage() in self._storages

    def register(self, tensor):
        """Mark `tensor` as being on the device, and return it."""
        with torch._C.DisableTorchFunction():
            if tensor.nbytes > self.max_tensor_bytes:
                raise torch.OutOfMemoryError("CUDA out of memory")
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                self.raise_error("MPS has no float64")
            self._storages.add(tensor.untyped_storage())
        return tensor

    def raise_error(self, message):
        self.errors.append(message)
        raise RuntimeError(message)


class _PlacementMode(TorchFunctionMode):
    """Intercepts the Python-level calls that query a tensor's device or move a tensor."""

    def __init__(self, fake_device):
        super().__init__()
        self.fake_device = fake_device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        fake_device, kwargs = self.fake_device, dict(kwargs or {})
        if fake_device.paused:
            return function(*args, **kwargs)
        is_on_device = bool(args) and isinstance(args[0], Tensor) and fake_device.contains(args[0])
        if is_on_device and function == Tensor.device.__get__:
            return fake_device.device
        if is_on_device and function == Tensor.is_cpu.__get__:
            return False
        if is_on_device and function in (Tensor.numpy, Tensor.__array__):
            fake_device.raise_error(f"a tensor on {fake_device.device} cannot become a NumPy array")
        if function is Tensor.cpu:
            return self._move_tensor(args[0], CPU)
        if function is Tensor.to:
            return self._convert(*args, **kwargs)
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        requested_device = torch.device(kwargs["device"]) if kwargs.get("device") else None
        if requested_device == fake_device.device or (is_on_device and function is Tensor.new_tensor):
            return fake_device.register(function(*args, **kwargs | {"device": CPU}))
        return function(*args, **kwargs)

    def _convert(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and self.fake_device.contains(args[0]):
            device = self.fake_device.device
        converted = tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return converted if device is None else self._move_tensor(converted, device)

    def _move_tensor(self, tensor, device):
        if device.type == "meta":
            return tensor.to(device)
        to_device = device.type == self.fake_device.device.type
        return (
            tensor
            if to_device == self.fake_device.contains(tensor)
            else _Move.apply(tensor, self.fake_device, to_device)
        )


class _Move(torch.autograd.Function):
    """A differentiable copy to or from the device."""

    @staticmethod
    def forward(context, tensor, fake_device, to_device):
        context.fake_device, context.to_device = fake_device, to_device
        with _pause_interception(fake_device):
            moved = tensor.clone()
        return fake_device.register(moved) if to_device else moved

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, context.fake_device, not context.to_device), None, None


class _DispatchMode(TorchDispatchMode):
    """Checks every operator, including in backward passes, and marks the outputs of on-device inputs."""

    def __init__(self, fake_device):
        super().__init__()
        self.fake_device = fake_device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        fake_device, kwargs, kind = self.fake_device, kwargs or {}, function.overloadpacket
        tensors = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)]
        if fake_device.paused or not any(map(fake_device.contains, tensors)):
            return function(*args, **kwargs)
        if kind is aten.copy_:
            return function(*args, **kwargs)
        if kind in INDEXING_OPERATORS and fake_device.contains(args[0]):
            tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        if any(tensor.ndim and tensor.numel() and not fake_device.contains(tensor) for tensor in tensors):
            fake_device.raise_error(f"{function} mixes tensors on {fake_device.device} and on the CPU")
        if (
            fake_device.device.type == "mps"
            and kind in MPS_CHANNELS_LAST_BUGS
            and not args[1].is_contiguous()
        ):
            fake_device.raise_error(f"{function} is wrong on MPS in channels-last")
        outputs = function(*args, **kwargs)
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, Tensor):
                fake_device.register(tensor)
        return outputs


@contextmanager
def _pause_interception(fake_device):
    """Disable interception within the block."""
    was_paused, fake_device.paused = fake_device.paused, True
    try:
        yield
    finally:
        fake_device.paused = was_paused


def clear_device_caches():
    """Clear the memoized device selection and throughput measurements."""
    for function in (
        devices._select_default_device,
        devices._validate_device,
        precision.measure_throughput,
    ):
        function.cache_clear()


@contextmanager
def use_fake_device(kind):
    """Make the machine appear to have one device of `kind`, `cuda` or `mps`, within the block."""
    fake_device, export, generator = FakeDevice(kind), torch.export.export, torch.Generator
    module = torch.get_device_module(kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: int(kind == "cuda"))
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))  # no bfloat16 support
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (fake_device.free_bytes, 1e9))
        patch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        patch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
        patch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
        patch.setattr(torch.mps, "recommended_max_memory", lambda: fake_device.free_bytes)
        patch.setattr(torch.mps, "current_allocated_memory", lambda: 0)
        # The device shares the CPU's random generator.
        patch.setattr(module, "get_rng_state", lambda _: torch.get_rng_state())
        patch.setattr(module, "set_rng_state", lambda state, _: torch.set_rng_state(state))
        patch.setattr(
            torch, "Generator", type("Generator", (generator,), {"__new__": lambda *_: generator()})
        )
        patch.setattr(
            torch.export, "export", lambda *a, **k: _pause_interception(fake_device)(export)(*a, **k)
        )
        clear_device_caches()
        try:
            with _PlacementMode(fake_device), _DispatchMode(fake_device):
                yield fake_device
        finally:
            clear_device_caches()
