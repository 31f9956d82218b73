"""Copy a model, with its weights or reinitialized, so that the user's instance is never modified."""

import copy
import math
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bioattn._core.devices import CPU
from bioattn._core.errors import InputError, summarize_error
from bioattn.models.leakage import clear_training_records
from bioattn.models.training.loop import use_seed

POWER_ITERATIONS = 15
"""The number that torch runs for a new spectral norm."""
DEFAULT_STD = 0.02
"""For parameters that have no initializer of their own."""
TORCHVISION_CONSTANTS = {
    ("CNBlock", "layer_scale"): 1e-6,
    ("ShiftedWindowAttentionV2", "logit_scale"): math.log(10),
    ("VisionTransformer", "class_token"): 0.0,
}
"""Initial values by class and parameter: torchvision's models store no configuration to rebuild from."""
_SCALE_NAME = re.compile(r"weight|scale|gamma|gain|lambda|^g$")
_OFFSET_NAME = re.compile(r"bias|beta|shift|offset")


def copy_model(model: nn.Module) -> nn.Module:
    """Deep-copy `model`, including the non-leaf tensors of weight norm and pruning, which torch rejects."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    try:
        clone = copy.deepcopy(model, memo)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{type(model).__name__} cannot be copied ({summarize_error(error)})") from error
    for module in clone.modules():
        # With this set, transformers downloads and runs compiled kernels whenever the mode changes.
        if getattr(module, "use_kernels", False):
            module.use_kernels = False  # type: ignore[assignment]
    return clone


@torch.no_grad()
def make_untrained_copy(model: nn.Module, seed: int) -> nn.Module:
    """Return a copy of `model` with random weights, drawn on the CPU so that they are device-independent."""
    device = next((parameter.device for parameter in model.parameters()), CPU)
    clone = copy_model(model).to(CPU)
    clear_training_records(clone)
    with use_seed(seed):
        _reset_recursively(clone, visited=set())
        _restore_library_constants(clone)
    return clone.to(device)


def _reset_recursively(module: nn.Module, visited: set[nn.Module]) -> None:
    """Reinitialize the parameters and statistics of `module` and of its descendants not in `visited`."""
    if module in visited:
        return
    visited.add(module)
    parameters = dict(module.named_parameters(recurse=False))
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
        _initialize_kaiming(module)
        visited.update(getattr(module, "parametrizations", nn.Module()).modules())
    elif callable(reset_parameters := getattr(module, "reset_parameters", None)):
        # NaN marks the parameters that it skips, such as those that a weight is derived from.
        for parameter in parameters.values():
            parameter.fill_(torch.nan)
        reset_parameters()
        for parameter in parameters.values():
            if parameter.isnan().any():
                nn.init.normal_(parameter, std=DEFAULT_STD)
    elif "FrozenBatchNorm" in type(module).__name__:  # torchvision's and timm's have only buffers
        for name, buffer in module.named_buffers():
            buffer.fill_(1 if name in ("weight", "running_var") else 0)
    else:
        for name, parameter in parameters.items():
            nn.init.normal_(parameter, std=DEFAULT_STD)  # always drawn, so that later draws do not shift
            if parameter.squeeze().ndim <= 1 and (_OFFSET_NAME.search(name) or _SCALE_NAME.search(name)):
                parameter.fill_(0 if _OFFSET_NAME.search(name) else 1)
    _update_norm_hooks(module)
    for child in module.children():
        _reset_recursively(child, visited)


def _initialize_kaiming(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear) -> None:
    """Apply He initialization, which unlike torch's default preserves the scale of activity with depth."""
    for parameter in layer.parameters(recurse=False):
        initialize: Callable[..., Tensor] = nn.init.kaiming_normal_ if parameter.ndim > 1 else nn.init.zeros_
        initialize(parameter)
    if parametrize.is_parametrized(layer, "weight"):
        layer.weight = nn.init.kaiming_normal_(torch.empty_like(layer.weight))
        training = layer.training
        for _ in range(POWER_ITERATIONS):
            layer.train().weight  # noqa: B018  (each read runs one power iteration of a spectral norm)
        layer.train(training)


def _update_norm_hooks(layer: nn.Module) -> None:
    """Recompute what `layer`'s hook-based weight norm or spectral norm stores about its current weight."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            magnitude, direction = (getattr(layer, f"{hook.name}_{suffix}") for suffix in "gv")
            magnitude.copy_(torch.norm_except_dim(direction, 2, hook.dim))
        elif isinstance(hook, SpectralNorm):
            for _ in range(POWER_ITERATIONS):
                hook.compute_weight(layer, do_power_iteration=True)


def _restore_library_constants(model: nn.Module) -> None:
    """Set the parameters that a model's library initializes to constants, such as layer scales."""
    custom_parameters = set()  # standard layers, other than embeddings, are left unchanged
    for module in model.modules():
        if isinstance(module, nn.Embedding) or not hasattr(module, "reset_parameters"):
            for name, parameter in module.named_parameters(recurse=False):
                custom_parameters.add(parameter)
                value = TORCHVISION_CONSTANTS.get((type(module).__name__, name))
                if value is not None and type(module).__module__.startswith("torchvision."):
                    parameter.fill_(value)
    for parameter, initial in _find_initial_constants(model) if custom_parameters else ():
        if parameter in custom_parameters:
            parameter.copy_(initial)


def _find_initial_constants(module: nn.Module) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Yield (parameter, initial value) for the constant parameters of each timm or transformers submodule."""
    reference = _rebuild_model(module)
    if reference is None:
        for child in module.children():
            yield from _find_initial_constants(child)
        return
    initial_values = dict(reference.named_parameters())
    for name, parameter in module.named_parameters():
        initial = initial_values.get(name)
        if initial is None or initial.shape != parameter.shape:
            continue
        # A parameter that the library freezes is a fixed table, such as Whisper's sinusoids.
        if not initial.requires_grad or initial.unique().numel() == 1:
            yield parameter, initial


def _rebuild_model(module: nn.Module) -> nn.Module | None:
    """Build a new instance of a timm or transformers model, or return None for any other module."""
    library = type(module).__module__.partition(".")[0]
    if library == "transformers" and hasattr(module, "name_or_path"):
        return type(module)(module.config)
    if library == "timm" and (architecture := getattr(module, "pretrained_cfg", {}).get("architecture")):
        import timm

        return timm.create_model(architecture, **getattr(module, "_model_args", {}))
    return None
