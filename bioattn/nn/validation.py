"""Argument checks, and a forward pass that leaves a model unchanged."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn


def check_positive(**sizes: int) -> None:
    """Raise ValueError, naming the keyword, unless every value is an integer of at least 1."""
    for name, size in sizes.items():
        if not isinstance(size, Integral) or int(size) < 1:
            raise ValueError(f"{name} must be at least 1, and an integer; got {size!r}")


def check_maps(x: Tensor, channels: int) -> None:
    """Raise ValueError unless `x` has shape (batch, `channels`, height, width)."""
    if x.ndim != 4 or x.shape[1] != channels:
        raise ValueError(f"x must have shape (batch, {channels}, height, width); got {tuple(x.shape)}")


def find_submodule(model: nn.Module, name: str) -> nn.Module:
    """Return the submodule with the dotted `name`, or raise ValueError. The root module does not count."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if not name or name not in modules:
        raise ValueError(f"the model has no submodule {name!r}; model.named_modules() lists the names")
    return modules[name]


@torch.no_grad()
def run_in_eval_mode(model: nn.Module, *inputs: Any) -> None:
    """Run one forward pass without updating running statistics, then restore each submodule's mode."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()(*inputs)
    finally:
        for module, training in modes.items():
            module.training = training
