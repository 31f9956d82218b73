"""The threshold-only baseline: the accuracy that per-category criteria reach without attention."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from bioattn.analysis import metrics
from bioattn.analysis.confidence_intervals import CROSSFIT_CORRELATION, Estimate
from bioattn.analysis.crossfit import BetaSelection, estimate_crossfit
from bioattn.analysis.design import Design, TrialGroups

_BIN_COUNT = 512


def estimate_threshold_baseline(
    design: Design, scores: np.ndarray, replicate_indices: np.ndarray
) -> Estimate:
    """Estimate the accuracy of cross-fitted thresholds on the unattended (replicate, trial) `scores`.

    The readout's own threshold of 0 is used if it does better, so that the error of fitting thresholds never
    favours attention. `replicate_indices` maps each seed to its row of `scores`.
    """
    is_correct = []
    for half in (0, 1):
        fit_mask = design.half == half
        adjusted = scores - _fit_category_offsets(design, scores, fit_mask)
        is_correct.append((adjusted > _fit_common_threshold(design, adjusted, fit_mask)) == design.present)
    # The three candidates take the role of βs: fitted on half 0, fitted on half 1, and the threshold 0.
    accuracy = metrics.compute_accuracy_outcomes(design, [*is_correct, (scores > 0) == design.present])
    selections = (BetaSelection.from_index(2), BetaSelection(np.arange(2), CROSSFIT_CORRELATION))
    estimates = (estimate_crossfit(accuracy, selection, replicate_indices) for selection in selections)
    return max(estimates, key=lambda estimate: round(estimate.value, 10))


def _fit_category_offsets(design: Design, scores: np.ndarray, fit_mask: np.ndarray) -> np.ndarray:
    """Return (replicate, trial) category thresholds minus their mean, fitted on the `fit_mask` trials."""
    category, present = design.categories.group_ids[fit_mask], design.present[fit_mask].astype(int)
    groups, fit_scores = TrialGroups(category, present), scores[:, fit_mask].astype(float)
    counts = np.zeros((len(design.categories), 2))
    means = np.zeros((len(scores), *counts.shape))
    counts[category, present] = groups.size_by_trial
    residuals = groups.center(fit_scores)
    means[:, category, present] = fit_scores - residuals
    has_both_classes, offsets = counts.all(axis=1), np.zeros(means.shape[:2], np.float32)
    if has_both_classes.sum() > 1:
        midpoints = means[:, has_both_classes].mean(axis=-1)  # A threshold lies midway between class means.
        deviations = midpoints - midpoints.mean(axis=1, keepdims=True)
        trial_variance = _estimate_trial_variance(design, residuals, fit_mask)
        # Without empirical Bayes shrinkage, few trials would do worse than one common threshold. It needs
        # the sampling variance of each midpoint, and the method-of-moments variance between categories.
        noise = trial_variance * (1 / counts[has_both_classes]).sum(axis=1) / 4
        signal = (deviations.var(axis=1, ddof=1, keepdims=True) - noise.mean(axis=1, keepdims=True)).clip(0)
        offsets[:, has_both_classes] = deviations * signal / np.maximum(signal + noise, np.finfo(float).tiny)
    return offsets[:, design.categories.group_ids]


def _estimate_trial_variance(design: Design, residuals: np.ndarray, fit_mask: np.ndarray) -> np.ndarray:
    """Return the (replicate, 1) variance, clustered by item, of the `residuals` of the `fit_mask` trials."""
    squares, source_counts = residuals**2, design.source_counts[fit_mask]
    cluster_sums = design.source_category_incidence[:, fit_mask] @ residuals.T
    products = (cluster_sums**2).sum(axis=0) - squares @ (source_counts - 1)
    # Bessel's correction for one mean per category, limited to a factor of 2.
    target_count = design.target_count / 2
    correction = target_count / max(target_count - len(design.categories), target_count / 2)
    return (np.maximum(products, squares.sum(axis=1)) * correction / fit_mask.sum())[:, None]


def _fit_common_threshold(design: Design, scores: np.ndarray, fit_mask: np.ndarray) -> float:
    """Return the `scores` threshold with the best kernel-smoothed balanced accuracy on `fit_mask` trials."""
    scores, present = scores[:, fit_mask].astype(float), design.present[fit_mask]
    values, value_indices = np.unique(scores, return_inverse=True)
    if present.all() or not present.any() or len(values) == 1:
        return 0
    weights = design.weights[fit_mask]
    signed_weights = np.where(present, -weights / weights[present].sum(), weights / weights[~present].sum())
    # Youden's J, which is linear in balanced accuracy, for a threshold just above each of `values`.
    youden = np.bincount(value_indices.ravel(), np.tile(signed_weights, len(scores))).cumsum()
    best_index = youden[:-1].round(10).argmax()
    peak = values[best_index : best_index + 2].mean()
    # The unsmoothed maximum is noisy, and the accuracy lost to that noise would favour attention.
    iqr = min(np.subtract(*np.percentile(scores[:, mask], [75, 25])) for mask in (present, ~present))
    if iqr == 0:
        return float(peak)
    bandwidth = 0.9 * (iqr / 1.34) * len(present) ** -0.2  # Silverman's rule of thumb
    # Search only near the unsmoothed peak, so that outliers do not coarsen the bins.
    thresholds = np.linspace(peak - 8 * bandwidth, peak + 8 * bandwidth, _BIN_COUNT + 1)
    curve = np.r_[0, youden][np.searchsorted(values, thresholds, side="right")]
    smoothed = gaussian_filter1d(curve, _BIN_COUNT / 16, mode="nearest").round(10)
    return float(np.median(thresholds[smoothed == smoothed.max()]))
