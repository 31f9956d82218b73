"""Convolution and linear kernels with frozen, prepacked weights. `fused` selects oneDNN's operators."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bioattn._core.devices import get_memory_format
from bioattn.models.engine import winograd


class _FusedFunction(torch.autograd.Function):
    """Differentiates a fused kernel by its input. With frozen weights, that is the kernel `transposed`."""

    @staticmethod
    def forward(context: Any, x: Tensor, kernel: "Convolution | Dense") -> Tensor:
        context.kernel, y = kernel, kernel(x.detach())
        if kernel.rectify:
            context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Return (input gradient, None for the kernel) from the output `gradient`, through any ReLU."""
        for y in context.saved_tensors:
            gradient = torch.ops.aten.threshold_backward(gradient, y, 0)
        return context.kernel.transposed(gradient), None


@dataclass(eq=False)
class Convolution:
    """conv2d, then an optional residual sum, then an optional ReLU, on (item, channel, row, column) maps."""

    weight: Tensor
    bias: Tensor | None = None
    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1
    rectify: bool = False
    fused: bool = True
    _packed: Any = field(default=None, repr=False)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve `x`, add the skip connection `residual` if given, and apply a ReLU if `rectify`."""
        if x.requires_grad and self.fused and residual is None and self._can_transpose():
            return _FusedFunction.apply(x, self)
        return self._run(x, self.bias, residual, self.rectify)

    @functools.cached_property
    def transposed(self) -> "Convolution":
        """The convolution that maps output gradients to input gradients."""
        weight = self.weight.transpose(0, 1).flip(2, 3).contiguous(memory_format=torch.channels_last)
        return Convolution(weight, padding=self._transposed_padding)

    @property
    def _transposed_padding(self) -> list[int]:
        return [size - 1 - padding for size, padding in zip(self.weight.shape[2:], self.padding, strict=True)]

    def _can_transpose(self) -> bool:
        """Return whether the input gradient is itself an ordinary convolution."""
        return {*self.stride, *self.dilation, self.groups} == {1} and min(self._transposed_padding) >= 0

    def compute_preactivation(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return conv(`x`) + bias + any skip connection `residual`, without the ReLU."""
        return self._run(x, self.bias, residual, False)

    def convolve(self, x: Tensor, channels: Tensor | None = None) -> Tensor:
        """Convolve `x` without bias or ReLU. If given, `channels` indexes the input channels that `x` has."""
        if channels is None:
            return self._run(x, None, None, False)
        return self._convolve_unfused(self._convert_input(x), self.weight.index_select(1, channels), None)

    def _convert_input(self, x: Tensor) -> Tensor:
        """Convert `x` to the dtype of the weights and the preferred memory format of its device."""
        return x.to(self.weight.dtype).contiguous(memory_format=get_memory_format(x.device))

    def _convolve_unfused(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return plain `conv2d` of `x` with `weight` and `bias`, without the residual or ReLU."""
        return functional.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def _run(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, rectify: bool) -> Tensor:
        """Return conv(`x`) + `bias` + `residual`, with a ReLU if `rectify`; unfused for gradients."""
        x = self._convert_input(x)
        if not self.fused or x.requires_grad or (residual is not None and residual.requires_grad):
            return _apply_post_ops(self._convolve_unfused(x, self.weight, bias), residual, rectify)
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, list(x.shape))
        convolve, activation = torch.ops.mkldnn._convolution_pointwise, "relu" if rectify else None
        if residual is None:
            return convolve(x, self._packed, bias, *geometry, activation or "none", [], "")
        return convolve.binary(
            x, self._convert_input(residual), self._packed, bias, *geometry, "add", 1.0, activation, [], ""
        )


class WinogradConvolution(Convolution):
    """A 3 × 3 convolution with stride 1 and padding 1, by Winograd's method."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rectify: bool, dtype: torch.dtype) -> None:
        """Transform the float32 `weight`, rounding it to `dtype` only once. `rectify` adds a final ReLU."""

        def convert_weight(filters: Tensor) -> Tensor:
            return filters.to(dtype).contiguous(memory_format=torch.channels_last)

        super().__init__(convert_weight(weight), bias, padding=(1, 1), rectify=rectify)
        if dtype == torch.float32:
            filters = winograd.make_tile_filters(weight)
            self._convolve_winograd = functools.partial(winograd.convolve_tiles, filters=filters)
        else:
            rows = [Convolution(convert_weight(w), padding=(0, 1)) for w in winograd.make_row_filters(weight)]
            self._convolve_winograd = functools.partial(winograd.convolve_rows, filters=rows)

    @functools.cached_property
    def transposed(self) -> Convolution:
        """The Winograd convolution that maps output gradients to input gradients."""
        weight = self.weight.float().transpose(0, 1).flip(2, 3)
        return WinogradConvolution(weight, None, False, self.weight.dtype)

    def _run(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, rectify: bool) -> Tensor:
        """Return conv(`x`) + `bias` + `residual`, with a ReLU if `rectify`; direct for gradients."""
        if x.requires_grad:
            return super()._run(x, bias, residual, rectify)
        bias = self.weight.new_zeros(len(self.weight)) if bias is None else bias
        return _apply_post_ops(self._convolve_winograd(self._convert_input(x), bias=bias), residual, rectify)


def _apply_post_ops(y: Tensor, residual: Tensor | None, rectify: bool) -> Tensor:
    """Add any `residual` to the convolution's output `y`, and apply a ReLU if `rectify`, both in place."""
    y = y if residual is None else y.add_(residual)
    return y.relu_() if rectify else y


@dataclass(eq=False)
class Dense:
    """A linear layer, then an optional ReLU."""

    weight: Tensor
    bias: Tensor | None = None
    rectify: bool = False
    fused: bool = True

    def __post_init__(self) -> None:
        if self.fused:  # keep only the packed weights, since VGG16's take half a gigabyte
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 128)

    def __call__(self, x: Tensor) -> Tensor:
        """Map (..., input) `x` to (..., output) in the weights' dtype, with a ReLU if `rectify`."""
        x = x.to(self.weight.dtype)
        if not self.fused:
            y = functional.linear(x, self.weight, self.bias)
            return y.relu() if self.rectify else y
        if x.requires_grad:
            return _FusedFunction.apply(x, self)
        activation = "relu" if self.rectify else "none"
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, activation, [], "")

    @functools.cached_property
    def transposed(self) -> "Dense":
        """The layer that maps output gradients to input gradients."""
        return Dense(self.weight.to_dense().T)


def pool_max_2x2(x: Tensor) -> Tensor:
    """Max-pool a map with even sides by 2 × 2, without the indices that `max_pool2d` always computes."""
    if x.requires_grad:
        return functional.max_pool2d(x, 2)
    rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
    return torch.maximum(rows[..., ::2], rows[..., 1::2])


@functools.cache
def can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether torch's private fused operators exist here and agree with the public ones."""
    if device.type != "cpu":
        return False
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 8, 6, 8), (8, 8, 3, 3), (8,)
    x, weight, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)

    def compute_outputs(fused: bool) -> Tensor:
        conv = Convolution(weight, bias, padding=(1, 1), rectify=True, fused=fused)
        dense = Dense(weight[:, :, 0, 0].contiguous(), bias, rectify=True, fused=fused)
        outputs = conv(x), conv(x, x), conv.compute_preactivation(x, x), conv.convolve(x), dense(x)
        return torch.stack(outputs).float()

    try:
        return torch.allclose(compute_outputs(True), compute_outputs(False), rtol=0.02, atol=0.1)
    except AttributeError, RuntimeError, TypeError:
        return False
