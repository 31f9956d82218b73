"""The rule by which one half of one condition's trials extends a grid of β."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from bioattn.analysis.metrics import MeasureOutcomes

MAX_EXTENSIONS = 3  # Each doubles the largest β of a grid, or halves the smallest.
MIN_LEAD_Z = 2.0  # standard errors by which one β must beat another, so that a flat curve is not extended
MAX_TIE_Z = 1.0
"""An endpoint within this many standard errors of the best β ties with it, so noise does not stop growth."""


class ExtendedGrid(NamedTuple):
    indices: np.ndarray  # of the scored βs that the half may select
    missing_betas: set[float]  # requested by the half, and not yet scored


def extend_grid(accuracy: MeasureOutcomes, betas: np.ndarray, indices: np.ndarray, half: int) -> ExtendedGrid:
    """Extend the grid `betas[indices]` within the scored `betas`, by `accuracy` on fold `half` (0 or 1).

    A sweep scores every β that any half or condition requests. Replaying the rule on the result keeps a half
    from selecting a β that only another half or condition requested.
    """
    missing_betas = set()
    for _ in range(MAX_EXTENSIONS):
        requested_betas = list(_iter_requested_betas(accuracy, betas, indices, half))
        missing_betas |= set(requested_betas) - set(betas.tolist())
        available_indices = np.flatnonzero(np.isin(betas, requested_betas))
        if not available_indices.size:
            break
        indices = np.union1d(indices, available_indices)
    return ExtendedGrid(indices, missing_betas)


def _iter_requested_betas(
    accuracy: MeasureOutcomes, betas: np.ndarray, indices: np.ndarray, half: int
) -> Iterator[float]:
    """Yield a β beyond each end of `betas[indices]` where `accuracy` on fold `half` (0 or 1) may peak."""
    best_index = indices[accuracy.half_means[indices, half].argmax()]
    compute_lead = partial(_compute_mcnemar_z, accuracy, half, best_index)
    lead_over_baseline = compute_lead(0)
    is_helpful, is_harmful = lead_over_baseline > MIN_LEAD_Z, lead_over_baseline < 0
    is_falling = best_index == indices[0] and len(indices) > 1 and compute_lead(indices[1]) > MIN_LEAD_Z
    if is_helpful and compute_lead(indices[-1]) < MAX_TIE_Z:
        yield float(betas[indices[-1]] * 2)
    # A harmful grid is not extended towards 0, where the harm would look like a null effect.
    if (is_helpful and compute_lead(indices[0]) < MAX_TIE_Z) or (is_falling and not is_harmful):
        yield float(betas[indices[0]] / 2)


def _compute_mcnemar_z(accuracy: MeasureOutcomes, half: int, index: int, other_index: int) -> float:
    """Return McNemar's z, Σd / √Σd², on fold `half`: accuracy at the β of `index` minus `other_index`'s."""
    differences = accuracy.outcomes[index].mean(axis=0) - accuracy.outcomes[other_index].mean(axis=0)
    terms = (differences * accuracy.weights)[accuracy.design.half == half]
    # z is often exactly on a threshold, where rounding error would make the result depend on trial order.
    return round(float(terms.sum() / np.linalg.norm(terms)), 9) if terms.any() else 0.0
