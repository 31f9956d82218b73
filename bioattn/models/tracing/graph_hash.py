"""Hash a model's weights and the calls of its forward pass, which distinguish models with equal weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bioattn._core.cache_keys import hash_values
from bioattn.models.tracing.hooks import Event, ModuleOutput, trace_forward

Primitive = int | float | str | slice | torch.dtype | None  # the types that `repr` identifies


def to_byte_array(tensor: Tensor) -> np.ndarray:
    """Return a tensor's raw bytes, for hashing. Unlike `Tensor.numpy`, this supports bfloat16."""
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def hash_weight_sample(model: nn.Module) -> str:
    """Hash up to 64 values of each parameter, which takes a millisecond and distinguishes training runs."""
    flattened = (parameter.flatten() for parameter in model.parameters())
    return hash_values([to_byte_array(weights[:: len(weights) // 64 + 1].float()) for weights in flattened])


class CallTrace:
    """The torch calls of a forward pass, each with its arguments and the origin of its input tensors."""

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        self._origins = WeakIdKeyDictionary({tensor: name for name, tensor in model.named_parameters()})
        self._origins[inputs] = "input"
        self._calls: list[object] = []
        self._array_hashes: list[str] = []
        self._modules = [self._describe_module(module) for module in model.modules()]

    def add(self, event: Event) -> None:
        """Record a function call that returns or writes to a tensor. Other events are ignored."""
        if isinstance(event, ModuleOutput):
            return
        outputs = event.output if isinstance(event.output, tuple | list) else [event.output]
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        if tensors or event.name == "__setitem":
            self._calls.append([event.name, self._describe_value(event.args)])
        for index, tensor in enumerate(tensors):
            self._origins[tensor] = f"{len(self._calls)}.{index}"

    def hash_calls(self) -> str:
        """Hash the calls only. The hash is independent of the machine and of library versions."""
        return hash_values(self._calls)

    def hash_trace(self) -> str:
        """Hash the calls and their NumPy arguments. The hash is independent of the machine."""
        return hash_values(self._calls, self._array_hashes)

    def hash_with_modules(self) -> str:
        """Hash the trace with each module's bytecode and settings, which cover branches that did not run."""
        return hash_values(self._modules, self._calls, *self._array_hashes)

    def _describe_module(self, module: nn.Module) -> object:
        """Return a module's class name, primitive attributes and `forward` bytecode as JSON values."""
        settings = {name: value for name, value in vars(module).items() if isinstance(value, Primitive)}
        code = getattr(module.forward, "__code__", None)
        bytecode = [code.co_code.hex(), code.co_names, self._describe_value(code.co_consts)] if code else []
        return [type(module).__name__, repr(settings | {"training": False}), bytecode]

    def _describe_value(self, value: Any) -> object:
        """Return a call's argument `value` as JSON values, a tensor by origin. Record NumPy hashes apart."""
        if isinstance(value, Tensor):
            return self._origins.get(value) or hash_values(to_byte_array(value))
        if isinstance(value, tuple | list):
            return [self._describe_value(item) for item in value]
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, Primitive):
            is_numeric = value.dtype.kind in "biufc"
            self._array_hashes.append(hash_values(np.asarray(value) if is_numeric else str(value)))
        return repr(value) if isinstance(value, Primitive) or value is ... else type(value).__name__


def record_call_trace(model: nn.Module, inputs: Tensor) -> CallTrace:
    """Run `model` on `inputs` in eval mode, and return the trace of its calls."""
    trace = CallTrace(model, inputs)
    trace_forward(model, inputs, trace.add)
    return trace
