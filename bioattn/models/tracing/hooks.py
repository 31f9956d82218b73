"""Observe and edit the activity in a forward pass of any torch model.

A *point* names a tensor by the call that produces it, since a module may be called more than once:

- `layer1.0.relu#2` is the output of that module's second call.
- `block:relu` is the output of a function that `block` calls, and `block:relu:input` is its input.
- If a module returns several tensors, `block` is the first, and the others are `block[1]` or `block[key]`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bioattn.models.tracing.output_tensors import KeyPath, find_tensors, format_key_path, replace_tensor

RECTIFIERS = frozenset("relu relu6 hardtanh leaky_relu prelu elu selu celu gelu silu mish hardswish".split())  # noqa: SIM905
WEIGHTED_FUNCTIONS = frozenset({"conv1d", "conv2d", "conv3d", "linear"})

_is_in_callback = ContextVar("is_in_callback", default=False)
"""Whether an edit or an event handler is running. Its torch calls are not part of the model's pass."""


class FunctionCall(NamedTuple):
    """Event: a torch function has returned."""

    point: str | None
    """None unless the function is in `RECTIFIERS` or `WEIGHTED_FUNCTIONS`."""
    name: str
    """Without trailing underscores: `relu` for `relu_`, and `__setitem` for `__setitem__`."""
    args: tuple[Any, ...]
    """The positional arguments, then the values of the keyword arguments, then their names."""
    output: Any


class ModuleOutput(NamedTuple):
    """Event: a module has returned a tensor. A module that returns several emits one event for each."""

    point: str
    module: nn.Module
    key_path: KeyPath
    output: Tensor


Edit = Callable[[Tensor], Tensor]
"""Maps the activity at a point to the activity that replaces it."""
Event = FunctionCall | ModuleOutput
EventHandler = Callable[[Event], None]


def get_input_point(point: str) -> str:
    """Return the point of the input of the function call at `point`."""
    return f"{point}:input"


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode within the block, and then restore the mode of each submodule."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def intercept_forward(
    model: nn.Module, edits: Mapping[str, Edit], handle_event: EventHandler = lambda event: None
) -> Iterator[None]:
    """Apply `edits`, keyed by point, and call `handle_event` in each pass of `model` within the block."""
    interceptor = _Interceptor(edits, handle_event)
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(interceptor.start_call, path)))
            hooks.enter_context(module.register_forward_hook(interceptor.finish_call, always_call=True))
        with interceptor:
            yield


@torch.no_grad()
def trace_forward(model: nn.Module, inputs: Tensor, handle_event: EventHandler) -> None:
    """Run one pass in eval mode, and call `handle_event` on each event. The model may overwrite `inputs`."""
    with use_eval_mode(model), intercept_forward(model, {}, handle_event):
        model(inputs)


def is_intercepted(model: nn.Module) -> bool:
    """Return whether an `intercept_forward` block is active on `model`."""
    hooks = model._forward_hooks.values()
    return any(isinstance(getattr(hook, "__self__", None), _Interceptor) for hook in hooks)


class _Interceptor(TorchFunctionMode):
    """Assigns points to the module and function calls of a pass, emits their events and applies edits."""

    def __init__(self, edits: Mapping[str, Edit], handle_event: EventHandler) -> None:
        super().__init__()
        self.edits, self.handle_event = edits, handle_event
        self.module_stack: list[tuple[str, str]] = []
        """The path and the point of each running module, outermost first."""
        self.call_counts: Counter[str] = Counter()
        self.forces_gradients = False
        """Whether to ignore the model's own `no_grad`, which would keep gradients from reaching an edit."""

    def start_call(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Forward pre-hook: push the call of `module`, named `path`. An outermost call resets the counts."""
        if not self.module_stack:
            self.call_counts.clear()
            self.forces_gradients = torch.is_grad_enabled() and not module.training
        self.module_stack.append((path, self._assign_point(path)))

    def finish_call(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """Forward hook: emit an event for each output tensor, and return the edited output."""
        _, module_point = self.module_stack.pop()
        for index, (key_path, activity) in enumerate(find_tensors(output).items()):
            point = module_point + format_key_path(key_path) if index else module_point
            _run_callback(self.handle_event, ModuleOutput(point, module, key_path, activity))
            if point in self.edits:
                output = replace_tensor(output, key_path, self._apply_edit(point, activity))
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function, with the edits at its input and output or else with an event."""
        kwargs = kwargs or {}
        if not self.module_stack or _is_in_callback.get():
            return func(*args, **kwargs)
        raw_name = getattr(func, "__name__", "")
        if raw_name == "__get__":  # a property, such as `data`
            raw_name = getattr(func.__self__, "__name__", raw_name)
        name, point = raw_name.rstrip("_"), None
        if name == "_set_grad_enabled" and self.forces_gradients:
            return None
        if name in RECTIFIERS | WEIGHTED_FUNCTIONS:
            # Edits and event handlers expect the input and the weight as positional arguments.
            kwargs = dict(kwargs)
            args = (*args, *(kwargs.pop(key) for key in ("self", "input", "weight") if key in kwargs))
            point = self._assign_point(f"{self.module_stack[-1][0]}:{name}")
            if point in self.edits or get_input_point(point) in self.edits:
                in_place = raw_name.endswith("_") or kwargs.get("inplace", False)
                x = self._apply_edit(get_input_point(point), args[0])
                output = self._apply_edit(point, func(x.clone() if in_place else x, *args[1:], **kwargs))
                # The caller of an in-place function may ignore its return value.
                return args[0].copy_(output) if in_place else output
        output = func(*args, **kwargs)
        event = FunctionCall(point, name, (*args, *kwargs.values(), *kwargs), output)
        _run_callback(self.handle_event, event)
        return output

    def _assign_point(self, name: str) -> str:
        """Count a call of `name` and return its point: `name`, then `name#2`, and so on."""
        self.call_counts[name] += 1
        return name if self.call_counts[name] == 1 else f"{name}#{self.call_counts[name]}"

    def _apply_edit(self, point: str, activity: Tensor) -> Tensor:
        """Return `activity` as transformed by the edit at `point`, or unchanged if there is none."""
        return _run_callback(self.edits[point], activity) if point in self.edits else activity


def _run_callback(callback: Callable[[Any], Any], argument: Any) -> Any:
    """Return `callback(argument)`, an edit or event handler whose own torch calls are not intercepted."""
    with _is_in_callback.set(True):
        return callback(argument)
