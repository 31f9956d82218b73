"""Count parameters and multiply-accumulate operations (MACs)."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .gam import find_gam_layers
from .validation import run_in_eval_mode


def count_parameters(module: nn.Module) -> int:
    """Count a model's parameters.

    Args:
        module: Any torch module.

    Returns:
        The number of scalar parameters, frozen ones included.
    """
    return sum(parameter.numel() for parameter in module.parameters())


def count_macs(module: nn.Module, *inputs: Tensor) -> int:
    """Count the multiply-accumulates of convolutions and matrix products.

    By convention, pooling, normalization and elementwise products are not counted. The meta device works.

    Args:
        module: Any torch module.
        *inputs: The arguments of its forward pass. The first is a batch, with the items on its first axis.

    Returns:
        The count for one item.

    Examples:
        >>> count_macs(nn.Linear(10, 3), torch.ones(4, 10))
        30
    """
    batch_size = _get_batch_size(inputs)
    with ExitStack() as stack:
        # The counter does not see inside the fused attention kernels of the CPU.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        counter = stack.enter_context(FlopCounterMode(display=False))
        run_in_eval_mode(module, *inputs)
    return counter.get_total_flops() // (2 * batch_size)


def count_gam_macs(model: nn.Module, *inputs: Tensor) -> int:
    """Count the multiplications that `add_gam` adds, as its paper does: one per input value of each layer.

    Args:
        model: A model returned by `add_gam`.
        *inputs: As for `count_macs`.

    Returns:
        The count for one item.
    """
    batch_size, layers = _get_batch_size(inputs), find_gam_layers(model)
    calls: list[tuple[nn.Module, int]] = []
    with ExitStack() as stack:
        for layer in layers.values():
            stack.enter_context(layer.register_forward_pre_hook(lambda m, x: calls.append((m, x[0].numel()))))
        run_in_eval_mode(model, *inputs)
    called = dict(calls)
    if uncalled := [name for name, layer in layers.items() if layer not in called]:
        raise ValueError(f"the model never calls {uncalled}, so their inputs cannot be counted")
    return sum(size for _, size in calls) // batch_size


def _get_batch_size(inputs: tuple[Tensor, ...]) -> int:
    """Return the length of the first input, or raise ValueError unless it is a nonempty batch."""
    if not inputs or inputs[0].ndim < 2 or not len(inputs[0]):
        raise ValueError("inputs must start with a batch of example inputs, with the items on axis 0")
    return len(inputs[0])
