"""Unwrap and validate a model, and explain why one cannot be a backbone."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from bioattn._core.cache_keys import hash_values
from bioattn._core.errors import InputError, format_option, summarize_error
from bioattn.models.sites import Site
from bioattn.models.tracing.graph_hash import to_byte_array
from bioattn.models.tracing.hooks import intercept_forward, use_eval_mode
from bioattn.models.tracing.output_tensors import find_tensors
from bioattn.models.training.loop import use_seed

MAX_DIAGNOSTIC_BATCH_SIZE = 1024
MAX_DIAGNOSTIC_VALUES = 10_000_000
"""Limits the input of a pass that runs only to explain an error."""


def unwrap_model(model: object) -> nn.Module:
    """Return the module inside `torch.compile` or a data-parallel wrapper, or else `model` itself."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise InputError("a TorchScript model hides its layers; pass the nn.Module that it was compiled from")
    if isinstance(model, torch.export.ExportedProgram) or any(map(_is_exported, modules)):
        raise InputError(
            "a model from torch.export hides its layers and cannot be set to eval mode; "
            "pass the nn.Module that was exported"
        )
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module; got {type(model).__name__}; load_backbone takes names")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    original = dict(model.named_children()).get("_orig_mod")
    return model if original is None else unwrap_model(original)


def _is_exported(module: nn.Module) -> bool:
    """Return whether `module` runs a graph of ATen operators. A graph from `fx.symbolic_trace` has none."""
    graph = getattr(module, "graph", None)
    nodes = graph.nodes if isinstance(graph, fx.Graph) else ()
    return any(getattr(node.target, "namespace", None) == "aten" for node in nodes)


def build_forward_error(model: nn.Module, name: str, inputs: Tensor, error: Exception) -> InputError:
    """Explain why `model`, called `name`, raised `error` on probe `inputs`, by trying other batch sizes."""
    cause = summarize_error(error)
    # A shape mismatch usually includes the batch size that the model expects. Each candidate is tested.
    candidates = {1, 2, 3, *map(int, re.findall(r"\d+", cause))} - {0}
    limit = min(MAX_DIAGNOSTIC_BATCH_SIZE, MAX_DIAGNOSTIC_VALUES // inputs[0].numel())
    accepted = [size for size in sorted(candidates) if size <= limit and _can_run_batch(model, inputs, size)]
    if accepted and not {2, 3} <= set(accepted):
        return InputError(
            f"{name} runs with a batch size of {accepted[-1]} but fails with another ({cause}); "
            "a model must accept any batch size, so derive it from the input, as in x.shape[0]"
        )
    return InputError(
        f"{name} fails on input of shape {tuple(inputs.shape)} ({cause}); it must accept any "
        "batch size, and if it needs other input, wrap it as bioattn.Backbone(model, frontend) with Pixels "
        "(size=(height, width) and grey=True are allowed), LogMel or Waveform"
    )


@torch.no_grad()
def _can_run_batch(model: nn.Module, inputs: Tensor, batch_size: int) -> bool:
    """Return whether `model` runs on `batch_size` copies of the first item of `inputs`."""
    with suppress(Exception), use_eval_mode(model):  # the user's forward can raise anything
        model(inputs[[0] * batch_size])
        return True
    return False


@torch.no_grad()
def validate_wrapping(
    model: nn.Module, name: str, sites: Iterable[Site], inputs: Tensor, larger_inputs: Tensor
) -> None:
    """Raise an InputError unless `model` (`name`) is stateless, deterministic and batch-independent.

    Only `sites` count: a later random draw, as in a variational autoencoder, is allowed. Copying each site's
    activity must preserve the output. The first item of `inputs` must equal the last of `larger_inputs`.
    """
    sites = sorted({site.point: site for site in sites}.values(), key=lambda site: site.order)
    with use_eval_mode(model):
        buffer_hash = _hash_buffers(model)
        with use_seed(0, inputs.device):
            expected = model(inputs.clone())
        if _hash_buffers(model) != buffer_hash:
            raise InputError(
                f"{name} updates its buffers in eval mode, so a score would depend on earlier batches; "
                "disable its running statistics"
            )
        actual, activity = _run_with_copies(model, sites, inputs, item_index=0, seed=0)
        if not find_tensors(expected):  # the output is an array or labels, so compare the last site instead
            _, reference = _run_with_copies(model, sites[-1:], inputs, item_index=0, seed=0)
            expected, actual = reference.get(sites[-1]), activity.get(sites[-1])
        is_output_preserved = are_outputs_close(actual, expected) and len(activity) == len(sites)
        _, rebatched = _run_with_copies(model, sites, larger_inputs, item_index=-1, seed=1)
        differing = [site for site in sites if not are_outputs_close(rebatched.get(site), activity.get(site))]
        if is_output_preserved and not differing:
            return
        _, repeated = _run_with_copies(model, sites, inputs, item_index=0, seed=1)
    if not are_outputs_close(repeated, activity):
        raise build_nondeterminism_error(name)
    if not is_output_preserved:
        raise InputError(
            f"the output of {name} changes when the activity at its sites is copied, as happens if it "
            f"modifies a site in place; name other modules with {format_option('sites')}"
        )
    raise build_batch_dependence_error(name, differing[0].name)


def build_nondeterminism_error(name: str) -> InputError:
    """Build the error for the model `name`, whose passes on the same input differ."""
    return InputError(
        f"{name} is nondeterministic in eval mode: two forward passes on the same input differ; "
        "check for active dropout, or for state that persists between calls"
    )


def build_batch_dependence_error(model_name: str, site_name: str) -> InputError:
    return InputError(
        f"in {model_name}, an item's activity at {site_name} depends on the other items of its batch, and "
        "so would its score; process each item independently (batch normalization needs running "
        "statistics, and a mean, maximum or softmax must not reduce over the batch)"
    )


def are_outputs_close(actual: Any, expected: Any) -> bool:
    """Return whether two nested outputs contain the same tensors, up to rounding error."""
    actual, expected = find_tensors(actual), find_tensors(expected)
    return actual.keys() == expected.keys() and all(_is_close(actual[key], expected[key]) for key in expected)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare two tensors by shape and relative L2 error. Non-finite values count as 0."""
    tolerance = 0.05 if expected.dtype in (torch.float16, torch.bfloat16) else 1e-3
    actual, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())


def _hash_buffers(model: nn.Module) -> str:
    return hash_values([to_byte_array(buffer) for buffer in model.buffers() if buffer.is_floating_point()])


def _run_with_copies(
    model: nn.Module, sites: Sequence[Site], inputs: Tensor, item_index: int, seed: int
) -> tuple[Any, dict[Site, Tensor]]:
    """Run `model`, copying each site's activity; return (output, {site: activity of item `item_index`})."""
    item_activity = {}

    def record_and_copy(site: Site, activity: Tensor) -> Tensor:
        item_activity[site] = activity[item_index].clone()
        return activity.clone()

    edits = {site.point: site.adapt_edit(partial(record_and_copy, site)) for site in sites}
    with use_seed(seed, inputs.device), intercept_forward(model, edits):
        return model(inputs.clone()), item_activity
