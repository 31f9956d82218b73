"""The shared training loop, scoped seeding, and conversion of weights to and from NumPy arrays."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bioattn._core.cache import Arrays
from bioattn._core.devices import CPU
from bioattn._core.logging import make_progress_bar
from bioattn.models.training.checkpoints import Checkpoint
from bioattn.models.training.schedules import Schedule


@contextmanager
def use_seed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch on the CPU and `device` within the block, then restore the caller's random state."""
    saved_states = _get_random_states(device)
    generators = [torch.Generator(target).manual_seed(seed) for target in dict.fromkeys([CPU, device])]
    _set_random_states([generator.get_state() for generator in generators], device)
    try:
        yield
    finally:
        _set_random_states(saved_states, device)


def _get_random_states(device: torch.device) -> list[Tensor]:
    """Return the state of the CPU generator, followed by that of `device` if it is an accelerator."""
    device_states = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *device_states]


def _set_random_states(states: Sequence[Tensor], device: torch.device) -> None:
    """Restore the CPU generator from `states[0]`, and that of an accelerator `device` from `states[1]`."""
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


@dataclass
class TrainingHistory:
    """The progress of a training run."""

    steps: int = 0
    seconds: float = 0.0
    """The total wall time, including the time before any interruption."""
    validations: list[list[float]] = field(default_factory=list)
    """The metrics from each call of `validate`, starting before the first step."""
    best_loss: float = math.inf
    best_tensors: list[Tensor] = field(default_factory=list)  # the parameters and buffers at `best_loss`


def minimize_loss(
    compute_loss: Callable[[int], Tensor],
    parameters: Iterable[Tensor],
    schedule: Schedule,
    learning_rate: float | Sequence[float],
    *,
    checkpoint: Checkpoint,
    buffers: Callable[[], Iterable[Tensor]],
    rng: np.random.Generator | None = None,
    weight_decay: float = 0.0,
    max_grad_norm: float | None = None,
    validate: Callable[[], Sequence[float]] | None = None,
    label: str = "Fitting",
) -> TrainingHistory:
    """Minimize `compute_loss(step)` over `parameters` with AdamW, in place, and return the run's history.

    `learning_rate` is the peak: one value, or one per parameter. `label` titles the progress bar. `validate`
    returns the held-out loss, then any other metrics. With it, the parameters and `buffers()` end at their
    values with the lowest such loss, possibly the initial ones. A run that resumes from `checkpoint` gives
    the same result if `compute_loss` depends only on the step, those tensors, torch's random state and `rng`.
    """
    parameters = list(parameters)
    device, trainable = parameters[0].device, [p for p in parameters if p.requires_grad]
    groups: dict[float, list[Tensor]] = {}
    peaks = np.broadcast_to(learning_rate, len(parameters)).tolist()
    for parameter, peak in zip(parameters, peaks, strict=True):
        if parameter.requires_grad:
            groups.setdefault(peak, []).append(parameter)
    parameter_groups = [{"params": group, "lr": peak} for peak, group in groups.items()]
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=weight_decay, foreach=True)
    saved = checkpoint.load()
    history = TrainingHistory(**saved["history"]) if saved else TrainingHistory()
    scheduler = schedule.build_scheduler(optimizer, history.validations)

    def get_tensors() -> list[Tensor]:
        return [tensor.detach() for tensor in (*parameters, *buffers())]

    def set_tensors(values: Sequence[Tensor]) -> None:
        for tensor, value in zip(get_tensors(), values, strict=True):
            tensor.copy_(value)

    def get_state() -> dict[str, Any]:
        """Return everything that a checkpoint needs to resume the run, by name."""
        return {
            "history": vars(history),
            "tensors": get_tensors(),
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
            "random": _get_random_states(device),
            "rng": json.dumps(rng.bit_generator.state if rng else None),
        }

    @torch.no_grad()
    def record_validation() -> None:
        """Append the validation metrics, and snapshot the tensors if the loss is the best so far."""
        if validate is not None:
            history.validations.append([float(metric) for metric in validate()])
            if (loss := history.validations[-1][0]) < history.best_loss:
                history.best_loss, history.best_tensors = loss, [tensor.clone() for tensor in get_tensors()]

    start = time.perf_counter() - history.seconds
    if saved:
        set_tensors(saved["tensors"])
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        _set_random_states(saved["random"], device)
        if rng:
            rng.bit_generator.state = json.loads(saved["rng"])
    else:
        record_validation()
    with make_progress_bar(label, schedule.steps, "step", initial=history.steps) as bar, torch.enable_grad():
        while history.steps < schedule.steps and not schedule.has_converged(history.validations):
            optimizer.zero_grad()
            compute_loss(history.steps).backward(inputs=trainable)
            if max_grad_norm:
                torch.nn.utils.clip_grad_norm_(trainable, max_grad_norm)
            optimizer.step()
            history.steps += 1
            if schedule.should_validate(history.steps):
                record_validation()
                if history.best_tensors and schedule.should_restore_best(history.validations):
                    set_tensors(history.best_tensors)
            scheduler.step()
            history.seconds = time.perf_counter() - start
            if checkpoint.is_due():
                checkpoint.save(get_state())
            bar.update()
    optimizer.zero_grad()
    if history.best_tensors:
        set_tensors(history.best_tensors)
    return history


def get_state_arrays(model: nn.Module) -> Arrays:
    """Return the state dict of `model` as contiguous NumPy arrays."""
    return {name: tensor.cpu().contiguous().numpy() for name, tensor in model.state_dict().items()}


def load_state_arrays(model: nn.Module, weights: Arrays) -> None:
    """Load arrays from `get_state_arrays` into `model`, then freeze it and set it to eval mode."""
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    model.eval().requires_grad_(False)
