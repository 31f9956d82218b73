"""The public hypothesis tests of a sweep: gains, trends with depth, equivalence bounds and comparisons."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bioattn._core.errors import InputError
from bioattn._core.validation import as_list
from bioattn.analysis.cell import Cell, iter_cells
from bioattn.analysis.condition_tables import Row, join_conditions, tabulate_conditions
from bioattn.analysis.conditions import split_conditions
from bioattn.analysis.contrasts import ContrastTerm, compute_slope_weights, estimate_contrast
from bioattn.analysis.crossfit import BetaSelection
from bioattn.analysis.design import Design
from bioattn.analysis.metrics import Z_SCORE_WEIGHTS
from bioattn.analysis.pairing import align_trials, pair_layers
from bioattn.analysis.results import Layer, Result, find_attention, find_layer, find_task, get_swept_depths


def estimate_gain(
    result: Result, measure: str = "accuracy", *, task: str | None = None, beta: float | str = "accuracy"
) -> pd.DataFrame:
    """Estimate the change that attention makes to any measure.

    Args:
        result: A sweep's result, or one task of it.
        measure: "accuracy" (the default). A yes-or-no task also has "auc", "dprime", "criterion", "hits" and
            "false_alarms". A report of an item's label also has "distractor_errors" and "other_errors".
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        beta: A β of the grid, or "accuracy" (the default) or "auc" for the one, other than 0, that is best
            by that measure on the other half of the trials.

    Returns:
        A row for each mechanism, layer and condition, with `gain`, its 95% interval (`gain_low`,
        `gain_high`), `gain_p`, `gain_p_holm` (corrected over all rows), and the β of each half. Where
        `at_chance` is true, a readout is at chance on clean items, and the interval is unbounded.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> estimate_gain(result, "criterion", beta=1)["layer"].tolist()
        ['conv5', 'conv6']
    """

    def iter_rows(subset: xr.Dataset) -> Iterator[Row]:
        for cell in iter_cells(subset):
            gain = cell.estimate_gain(measure, cell.select_beta(beta))
            row = gain.to_columns("gain", is_proportion=measure not in Z_SCORE_WEIGHTS)
            yield cell.identity_columns | row | cell.build_beta_columns(beta) | {"at_chance": cell.at_chance}

    return tabulate_conditions(find_task(result, task), iter_rows)


def fit_depth_trend(
    result: Result, measure: str = "accuracy", *, task: str | None = None, beta: float | str = "accuracy"
) -> pd.DataFrame:
    """Fit the least-squares slope of gain on depth, per layer.

    Sets of layers have no depth and are left out, as is a mechanism that was swept at only one depth.

    Args:
        result: A sweep's result, or one task of it.
        measure: "accuracy" (the default). A yes-or-no task also has "auc", "dprime", "criterion", "hits" and
            "false_alarms". A report of an item's label also has "distractor_errors" and "other_errors".
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        beta: A β of the grid, or "accuracy" (the default) or "auc" for the one, other than 0, that is best
            by that measure on the other half of the trials.

    Returns:
        A row for each mechanism and condition, with `n_layers`, `slope`, its 95% interval (`slope_low`,
        `slope_high`), `slope_p`, `slope_p_holm` and `at_chance`.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> fit_depth_trend(result)[["attention", "n_layers"]].values.tolist()
        [['tuning', 2]]
    """

    def iter_rows(subset: xr.Dataset) -> Iterator[Row]:
        design = Design(subset)
        for attention in map(str, subset["attention"].values):
            depths = pd.Series(get_swept_depths(subset, attention), dtype=float).dropna()
            if depths.nunique() > 1:
                weights = zip(depths.index, compute_slope_weights(depths.to_numpy()), strict=True)
                build_cell = partial(Cell, subset, design, attention)
                terms = [ContrastTerm(partial(build_cell, layer), weight, beta) for layer, weight in weights]
                slope = estimate_contrast(terms, measure)
                row = {"attention": attention, "n_layers": len(depths)} | slope.to_columns("slope")
                yield row | {"at_chance": slope.at_chance}

    if (table := tabulate_conditions(find_task(result, task), iter_rows)).empty:
        raise InputError("a trend with depth needs a mechanism that was swept at two or more single layers")
    return table


def bound_gain(
    result: Result,
    measure: str = "accuracy",
    *,
    task: str | None = None,
    beta: float | Sequence[float] | None = None,
    margin: float | None = None,
) -> pd.DataFrame:
    """Compute equivalence bounds on the gain, which can support a null result.

    Args:
        result: A sweep's result, or one task of it.
        measure: "accuracy" (the default). A yes-or-no task also has "auc", "dprime", "criterion", "hits" and
            "false_alarms". A report of an item's label also has "distractor_errors" and "other_errors".
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        beta: A β of the grid, or a list of them. By default, every β but 0 or, for a control of the cue, the
            β that its mechanism chose.
        margin: The smallest gain that would matter, in the measure's units: 0.02 is 2 points of accuracy.
            By default there is no test against one.

    Returns:
        A row for each mechanism, layer and condition. At one-sided 95% confidence each, no β gains more than
        `at_most`, and none gains less than `at_least`. With a margin, `no_gain` says that `at_most` is below
        it, and `equivalent` that both bounds are within ± it: the two one-sided tests of Schuirmann (1987).
        A row that is `at_chance` has neither. `beta_low` and `beta_high` span the βs that were covered.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> bound_gain(result, "auc", margin=0.01)["equivalent"].tolist()  # too few trials to tell
        [False, False]
    """
    limit = np.inf if measure in Z_SCORE_WEIGHTS else 1
    if margin is not None and not (isinstance(margin, numbers.Real) and 0 < float(margin) < limit):
        remedy = "" if measure in Z_SCORE_WEIGHTS else f". {measure} is a fraction: 2 points are margin=0.02"
        raise InputError(f"margin must be above 0 and below {limit}; got {margin!r}{remedy}")

    def iter_rows(subset: xr.Dataset) -> Iterator[Row]:
        for cell in iter_cells(subset):
            selections = _select_betas_to_bound(cell, as_list(beta))
            # The extremes over β form an intersection-union test, which needs no correction.
            bounds = np.clip([cell.bound_gain(measure, selection) for selection in selections], -limit, limit)
            row = {"at_least": bounds.min(), "at_most": bounds.max(), "at_chance": cell.at_chance}
            betas = cell.betas[[selection.beta_indices for selection in selections]]
            row |= {"beta_low": betas.min(), "beta_high": betas.max()}
            if margin is not None:
                row["no_gain"] = row["at_most"] < margin and not cell.at_chance
                row["equivalent"] = row["no_gain"] and row["at_least"] > -margin
            yield cell.identity_columns | row

    return tabulate_conditions(find_task(result, task), iter_rows)


def _select_betas_to_bound(cell: Cell, betas: Sequence[float]) -> list[BetaSelection]:
    """Return a selection for each of `betas`; if empty, each candidate β or a cue control's reference β."""
    if betas:
        return [cell.select_beta(beta) for beta in betas]
    if len(cell.betas) == 1:
        raise InputError(f"{cell.attention} at {cell.layer} has no β but 0, so there is no gain to bound")
    if cell.reference_name:
        return [cell.best_selection]
    return [BetaSelection.from_index(index) for index in cell.candidate_indices]


