"""8-bit convolutions, which the engine does not use. `precision.py --eight-bit` measures their error.

The quantization is simulated in floating point, so that every CPU gives the same result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from unittest import mock

from torch import Tensor

from bioattn.models.engine import executor_selection, fusion, graph_executor, winograd
from bioattn.models.engine.kernels import Convolution

MIN_CHANNELS = 64
"""A convolution with fewer input channels, such as the first, is not quantized."""


def quantize_tensor(x: Tensor, levels: int) -> Tensor:
    """Round `x` to multiples of 1 / `levels` of the largest magnitude in each item or filter (axis 0)."""
    step = x.abs().amax((1, 2, 3), keepdim=True).float().clamp(min=1e-30) / levels
    return ((x / step).round() * step).to(x.dtype)


class EightBitConvolution(Convolution):
    """Quantizes its weights and its non-negative input. Scales are per item, so batching has no effect."""

    call_count = 0

    @cached_property
    def _quantized_kernel(self) -> Convolution:
        return Convolution(**vars(replace(self, weight=quantize_tensor(self.weight, 127), _packed=None)))

    def _run(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, rectify: bool) -> Tensor:
        if x.shape[1] < MIN_CHANNELS:
            return super()._run(x, bias, residual, rectify)
        EightBitConvolution.call_count += 1
        return self._quantized_kernel._run(quantize_tensor(x, 255), bias, residual, rectify)


@contextmanager
def use_eight_bit_convolutions() -> Iterator[None]:
    """Force `auto` to use 8 bits in the block. The linear shortcut is off, as its input is signed."""
    with (
        mock.patch.object(fusion, "Convolution", EightBitConvolution),
        mock.patch.object(winograd, "is_faster", return_value=False),
        mock.patch.object(graph_executor.GraphExecutor, "find_next_convolution", return_value=None),
        mock.patch.dict(executor_selection.TOLERANCE, dict.fromkeys(executor_selection.TOLERANCE, 1.0)),
    ):
        yield
    if (
        EightBitConvolution.call_count < 100
    ):  # validating an executor makes a few calls, even if it is then rejected
        raise SystemExit("The 8-bit convolutions were not used in this network")
