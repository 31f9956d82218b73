"""Jackknife intervals for any statistic of trials, leaving out one category or group of items at a time."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from bioattn._core.cache_keys import hash_values
from bioattn.paradigms.trials import Trials

MAX_ITEM_GROUPS = 20


class Replicates(NamedTuple):
    """A statistic's leave-one-group-out values, with one array per grouping."""

    arrays: Sequence[np.ndarray]
    min_error: float
    groupings_hash: str
    """Two statistics can be paired only if their hashes are equal."""

    @property
    def degrees_of_freedom(self) -> np.ndarray:
        return np.array([len(array) - 1 for array in self.arrays])

    @np.errstate(invalid="ignore")
    def compute_standard_errors(self) -> np.ndarray:
        """Return each grouping's jackknife standard error, with `min_error` added in quadrature."""
        return np.sqrt(self.degrees_of_freedom * [array.var() for array in self.arrays] + self.min_error**2)


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% confidence interval.

    Args:
        value: The estimate.
        low: The lower bound.
        high: The upper bound.
        replicates: Set by `jackknife`, for paired differences between mechanisms. None by default.
    """

    value: float
    low: float
    high: float
    replicates: Replicates | None = field(default=None, compare=False, repr=False, kw_only=True)

    def mapped(self, function: Callable[[float], float]) -> "Interval":
        """Transform the estimate and its bounds to another scale.

        Args:
            function: A monotonically increasing function.

        Returns:
            The transformed interval.
        """
        value, replicates = function(self.value), self.replicates
        if replicates:
            arrays = [np.array(list(map(function, array))) for array in replicates.arrays]
            min_error = float(function(self.value + replicates.min_error)) - float(value)
            replicates = Replicates(arrays, min_error, replicates.groupings_hash)
        return Interval(value, function(self.low), function(self.high), replicates=replicates)


NAN_INTERVAL = Interval(math.nan, math.nan, math.nan)


def groupings(trials: Trials, items: int = 1) -> list[np.ndarray]:
    """Label trials by the two factors that an interval generalizes over: categories and items.

    Args:
        trials: The trials to label.
        items: How many of each trial's items to label: 1 (the default) for the target, or 2 for a pair.

    Returns:
        Two (trial, item) arrays for `jackknife`: the categories, and the items in at most 20 groups.
    """
    item_ids = pd.factorize(trials.items[:, :items].ravel())[0].reshape(len(trials), -1)
    categories = trials.cues[:, None] if items == 1 else trials.labels("category")[:, :items]
    return [categories, item_ids % MAX_ITEM_GROUPS]


def jackknife(
    statistic: Callable[[np.ndarray], float], over: Sequence[np.ndarray], least_error: float = 0.0
) -> Interval:
    """Estimate a statistic, with the widest of its jackknife t intervals over several groupings.

    Args:
        statistic: Takes a boolean (trial,) mask, and returns the statistic of the selected trials.
        over: Groupings, each a (trial, label) array. Each label is left out in turn, with every trial that
            has it. A grouping with only one label is skipped.
        least_error: Added in quadrature to the standard error, so that trials which agree by chance do not
            give an interval of zero width. By default 0.

    Returns:
        The estimate and its interval, whose bounds are infinite if any replicate is undefined.

    Examples:
        >>> values, categories = np.array([1.0, 2, 3, 6]), np.array([["a"], ["b"], ["c"], ["d"]])
        >>> round(jackknife(lambda mask: values[mask].mean(), [categories]).high, 2)
        6.44
    """
    arrays = []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an empty mean is NaN
        value = float(statistic(np.ones(len(over[0]), bool)))
        for labels in over:
            masks = [(labels != label).all(1) for label in np.unique(labels)]
            if len(masks) > 1:
                arrays.append(np.array([statistic(mask) if mask.any() else math.nan for mask in masks]))
    groupings_hash = hash_values([labels.tolist() for labels in over])
    return _build_interval(value, Replicates(arrays, least_error, groupings_hash))


def estimate_mean(values: np.ndarray, over: Sequence[np.ndarray]) -> Interval:
    """Estimate the mean of (trial,) `values`, ignoring NaN, by a jackknife over the groupings `over`."""
    return jackknife(lambda mask: np.nanmean(values[mask]), over)


@np.errstate(invalid="ignore")
def subtract_paired(first: Interval, second: Interval) -> Interval | None:
    """Estimate `first` − `second` from paired jackknife replicates; None if their groupings differ."""
    left, right = first.replicates, second.replicates
    if not (left and right and left.groupings_hash == right.groupings_hash):
        return None
    differences = list(map(np.subtract, left.arrays, right.arrays, strict=True))
    replicates = Replicates(differences, max(left.min_error, right.min_error), left.groupings_hash)
    return _build_interval(first.value - second.value, replicates)


@np.errstate(divide="ignore", invalid="ignore")
def compute_p_value(interval: Interval) -> float:
    """Test a jackknife estimate against 0, and return the largest two-sided p value of any grouping."""
    assert interval.replicates
    t_values = abs(interval.value) / interval.replicates.compute_standard_errors()
    p_values = 2 * stdtr(interval.replicates.degrees_of_freedom, -t_values)
    return float(max(np.nan_to_num(p_values, nan=1), default=1))


def _build_interval(value: float, replicates: Replicates) -> Interval:
    """Return `value` with the widest 95% t interval from `replicates`; infinite if any error is undefined."""
    errors = replicates.compute_standard_errors()
    half_widths = errors * stdtrit(replicates.degrees_of_freedom, 0.975)
    half_width = float(half_widths.max()) if errors.size and np.isfinite(errors).all() else math.inf
    return Interval(value, value - half_width, value + half_width, replicates=replicates)