def compare(
    result: Result,
    other: Result | None = None,
    *,
    attention: str | tuple[str, str] | None = None,
    layer: Layer | tuple[Layer, Layer] | None = None,
    measure: str = "accuracy",
    task: str | None = None,
    beta: float | str | tuple[float | str, float | str] = "accuracy",
    gains: bool = True,
) -> pd.DataFrame:
    """Estimate the paired difference, first minus second, between two mechanisms, layers, βs or results.

    Give a pair for whatever differs, as in `attention=("tuning", "gradient")` or `layer=(13, 1)`.

    Args:
        result: A sweep's result, or one task of it.
        other: A second result on the same trials. By default both sides come from the first.
        attention: A mechanism, or one for each side. It may be left out if each side has only one.
        layer: A layer's name or depth, or one for each side. By default, every layer: paired by name or, if
            that gives more pairs, by depth. A layer that one side lacks has a row with no difference.
        measure: "accuracy" (the default). A yes-or-no task also has "auc", "dprime", "criterion", "hits" and
            "false_alarms". A report of an item's label also has "distractor_errors" and "other_errors".
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        beta: A β of the grid, or "accuracy" (the default) or "auc" for the one, other than 0, that is best
            by that measure on the other half of the trials. It may be a pair.
        gains: If True (the default), each side is a gain over its own baseline. If False, it is the measure
            itself.

    Returns:
        A row for each layer and condition, with `first`, `second`, `difference`, its 95% interval
        (`difference_low`, `difference_high`), `difference_p`, `difference_p_holm` (corrected over all rows),
        each side's β, and `at_chance`.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> compare(result, layer=(6, 5))[["first_layer", "second_layer"]].values.tolist()
        [['conv6', 'conv5']]
    """
    first = find_task(result, task)
    sides = (first, first if other is None else align_trials(first, find_task(other, first.attrs["task"])))
    mechanisms = list(map(find_attention, sides, _expand_pair("attention", attention), strict=True))
    depths = list(map(get_swept_depths, sides, mechanisms, strict=True))
    betas = _expand_pair("beta", beta)
    if layer is None:
        layer_pairs: Sequence[Sequence[str | None]] = pair_layers(*depths)
    else:
        layer_pairs = [list(map(find_layer, depths, _expand_pair("layer", layer), strict=True))]
    if other is None and all(pair[0] == pair[1] for pair in (mechanisms, layer_pairs[0], betas)):
        raise InputError("both sides are the same; pass a pair for attention, layer or beta, or pass other=")

    rows_by_condition = []
    for (condition, first_subset), (_, second_subset) in zip(*map(split_conditions, sides), strict=True):
        subsets, design = (first_subset, second_subset), Design(first_subset)
        side_pairs = (zip(subsets, mechanisms, layers, betas, strict=True) for layers in layer_pairs)
        rows = [_compare_sides(pair, design, measure, gains) for pair in side_pairs]
        rows_by_condition.append((condition, rows))
    return join_conditions(rows_by_condition)


