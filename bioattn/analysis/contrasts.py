"""Paired contrasts between cells, each of which has its own grid of β."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bioattn._core.cache_keys import hash_values
from bioattn.analysis.cell import Cell
from bioattn.analysis.confidence_intervals import Estimate


class ContrastTerm(NamedTuple):
    """One cell of a contrast, with its weight and its argument to `Cell.select_beta`."""

    build_cell: Callable[[], Cell]  # called on demand, so that only one cell is in memory at a time
    weight: float
    beta: float | str = "accuracy"


def estimate_contrast(terms: Sequence[ContrastTerm], measure: str, *, gains: bool = True) -> Estimate:
    """Estimate a weighted sum of the cells' gains in `measure` or, without `gains`, of the measure itself.

    The weights must sum to 0. Equal initial grids may be extended unequally by chance, which makes equivalent
    cells differ. The contrast is then also estimated on their common βs, and its interval spans both.
    """

    def estimate_term(term: ContrastTerm, cell: Cell, grids: list[np.ndarray] | None = None) -> Estimate:
        """Return the weighted estimate of `term`'s `cell`. `grids` overrides each half's candidate βs."""
        estimate = cell.estimate_gain if gains else cell.estimate
        return estimate(measure, cell.select_beta(term.beta, grids)) * term.weight

    estimates, searched_grids, baseline_hashes = [], {}, set()
    common_grids: dict[tuple[float, ...], list[np.ndarray]] = {}  # for each initial grid, a grid per half
    for index, term in enumerate(terms):
        cell = term.build_cell()
        estimates.append(estimate_term(term, cell))
        baseline_hashes.add(hash_values(cell.scores[0][cell.replicate_indices]))
        if isinstance(term.beta, str):
            initial_grid = tuple(cell.betas[np.intersect1d(cell.initial_indices, cell.candidate_indices)])
            searched_grids[index] = initial_grid, sum(map(len, cell.grids_by_half))
            grids = common_grids.get(initial_grid, cell.grids_by_half)
            common_grids[initial_grid] = list(map(np.intersect1d, grids, cell.grids_by_half, strict=True))
    contrast = sum(estimates[1:], estimates[0])
    if gains and np.isnan(contrast.value) and len(baseline_hashes) == 1:
        # The weights sum to 0, so a common baseline cancels, even if its d′ is undefined.
        return estimate_contrast(terms, measure, gains=False)
    has_unequal_grids = False
    for index, (initial_grid, beta_count) in searched_grids.items():
        if beta_count > sum(map(len, grids := common_grids[initial_grid])):
            estimates[index] = estimate_term(terms[index], terms[index].build_cell(), grids)
            has_unequal_grids = True
    shared_grid_estimate = sum(estimates[1:], estimates[0]) if has_unequal_grids else None
    return replace(contrast, shared_grid_estimate=shared_grid_estimate)


def compute_slope_weights(depths: np.ndarray) -> np.ndarray:
    """Return the contrast weights that give the ordinary least-squares slope on `depths`."""
    deviations = depths - depths.mean()
    return deviations / (deviations @ deviations)
