"""Two-fold cross-fitting: score each half of the trials at the other's best β, to avoid optimistic bias."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bioattn.analysis.confidence_intervals import CROSSFIT_CORRELATION, Estimate
from bioattn.analysis.metrics import MeasureOutcomes


@dataclass(frozen=True, eq=False)
class BetaSelection:
    """The β that each half of the trials selected, as indices into a grid."""

    beta_indices: np.ndarray  # (half,): selected on that half, and scored on the other
    half_correlation: float = 0  # between the halves' errors; 0 for a β that was fixed in advance

    @classmethod
    def from_index(cls, index: int) -> BetaSelection:
        """Return the selection that fixes both halves of the trials at the β with this grid `index`."""
        return cls(np.full(2, index))


def select_best_beta(measure: MeasureOutcomes, candidates_by_half: Sequence[np.ndarray]) -> BetaSelection:
    """Select the β that maximizes `measure` on each half, among that half's β indices; the first of ties."""
    means = measure.half_means
    best_indices = [indices[means[indices, half].argmax()] for half, indices in enumerate(candidates_by_half)]
    has_alternatives = max(map(len, candidates_by_half)) > 1
    return BetaSelection(np.array(best_indices), CROSSFIT_CORRELATION if has_alternatives else 0)


def estimate_crossfit(
    measure: MeasureOutcomes, selection: BetaSelection, replicate_indices: np.ndarray
) -> Estimate:
    """Estimate `measure`, each half at the other's β. `replicate_indices` maps seeds to outcome rows."""
    design, (index0, index1) = measure.design, selection.beta_indices
    terms = np.where(design.half == 0, measure.outcomes[index1], measure.outcomes[index0]) * measure.weights
    trial_terms, seed_values = terms.mean(axis=0), terms.sum(axis=1)[replicate_indices]
    value, influence = float(trial_terms.sum()), 1 / measure.item_count
    correlation = selection.half_correlation
    return Estimate(design, value, trial_terms, seed_values, replicate_indices, influence, correlation)
