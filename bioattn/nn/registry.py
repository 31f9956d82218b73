"""Attention modules by name. torch is imported only to build one, so an unknown name fails quickly."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def _build_gam(channels: int, *, identity: bool = False) -> "nn.Module":
    """Build a `GAM` whose gains start at 1 if `identity`, and otherwise at random."""
    from .gam import GAM

    return GAM(channels, fresh=not identity)


def _build_exported(name: str, channels: int, **options: bool) -> "nn.Module":
    """Return `name(channels, **options)`, where `name` is a class that `bioattn.nn` exports."""
    return getattr(import_module(".", __package__), name)(channels, **options)


def _build_timm_gate(name: str, zeroed: list[str], channels: int, *, identity: bool = False) -> "nn.Module":
    """Build timm's gate `name`. With `identity`, the layers named in `zeroed` start at 0, so gates are 1."""
    from timm.layers import create_attn

    from .identity import init_to_zero, select_gate_class

    module = create_attn(name, channels, gate_layer=select_gate_class(identity))
    if identity:
        init_to_zero(*map(module.get_submodule, zeroed))
    return module


def _build_timm_mixture(name: str, channels: int, *, identity: bool = False) -> "nn.Module":
    """Build timm's split-and-mix module `name`, in a `Blend` if it must start as the `identity`."""
    from timm.layers import create_attn

    from .identity import Blend

    if channels % 2:
        raise ValueError(f"channels must be an even number for {name}, which halves them; got {channels}")
    module = create_attn(name, channels)
    return Blend(module) if identity else module


MODULES: dict[str, Callable[..., "nn.Module"]] = {
    "gam": _build_gam,
    "cam": partial(_build_exported, "CentralAttention"),
    "da": partial(_build_exported, "DoubleAttention"),
    "se": partial(_build_timm_gate, "se", ["fc2"]),
    "cbam": partial(_build_timm_gate, "cbam", ["channel.fc2", "spatial.conv.bn"]),
    "coord": partial(_build_timm_gate, "coord", ["conv_h", "conv_w"]),
    "eca": partial(_build_timm_gate, "eca", ["conv"]),
    "sk": partial(_build_timm_mixture, "sk"),
    "splat": partial(_build_timm_mixture, "splat"),
    "global": partial(_build_exported, "GlobalAttention"),
}
"""Factories by name, each called as `factory(channels, identity=...)`."""


def make_module(
    name: str, channels: int, *, identity: bool = False, wrap: bool = True, second_key: bool = True
) -> "nn.Module":
    """Make an attention module by name.

    Args:
        name: One of `MODULES`: "gam", "cam", "da", "se", "cbam", "coord", "eca", "sk", "splat" or "global".
        channels: The number of input channels.
        identity: Whether to initialize it as the exact identity. The default is its paper's initialization.
        wrap: For "da": whether the shifted map wraps around (the default) or is filled with zeros.
        second_key: For "da": whether to add a key from a shifted map (the default). False is the control.

    Returns:
        A module for (batch, channel, height, width) maps, which keeps their shape.

    Examples:
        >>> import torch
        >>> maps = torch.rand(2, 8, 5, 5)
        >>> torch.equal(make_module("cam", 8, identity=True)(maps), maps)
        True
    """
    from .validation import check_positive

    if not isinstance(name, str) or name not in MODULES:
        raise ValueError(f"unknown module {name!r}; choose from {', '.join(MODULES)}")
    check_positive(channels=channels)
    options = {"wrap": wrap, "second_key": second_key} if name == "da" else {}
    return MODULES[name](channels, identity=identity, **options)
