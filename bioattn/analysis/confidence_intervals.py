"""Cluster-robust standard errors, t intervals and p values. docs/statistics.md reports their calibration."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from bioattn.analysis.design import Design

PSEUDOCOUNT = 4
"""Pseudo-items added to a variance, two in each direction, as in the "plus four" interval of a proportion.
If none of n items changed, the 95% limit is then 3.9/n; the exact binomial limit is 3.7/n."""
CROSSFIT_CORRELATION = 1 / 4
"""The assumed correlation between the two halves' errors in a cross-fitted gain, when no β is better than
another. It is about 1/6 if each β's error is independent of the baseline's, and 1/π if errors grow with β."""
MAX_CORRELATION = 1 / 3
"""The same correlation for a contrast of several cross-fitted gains, where the baseline's error cancels."""


class _Variance(NamedTuple):
    """An estimated sampling variance, whose square root is a standard error, and its degrees of freedom."""

    value: float
    df: float


@dataclass(frozen=True, eq=False)
class Estimate:
    """A statistic, linearized as a sum over trials. Linear combinations of estimates are paired by trial.

    Attributes:
        trial_terms: (trial,) each trial's contribution, averaged over seeds.
        seed_values: (seed,) the statistic for each seed, up to an additive constant.
        replicate_indices: (seed,) equal for seeds with identical scores, which are one replicate.
        item_influence: The change that one source item can cause. It is infinite for a readout at chance.
        half_correlation: The correlation between the halves' errors that cross-fitting induces.
        shared_grid_estimate: The same contrast on the cells' common βs; see `estimate_contrast`.
    """

    design: Design
    value: float
    trial_terms: np.ndarray
    seed_values: np.ndarray
    replicate_indices: np.ndarray
    item_influence: float
    half_correlation: float
    shared_grid_estimate: Estimate | None = None

    def __add__(self, other: Estimate) -> Estimate:
        replicate_pairs = self.replicate_indices * len(other.replicate_indices) + other.replicate_indices
        return Estimate(
            self.design,
            self.value + other.value,
            self.trial_terms + other.trial_terms,
            self.seed_values + other.seed_values,
            np.unique(replicate_pairs, return_inverse=True)[1],
            max(self.item_influence, other.item_influence),
            min(self.half_correlation + other.half_correlation, MAX_CORRELATION),
        )

    def __mul__(self, factor: float) -> Estimate:
        products = (self.value * factor, self.trial_terms * factor, self.seed_values * factor)
        item_influence = self.item_influence if self.at_chance else self.item_influence * abs(factor)
        return Estimate(self.design, *products, self.replicate_indices, item_influence, self.half_correlation)

    def __sub__(self, other: Estimate) -> Estimate:
        return self + other * -1

    @property
    def at_chance(self) -> bool:
        """Whether the estimate depends on a readout that is at chance on clean items."""
        return bool(np.isinf(self.item_influence))

    def compute_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return (low, high) at confidence `level`: the wider t interval, clustered by item or category."""
        half_width = max(np.sqrt(variance) * stdtrit(df, (1 + level) / 2) for variance, df in self._variances)
        limits = [self.value - half_width, self.value + half_width]
        if self.shared_grid_estimate:
            limits += self.shared_grid_estimate.compute_interval(level)
        return float(np.min(limits)), float(np.max(limits))

    def compute_bounds(self, skewness: float) -> tuple[float, float]:
        """Return the lower and upper one-sided 95% limits, assuming this `skewness` across categories.

        Few categories cannot estimate their skewness, and a one-sided limit is sensitive to it. So their t
        quantile gains the first Cornish-Fisher term, skewness × (2t² + 1) / (6√n).
        """
        half_widths = [np.sqrt(variance) * stdtrit(df, 0.95) for variance, df in self._variances]
        for variance, df in self._variances[1:]:  # clustered by category
            quantile = stdtrit(df, 0.95)
            correction = skewness * (2 * quantile**2 + 1) / (6 * np.sqrt(df + 1))
            half_widths.append(np.sqrt(variance) * (quantile + correction))
        return float(self.value - max(half_widths)), float(self.value + max(half_widths))

    def compute_p_value(self) -> float:
        """Return the two-sided p value, which is below 0.05 exactly when the 95% interval excludes 0."""
        p_values = [2 * stdtr(df, -abs(self.value) / np.sqrt(variance)) for variance, df in self._variances]
        if shared := self.shared_grid_estimate:
            p_values.append(1 if shared.value * self.value < 0 else shared.compute_p_value())
        return float(np.max(p_values))

    def to_columns(self, name: str, *, is_proportion: bool = False) -> dict[str, float]:
        """Return `name` and its 95% `_low`, `_high` and `_p` columns. `is_proportion` clips limits to ±1."""
        low, high = np.clip(self.compute_interval(), -1, 1) if is_proportion else self.compute_interval()
        p_value = self.compute_p_value()
        return {name: self.value, f"{name}_low": low, f"{name}_high": high, f"{name}_p": p_value}

    @cached_property
    def _variances(self) -> list[_Variance]:
        """The variance clustered by source item and then, if it is defined, by category."""
        if self.at_chance:
            return [_Variance(np.inf, 1)]
        cluster_variances = _estimate_cluster_variances(self.design, self.trial_terms)
        # Var(a + b) = (1 + r)(Var a + Var b) for two halves of equal variance and correlation r.
        variances = [_Variance(value * (1 + self.half_correlation), df) for value, df in cluster_variances]
        # The pseudocount keeps the variance positive when all items have the same outcome.
        variances[0] = _Variance(variances[0].value + PSEUDOCOUNT * self.item_influence**2, variances[0].df)
        replicates = self.seed_values[np.unique(self.replicate_indices, return_index=True)[1]]
        if len(replicates) > 1 and (seed_variance := replicates.var(ddof=1) / len(replicates)) > 0:
            return [_add_variances(term, _Variance(seed_variance, len(replicates) - 1)) for term in variances]
        return variances


def _add_variances(*variances: _Variance) -> _Variance:
    """Sum independent variances, with Satterthwaite's degrees of freedom."""
    total = sum(variance.value for variance in variances)
    return _Variance(total, 1 / sum((value / total) ** 2 / df for value, df in variances))


