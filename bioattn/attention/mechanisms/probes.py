"""Run user code on sample input, to validate it and to trace its calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bioattn.models.cloning import copy_model
from bioattn.models.tracing.graph_hash import CallTrace
from bioattn.models.tracing.hooks import intercept_forward
from bioattn.models.tracing.validation import are_outputs_close
from bioattn.models.training.loop import use_seed


def make_random_maps(shape: Sequence[int]) -> Tensor:
    """Return rectified noise of shape (2, *shape). As in a real layer, some units and one whole map are 0."""
    maps = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).relu()
    maps[0, 0] = 0
    return maps


@torch.no_grad()
def is_batch_independent(function: Callable[[Tensor], Tensor], maps: Tensor) -> bool:
    """Return whether `function` gives the first item of `maps` the same output in two different batches."""
    batch = torch.cat([1 + 4 * maps, maps[:1]])
    return are_outputs_close(function(batch)[-1], function(maps.clone())[0])


@torch.no_grad()
def trace_calls(module: nn.Module, *inputs: Any) -> CallTrace:
    """Record the torch calls of a copy of `module` on `inputs`, in training mode and then in eval mode."""
    module = copy_model(module)
    trace = CallTrace(module, inputs[0] if isinstance(inputs[0], Tensor) else torch.empty(0))
    with use_seed(0), intercept_forward(module, {}, trace.add):
        module.train()(*inputs)
        module.eval()(*inputs)
    return trace
