"""Accuracy, hit and false-alarm rates, and AUC, each as a weighted mean of per-trial outcomes.

The functions take one (replicate, trial) array for each β. A replicate is a seed with distinct scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
from scipy.stats import rankdata

from bioattn.analysis.design import Design, TrialGroups

Z_SCORE_WEIGHTS = {"dprime": (1.0, -1.0), "criterion": (-0.5, -0.5)}
"""The weights of z(hit rate) and z(false-alarm rate) in d′ and criterion."""
_MAX_RANKED_SCORES = 2**14  # per batch of βs, since ranking needs about 100 bytes per score


@dataclass(frozen=True, eq=False)
class MeasureOutcomes:
    """The per-trial outcomes of one measure at every β. Their weighted mean is the measure."""

    design: Design
    weights: np.ndarray  # (trial,), summing to 1
    outcomes: Sequence[np.ndarray]  # (replicate, trial) for each β
    item_count: int  # independent source items

    @cached_property
    def half_means(self) -> np.ndarray:
        """(β, half): the measure on each half, up to a constant factor, rounded so that equal values tie."""
        # Rebalance the classes within each half, since an imbalance would favour a shift of criterion.
        strata = 2 * self.design.half + self.design.present
        totals = np.bincount(strata, self.weights, 4)
        sums = np.array([np.bincount(strata, rows.mean(axis=0) * self.weights, 4) for rows in self.outcomes])
        means = np.divide(sums, totals, out=np.zeros_like(sums), where=totals > 0)
        return means.reshape(-1, 2, 2).sum(axis=-1).round(10)


def make_undefined_outcomes(design: Design, scores: Sequence[np.ndarray]) -> MeasureOutcomes:
    """Return all-NaN outcomes, shaped like `scores`, for a measure that `design` leaves undefined."""
    return compute_accuracy_outcomes(design, [np.full(scores[0].shape, np.nan)] * len(scores))


def compute_accuracy_outcomes(design: Design, is_correct: Sequence[np.ndarray]) -> MeasureOutcomes:
    """Return the outcomes of balanced accuracy, from a (replicate, trial) mask `is_correct` for each β."""
    return MeasureOutcomes(design, design.weights, is_correct, design.target_count + design.foil_count)


def compute_rate_outcomes(design: Design, scores: Sequence[np.ndarray], *, present: bool) -> MeasureOutcomes:
    """Return the outcomes of the hit rate if `present`, else the false-alarm rate, from each β's logits."""
    weights = np.where(design.present == present, 2 * design.weights, 0)
    item_count = design.target_count if present else design.foil_count
    return MeasureOutcomes(design, weights, [beta_scores > 0 for beta_scores in scores], item_count)


def compute_auc_outcomes(design: Design, scores: Sequence[np.ndarray]) -> MeasureOutcomes:
    """Return the outcomes of the ROC area, computed within each category and half and then averaged.

    Each half is scored at one β, so scores at different βs are never compared. A trial's outcome is its
    jackknife pseudo-value, from the placement values of DeLong et al. (1988).
    """
    strata, classes = design.category_halves, design.category_half_classes
    opposite_counts = strata.size_by_trial - classes.size_by_trial  # the stratum's trials of the other class
    if not opposite_counts.any():
        return make_undefined_outcomes(design, scores)

    def rank_within(groups: TrialGroups, ranks: np.ndarray) -> np.ndarray:
        """Convert (..., trial) `ranks` among all trials to ranks within each trial's group."""
        offsets = np.cumsum(groups.sizes) - groups.sizes
        return rankdata(ranks + groups.group_ids * len(design), axis=-1) - offsets[groups.group_ids]

    outcomes: list[np.ndarray] = []
    for batch in batched(scores, max(_MAX_RANKED_SCORES // scores[0].size, 1), strict=False):
        ranks = rankdata(batch, axis=-1).astype(float)
        lower_counts = rank_within(strata, ranks) - rank_within(classes, ranks)  # among the other class
        concordant_counts = np.where(design.present, lower_counts, opposite_counts - lower_counts)
        placements = concordant_counts / np.maximum(opposite_counts, 1)
        # Each class estimates the whole area but has half of the weight, so its deviations are doubled.
        outcomes.extend(placements + classes.center(placements))
    weights = (opposite_counts > 0) / classes.size_by_trial
    return MeasureOutcomes(design, weights / weights.sum(), outcomes, design.target_count + design.foil_count)