def _estimate_cluster_variances(design: Design, trial_terms: np.ndarray) -> list[_Variance]:
    """Estimate the variance of `trial_terms.sum()`, clustered by source item and, if possible, by category.

    Both are sandwich estimators with a degrees-of-freedom correction. A pair of trials counts once per shared
    item. A trial is in each of its items' clusters, so surplus copies of its squared residual are subtracted.
    """
    category_count = len(design.categories)
    residuals = design.category_classes.center(trial_terms)
    source_squares = _sum_squares(design.source_incidence @ residuals)
    products = max(source_squares - (design.source_counts - 1) @ residuals**2, _sum_squares(residuals))
    source_df = max(design.target_count - category_count, 1)
    source_variance = _Variance(products * design.target_count / source_df, source_df)

    category_squares = _sum_squares(design.categories.sum(design.classes.center(trial_terms)))
    # An item is a distractor for several categories, which makes their totals covary.
    covariance = max(source_squares - _sum_squares(design.source_category_incidence @ residuals), 0)
    if category_count == 1 or category_squares + covariance == 0:
        return [source_variance]
    # Satterthwaite's degrees of freedom would be largest just when `category_squares` is small by chance.
    df = category_count - 1
    return [source_variance, _Variance((category_squares + covariance) * category_count / df, df)]


def _sum_squares(values: np.ndarray) -> float:
    return float(values @ values)


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Adjust `p_values` by Holm's (1979) step-down method. NaN stays NaN and does not count as a test."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
