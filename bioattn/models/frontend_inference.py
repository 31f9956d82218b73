"""Determine a model's front end from the user's argument or timm's configuration. It is never guessed."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bioattn._core.errors import InputError
from bioattn.models.frontends import Frontend, Pixels
from bioattn.models.tracing.hooks import use_eval_mode
from bioattn.models.tracing.validation import are_outputs_close


def resolve_frontend(model: nn.Module, name: str, frontend: Frontend | None) -> Frontend:
    """Return `frontend`, or else timm's for `model`, with `Pixels.grey` inferred. `name` is for errors."""
    frontend = frontend or _find_timm_frontend(model)
    if frontend is None:
        raise InputError(
            f"the preprocessing of {name} is unknown; wrap it as "
            "bioattn.Backbone(model, bioattn.Pixels(size=..., crop=..., mean=..., std=...)), where Pixels() "
            "alone is torchvision's for ImageNet; or as bioattn.Backbone(model, bioattn.Waveform(rate=..., "
            "seconds=...)), or with bioattn.LogMel(...) if it takes a spectrogram"
        )
    if not isinstance(frontend, Frontend):
        raise InputError(f"frontend must be Pixels(...), LogMel(...) or Waveform(...); got {frontend!r}")
    return _infer_channel_count(model, name, frontend) if isinstance(frontend, Pixels) else frontend


def preprocess_stimuli(model: nn.Module, frontend: Frontend, stimuli: np.ndarray) -> Tensor:
    """Apply `frontend` to `stimuli`, and convert the result to the device and dtype of `model`."""
    parameter = next(model.parameters(), torch.empty(0))
    return frontend(torch.tensor(stimuli, dtype=torch.float32)).to(parameter).contiguous()


def _find_timm_frontend(model: nn.Module) -> Pixels | None:
    """Return the front end of the timm model in `model`, or None if there is none or its input is altered."""
    timm_model = next((module for module in model.modules() if hasattr(module, "pretrained_cfg")), None)
    if timm_model is None:
        return None
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(timm_model)
    channels, height, width = config["input_size"]
    size = height if height == width else (height, width)
    options = {key: config[key] for key in ("interpolation", "mean", "std", "crop_mode")}
    pixels = Pixels(size, crop=config["crop_pct"], grey=channels == 1, **options)
    return pixels if timm_model is model or _is_input_forwarded(model, timm_model, pixels) else None


def _infer_channel_count(model: nn.Module, name: str, pixels: Pixels) -> Pixels:
    """Return `pixels`, with an ambiguous `grey` set by trying `model` (`name` in errors) on both inputs."""
    if pixels.grey is not None or max(np.size(pixels.mean), np.size(pixels.std)) > 1:
        return pixels
    rgb, grey = replace(pixels, grey=False), replace(pixels, grey=True)
    rgb_output, grey_output = _try_forward(model, rgb), _try_forward(model, grey)
    if grey_output is None:
        return rgb
    if rgb_output is None or are_outputs_close(rgb_output, grey_output):
        return grey
    raise InputError(f"{name} accepts one channel or three; choose with Pixels(..., grey=True or False)")


@torch.no_grad()
def _try_forward(model: nn.Module, frontend: Frontend) -> Any:
    """Return the model's output for two noise stimuli, or None if it raises an exception."""
    with use_eval_mode(model), suppress(Exception):
        return model(preprocess_stimuli(model, frontend, frontend.noise(2)))
    return None


def _is_input_forwarded(model: nn.Module, submodule: nn.Module, pixels: Pixels) -> bool:
    """Return whether `model` passes its input, noise preprocessed by `pixels`, unchanged to `submodule`."""
    received: list[Tensor] = []

    def record_first_input(module: nn.Module, args: tuple[Any, ...]) -> None:
        if not received and args and isinstance(args[0], Tensor):
            received.append(args[0].clone())

    with ExitStack() as hooks:
        for module in submodule.modules():
            hooks.enter_context(module.register_forward_pre_hook(record_first_input))
        _try_forward(model, pixels)
    return bool(received) and torch.equal(received[0], preprocess_stimuli(model, pixels, pixels.noise(2)))
