"""Baseline implementations of an attention sweep, each as efficient as its approach allows.

All compute in float32 and return (site, β, trial) scores.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from stages import StageSite
from torch import Tensor, nn


@dataclass
class Workload:
    """A network with a gain to apply at each site and β. `read` maps its features to scores."""

    stages: nn.Sequential
    sites: list[StageSite]
    tuning: list[Tensor]
    betas: Sequence[float]
    read: Callable[[Tensor], Tensor]

    def compute_gain(self, site: int, beta: float) -> Tensor:
        return (1 + beta * self.tuning[site]).clamp(min=0)


def _run_with_gain(workload: Workload, site: int, beta: float, model: nn.Module, x: Tensor) -> Tensor:
    """Score `x` with `model`, all or part of the stages, while a forward hook applies the gain at `site`."""
    gain = workload.compute_gain(site, beta)
    module = workload.stages.get_submodule(workload.sites[site].path)
    with module.register_forward_hook(lambda _, __, out: out * gain):
        return workload.read(model(x))


def _score_grid(workload: Workload, score_cell: Callable[[int, float], Tensor]) -> Tensor:
    """Stack `score_cell(site, beta)` over every site index and β."""
    rows = [
        torch.stack([score_cell(site, beta) for beta in workload.betas])
        for site in range(len(workload.sites))
    ]
    return torch.stack(rows)


def compute_stage_inputs(workload: Workload, x: Tensor) -> list[Tensor]:
    """Return the unattended input of each stage, up to the last site. This pass is not timed."""
    inputs = [x]
    for stage in workload.stages[: workload.sites[-1].stage]:
        inputs.append(stage(inputs[-1]))
    return inputs


def score_with_hook(workload: Workload, inputs: list[Tensor]) -> Tensor:
    """Run a full pass for each site and β."""
    return _score_grid(
        workload, lambda site, beta: _run_with_gain(workload, site, beta, workload.stages, inputs[0])
    )


def score_sliced(workload: Workload, inputs: list[Tensor]) -> Tensor:
    """For each site and β, run only the attended stage and later ones, from the cached input."""

    def score_cell(site: int, beta: float) -> Tensor:
        start = workload.sites[site].stage
        return _run_with_gain(workload, site, beta, workload.stages[start:], inputs[start])

    return _score_grid(workload, score_cell)


def score_with_nnsight(workload: Workload, traced: Any, skip: bool, inputs: list[Tensor]) -> Tensor:
    """Run an nnsight trace for each site and β. With `skip`, earlier stages return their cached outputs."""

    def score_cell(site: int, beta: float) -> Tensor:
        stage, path = workload.sites[site]
        module, gain = reduce(getattr, path.split(".")[1:], traced[stage]), workload.compute_gain(site, beta)
        with traced.trace(inputs[0]):
            for earlier in range(stage * skip):
                traced[earlier].skip(inputs[earlier + 1])
            module.output = module.output * gain
            features = traced.output.save()
        return workload.read(features)

    return _score_grid(workload, score_cell)
