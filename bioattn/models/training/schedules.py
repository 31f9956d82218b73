"""Training schedules: the learning rate, when to validate, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch.optim import Optimizer, lr_scheduler

CYCLE_VALIDATIONS = 8
MAX_VALIDATIONS = 30
MAX_PLATEAUS = 3
PLATEAU_FACTOR = 0.3
MIN_RELATIVE_IMPROVEMENT, MIN_IMPROVEMENT_NATS = 0.01, 0.002
"""An improvement must lower the best loss so far by more than both of these."""

Validations = Sequence[Sequence[float]]
"""The metrics of each validation, starting before the first step. The first metric is the held-out loss."""


@dataclass(frozen=True)
class OneCycleSchedule:
    """A fixed number of steps, over which the learning rate rises to its peak and anneals to zero."""

    steps: int

    def build_scheduler(self, optimizer: Optimizer, validations: Validations) -> lr_scheduler.LRScheduler:
        """Build a scheduler that peaks at `optimizer`'s rates after 20% of steps. `validations` is unused."""
        peaks = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=self.steps, pct_start=0.2)

    def should_validate(self, step: int) -> bool:
        """Return whether to validate after `step` steps: `CYCLE_VALIDATIONS` times, evenly spaced."""
        return step * CYCLE_VALIDATIONS // self.steps > (step - 1) * CYCLE_VALIDATIONS // self.steps

    def should_restore_best(self, validations: Validations) -> bool:
        """Return False: this schedule never reverts to the best weights during training."""
        return False

    def has_converged(self, validations: Validations) -> bool:
        """Return False: this schedule never stops early."""
        return False


@dataclass(frozen=True)
class PlateauSchedule:
    """A warm-up until the first validation; each plateau then multiplies the rate by `PLATEAU_FACTOR`."""

    validation_interval: int  # in steps

    @property
    def steps(self) -> int:
        """The number of steps after which training ends, even if the loss is still decreasing."""
        return MAX_VALIDATIONS * self.validation_interval

    def build_scheduler(self, optimizer: Optimizer, validations: Validations) -> lr_scheduler.LRScheduler:
        """Build a scheduler that rereads `validations` at every step, so append new metrics in place."""

        def compute_factor(step: int) -> float:
            warm_up = min(1, (step + 1) / self.validation_interval)
            return warm_up * PLATEAU_FACTOR ** count_plateaus(validations)

        return lr_scheduler.LambdaLR(optimizer, compute_factor)

    def should_validate(self, step: int) -> bool:
        return step % self.validation_interval == 0

    def should_restore_best(self, validations: Validations) -> bool:
        """Return whether the latest validation was a plateau, since the last steps may have overshot."""
        return count_plateaus(validations) > count_plateaus(validations[:-1])

    def has_converged(self, validations: Validations) -> bool:
        """Return whether `MAX_PLATEAUS` of `validations` have failed to improve the held-out loss."""
        return count_plateaus(validations) >= MAX_PLATEAUS


Schedule = OneCycleSchedule | PlateauSchedule


def count_plateaus(validations: Validations) -> int:
    """Count the `validations` whose loss (metric 0) is NaN or does not improve on the best earlier one."""
    losses = np.array([metrics[0] for metrics in validations])
    best = np.fmin.accumulate(losses)[:-1]
    margin = np.maximum(MIN_RELATIVE_IMPROVEMENT * best, MIN_IMPROVEMENT_NATS)
    return int(np.sum(~(losses[1:] < best - margin)))
