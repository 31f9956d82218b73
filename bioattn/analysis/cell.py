"""The statistics of one cell of a sweep: one mechanism at one layer, in one condition."""

import numbers
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.analysis import crossfit, metrics, results, seeds
from bioattn.analysis.confidence_intervals import PSEUDOCOUNT, Estimate
from bioattn.analysis.crossfit import BetaSelection
from bioattn.analysis.design import ERROR_MEASURES, Design
from bioattn.analysis.grid_growth import ExtendedGrid, extend_grid
from bioattn.analysis.metrics import Z_SCORE_WEIGHTS, MeasureOutcomes
from bioattn.analysis.schema import REFERENCE_NOT_RUN

UNATTENDED = BetaSelection.from_index(0)


class Cell:
    """The scores of one mechanism at one layer, at every β that was swept there.

    `task` comes from `find_task` or `split_tasks`, and `variable` names one readout's scores in it.

    Attributes:
        betas: The swept βs in tie-breaking order: by |β|, positive before negative. Index 0 is β = 0.
        initial_indices: The indices in `betas` of the nonzero βs of the grid before any extension.
        reference_name: For a cue control, the mechanism whose β it uses; otherwise "".
        at_chance: Whether a readout is at chance on clean items, which makes every interval unbounded.
        scores: For each β, (replicate, trial) logits or, in a task with choices, the reported choice's index.
        replicate_indices: Each seed's row in `scores`. It is [0] if all seeds are identical.
    """

    def __init__(
        self, task: xr.Dataset, design: Design, attention: str, layer: str, variable: str = "score"
    ) -> None:
        self.design, self.attention, self.layer = design, attention, layer
        self._task, self._variable = task, variable
        row, column = task.indexes["attention"].get_loc(attention), task.indexes["layer"].get_loc(layer)
        depth = float(task["depth"].values[column])
        self.identity_columns: dict[str, Any] = {"attention": attention, "layer": layer, "depth": depth}
        self.reference_name = str(task["attention_reference"].values[row])
        self.at_chance = bool(task["at_chance"].values[row, column].any())

        grid = task["beta"].values
        order = np.lexsort((-grid, np.abs(grid)))
        swept_indices = order[task["swept"].values[row, column, order].astype(bool)]
        self.betas = grid[swept_indices]
        if 0 not in self.betas:
            raise InputError(f"{attention} at {layer} lacks β = 0, which is the baseline of every gain")
        # β = 0 is not a candidate: it would be selected wherever attention does harm, and hide the harm.
        nonzero_indices = np.flatnonzero(self.betas) if self.betas.any() else np.array([0])
        added = task["added"].values[row, column] if "added" in task else np.zeros(len(grid))
        is_added = added[swept_indices[nonzero_indices]] > 0
        self._is_extended = is_added.any() and not is_added.all()  # A subset may contain only added βs.
        self.initial_indices = nonzero_indices[~is_added] if self._is_extended else nonzero_indices

        logits = task.variables[variable][row, column].values
        seed_count = task.variables[variable].sizes.get("seed", 1)
        shape = (seed_count, task.variables["half"].size, -1)  # (seed, trial, choice)
        valid_trials = results.index_valid_trials(task)
        arrays = [logits[index].reshape(shape)[:, valid_trials] for index in swept_indices]
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError(f"{attention} at {layer} has scores that are not finite; try smaller βs")
        seed_indices, indices = np.unique(seeds.find_duplicate_seeds(arrays), return_inverse=True)
        self.distinct_seed_count = len(seed_indices)
        self.replicate_indices = indices if self.distinct_seed_count > 1 else indices[:1]
        responses = (array[..., 0] if design.is_yes_no else array.argmax(-1) for array in arrays)
        self.scores = [response[seed_indices] for response in responses]
        self._outcomes: dict[str, MeasureOutcomes] = {}

    def get_outcomes(self, measure: str) -> MeasureOutcomes:
        """Return the memoized per-trial outcomes of `measure`, which must not be d′ or criterion."""
        if measure not in self._outcomes:
            self._outcomes[measure] = self._compute_outcomes(measure)
        return self._outcomes[measure]

    def _compute_outcomes(self, measure: str) -> MeasureOutcomes:
        """Compute the per-trial outcomes of `measure` at every β. With babble, error measures are NaN."""
        design, scores = self.design, self.scores
        if measure in ERROR_MEASURES and design.has_babble:
            return metrics.make_undefined_outcomes(design, scores)
        if measure == "auc":
            return metrics.compute_auc_outcomes(design, scores)
        if measure in ("hits", "false_alarms"):
            return metrics.compute_rate_outcomes(design, scores, present=measure == "hits")
        is_counted = [self._match_responses(measure, beta_scores) for beta_scores in scores]
        return metrics.compute_accuracy_outcomes(design, is_counted)

    def _match_responses(self, measure: str, scores: np.ndarray) -> np.ndarray:
        """Return a (replicate, trial) mask of one β's `scores` that are correct, or the error `measure`."""
        if self.design.is_yes_no:
            return (scores > 0) == self.design.present
        reports = self._task.variables["choice"].values[scores]
        is_correct = reports == self.design.truth
        if measure == "accuracy":
            return is_correct
        is_distractor = (reports[..., None] == self.design.distractor_reports).any(axis=-1)
        return ~is_correct & (is_distractor == (measure == "distractor_errors"))

    @cached_property
    def reference(self) -> Cell | None:
        """The cell that selects this cue control's β; None if there is none, or only one β to select."""
        task, name = self._task, self.reference_name
        if name in ("", REFERENCE_NOT_RUN):
            return None
        if name in task.indexes["attention"] and self.layer in results.get_swept_depths(task, name):
            return Cell(task, self.design, name, self.layer, self._variable)
        if len(self.betas) <= 2:
            return None
        raise InputError(
            f"{self.attention} is scored at the β that {name} chooses, but this selection lacks {name}; "
            f"keep both, as in sel(attention={[name, self.attention]}), or select one β besides 0"
        )

    @cached_property
    def candidates_by_half(self) -> list[np.ndarray]:
        """For each cross-fitting half of the trials, the indices in `betas` that it may select."""
        if reference := self.reference:
            # A saved control may have been extended separately, and so lack a β of its reference.
            return [self.find_beta_indices(grid) for grid in reference.grids_by_half]
        if self.reference_name:
            return [self.initial_indices[-1:]] * 2
        if not self._is_extended:
            return [self.initial_indices] * 2
        if self._variable != "score":  # Only the main readout extends a grid.
            return Cell(self._task, self.design, self.attention, self.layer).candidates_by_half
        return [self.extend_grid(half).indices for half in (0, 1)]

    def extend_grid(self, half: int) -> ExtendedGrid:
        """Return the initial grid of β as extended by the trials of cross-fitting fold `half` (0 or 1)."""
        return extend_grid(self.get_outcomes("accuracy"), self.betas, self.initial_indices, half)

    @cached_property
    def grids_by_half(self) -> list[np.ndarray]:
        """For each cross-fitting half of the trials, the values of β that it may select."""
        return [self.betas[indices] for indices in self.candidates_by_half]

    @cached_property
    def candidate_indices(self) -> np.ndarray:
        """The indices in `betas` that either half may select. Others were added for another condition."""
        return np.union1d(*self.candidates_by_half)

    @cached_property
    def best_selection(self) -> BetaSelection:
        """The nonzero β with the highest accuracy on each half; for a cue control, its reference's β."""
        return self.select_beta("accuracy")

    def find_beta_indices(self, values: np.ndarray) -> np.ndarray:
        """Return the increasing indices in `self.betas` of the βs in `values`, skipping unswept ones."""
        return np.flatnonzero(np.isin(self.betas, values))

    def select_beta(self, beta: float | str, grids_by_half: list[np.ndarray] | None = None) -> BetaSelection:
        """Select the value `beta` or, if it is "accuracy" or "auc", the β that maximizes that on each half.

        An observer cannot know that a cue is invalid, so a cue control uses the selection of its reference.
        `grids_by_half` overrides the βs that each half may select.
        """
        if isinstance(beta, str):
            self._check_choice("beta", beta, ("accuracy", "auc") if self.design.is_yes_no else ("accuracy",))
            selector = self.reference or self
            candidates = [selector.find_beta_indices(grid) for grid in grids_by_half or self.grids_by_half]
            selection = crossfit.select_best_beta(selector.get_outcomes(beta), candidates)
            own_indices = (selector.betas[selection.beta_indices, None] == self.betas).argmax(axis=1)
            return replace(selection, beta_indices=own_indices)
        if not isinstance(beta, numbers.Real):
            raise InputError(f'beta must be one number, "accuracy" or "auc"; got {beta!r}')
        matches = np.flatnonzero(np.isclose(self.betas, beta, rtol=1e-6, atol=0))
        if not matches.size:
            parameter = f"β for {self.attention} at {self.layer}"
            raise make_unknown_choice_error(parameter, beta, np.sort(self.betas))
        return BetaSelection.from_index(matches[0])

    def build_beta_columns(self, beta: float | str = "accuracy") -> dict[str, object]:
        """Return `beta_half0`, `beta_half1` and `beta_source` (their selector) for `select_beta(beta)`."""
        values = self.betas[self.select_beta(beta).beta_indices]
        if not isinstance(beta, str):
            source = "fixed"
        elif self.reference_name == REFERENCE_NOT_RUN and len(self.betas) > 2:
            source = "strongest"
        elif reference := self.reference:
            is_equal = np.array_equal(reference.betas[reference.select_beta(beta).beta_indices], values)
            source = reference.attention if is_equal else f"{reference.attention}, on the shared grid"
        else:
            source = self.attention
        return {"beta_half0": values[0], "beta_half1": values[1], "beta_source": source}

    def estimate(self, measure: str, selection: BetaSelection) -> Estimate:
        """Estimate `measure`, scoring each half of the trials at the other half's β in `selection`."""
        self._check_choice("measure", measure, self.design.measures)
        if measure in Z_SCORE_WEIGHTS:
            hit_weight, false_alarm_weight = Z_SCORE_WEIGHTS[measure]
            estimate = self._estimate_z_score("hits", selection) * hit_weight
            estimate += self._estimate_z_score("false_alarms", selection) * false_alarm_weight
        else:
            outcomes = self.get_outcomes(measure)
            estimate = crossfit.estimate_crossfit(outcomes, selection, self.replicate_indices)
        return replace(estimate, item_influence=np.inf) if self.at_chance else estimate

    def estimate_gain(self, measure: str, selection: BetaSelection) -> Estimate:
        """Estimate `measure` at the selected β minus `measure` at β = 0."""
        return self.estimate(measure, selection) - self.estimate(measure, UNATTENDED)

    def bound_gain(self, measure: str, selection: BetaSelection) -> tuple[float, float]:
        """Return the (lower, upper) one-sided 95% limits of `estimate_gain(measure, selection)`."""
        # AUC is nearer its ceiling, and so is more skewed.
        return self.estimate_gain(measure, selection).compute_bounds(skewness=1 if measure == "auc" else 0.5)

    def _estimate_z_score(self, measure: str, selection: BetaSelection) -> Estimate:
        """Estimate z = Φ⁻¹(rate) of `measure`, "hits" or "false_alarms", by the delta method (1/φ(z))."""
        rate = crossfit.estimate_crossfit(self.get_outcomes(measure), selection, self.replicate_indices)
        if not 0 < round(rate.value, 10) < 1:  # z is NaN: any correction would depend on the trial count.
            return replace(rate * np.nan, item_influence=rate.item_influence)
        # Near 0 and 1 the tangent misjudges an item's influence, so use a secant over PSEUDOCOUNT items.
        shift = np.copysign(min(PSEUDOCOUNT * rate.item_influence, 0.49), 0.5 - rate.value)
        z, shifted_z = ndtri([rate.value, rate.value + shift]).tolist()
        influence = max(abs(shifted_z - z) / PSEUDOCOUNT, np.sqrt(2 * np.pi) * rate.item_influence)
        return replace(rate * (np.sqrt(2 * np.pi) * np.exp(z**2 / 2)), value=z, item_influence=influence)

    def _check_choice(self, parameter: str, value: str, choices: tuple[str, ...]) -> None:
        """Raise an InputError that names the argument `parameter` unless its `value` is in `choices`."""
        if value not in choices:
            suffix = "" if self.design.is_yes_no else " in readout"
            raise make_unknown_choice_error(parameter + suffix, value, choices)


def iter_cells(task: xr.Dataset) -> Iterator[Cell]:
    """Yield the cell of each mechanism at each of its layers, lazily to bound memory."""
    design = Design(task)
    for attention in map(str, task["attention"].values):
        for layer in results.get_swept_depths(task, attention):
            yield Cell(task, design, attention, layer)
