"""Layers and initializers that let a module start as the identity and still receive gradients."""

import torch
from torch import Tensor, nn


class UnitGate(nn.Module):
    """2 · sigmoid(x), which is 1 at x = 0."""

    def forward(self, x: Tensor) -> Tensor:
        return 2 * x.sigmoid()


class Blend(nn.Module):
    """x + λ(module(x) − x), with λ learned from 0. An identity `module` would make every gradient 0."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight * (self.module(x) - x)


def select_gate_class(identity: bool) -> type[nn.Module]:
    """Return `UnitGate` for a module that starts as the identity, and otherwise the usual sigmoid."""
    return UnitGate if identity else nn.Sigmoid


def init_to_zero(*layers: nn.Module) -> None:
    """Set every parameter of `layers` to 0."""
    for layer in layers:
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)


def freeze_bias(*layers: nn.Module) -> None:
    """Freeze the biases of `layers`, which feed a batch norm that subtracts them again.

    Their gradient is only rounding error. Adam would scale it up to full-size steps, with the running mean
    lagging behind, so a fit would differ between machines.
    """
    for layer in layers:
        layer.get_parameter("bias").requires_grad_(False)