def _compare_sides(sides: Iterable[tuple[Any, ...]], design: Design, measure: str, gains: bool) -> Row:
    """Return one row of `compare` from two (task, attention, layer, beta) `sides`; a layer may be None."""
    row: Row = {}
    beta_columns: Row = {}
    terms: list[ContrastTerm] = []
    for name, weight, (task, attention, layer, beta) in zip(("first", "second"), (1, -1), sides, strict=True):
        row |= {f"{name}_attention": attention, f"{name}_layer": layer, name: np.nan}
        if layer is not None:
            terms.append(ContrastTerm(cache(partial(Cell, task, design, attention, layer)), weight, beta))
            cell = terms[-1].build_cell()
            estimate = cell.estimate_gain if gains else cell.estimate
            row[name] = estimate(measure, cell.select_beta(beta)).value
            beta_columns |= {f"{name}_{key}": value for key, value in cell.build_beta_columns(beta).items()}
    if len(terms) == 2:
        row |= estimate_contrast(terms, measure, gains=gains).to_columns("difference")
    return row | beta_columns | {"at_chance": any(term.build_cell().at_chance for term in terms)}


def _expand_pair(parameter: str, value: Any) -> list[Any]:
    """Return [first, second] from `value`, one shared value or a pair. `parameter` names it in errors."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, 2):
        raise InputError(f"{parameter} must be one value or a pair; got {len(values)} values")
    return [values[0], values[-1]]
