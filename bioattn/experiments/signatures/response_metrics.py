"""Metrics that treat feature-map responses as firing rates."""

import warnings
from collections.abc import Sequence

import numpy as np

from bioattn.experiments.signatures.context import LayerArrays
from bioattn.experiments.signatures.jackknife import Interval, estimate_mean
from bioattn.models.sites import Site

PREFERRING_FRACTION = 0.25
SILENT_FRACTION = 0.01
SILENCED_NOTE = "the ignored stimulus is silenced, which determines the result; see the matched values"


def compute_median_index(attended: np.ndarray, ignored: np.ndarray, unit_mask: np.ndarray) -> np.ndarray:
    """Return the median of (A − I) / (A + I) over `unit_mask`, for (..., unit) `attended` and `ignored`."""
    attended, ignored = attended.clip(min=0), ignored.clip(min=0)
    # This modulation index stays finite where A / I does not. A unit with no response above 0 is skipped.
    indices = (attended - ignored) / np.where(attended + ignored > 0, attended + ignored, np.nan)
    return compute_masked_median(indices, unit_mask)


def estimate_ratio(indices: np.ndarray, over: Sequence[np.ndarray]) -> Interval:
    """Jackknife the mean of (trial,) modulation `indices` over the groupings `over`, as the ratio A / I."""
    mean_index = estimate_mean(indices, over)
    return mean_index.mapped(lambda index: max(1 + index, 0) / (1 - index) if index < 1 else index * np.inf)


def is_silenced(response: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return, elementwise, whether |`response`| is below `SILENT_FRACTION` of |`reference`|."""
    return np.abs(response) < SILENT_FRACTION * np.abs(reference)


def is_any_site_silenced(sites: Sequence[Site], ignored: LayerArrays, attended: LayerArrays) -> bool:
    """Return whether, at any of `sites`, the sum of the `ignored` responses is silenced for most stimuli."""
    return any(
        is_silenced(np.abs(ignored[site.name]).sum(1), np.abs(attended[site.name]).sum(1)).mean() > 0.5
        for site in sites
    )


def is_saturated(indices: np.ndarray) -> bool:
    """Return whether most finite modulation `indices` are so near 1 that the ignored response is silenced."""
    return bool(is_silenced(1 - indices, 1 + indices).sum() > np.isfinite(indices).sum() / 2)


def select_preferring_units(preference: np.ndarray) -> np.ndarray:
    """Return a mask of the quarter of the units that have the highest (..., unit) `preference` scores."""
    return preference >= np.quantile(preference, 1 - PREFERRING_FRACTION, axis=-1, keepdims=True)


def compute_masked_median(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the median over the last axis of the non-NaN `values` where `mask` is true; NaN if none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmedian(np.where(mask, values, np.nan), axis=-1)
