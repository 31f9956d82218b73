"""The summary table of a sweep, with a row for each task, mechanism, layer and condition."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from bioattn.analysis.cell import UNATTENDED, Cell, iter_cells
from bioattn.analysis.condition_tables import Row, tabulate_conditions
from bioattn.analysis.conditions import get_factor_labels
from bioattn.analysis.confidence_intervals import Estimate
from bioattn.analysis.crossfit import BetaSelection
from bioattn.analysis.design import ERROR_MEASURES
from bioattn.analysis.results import Result, read_run_config, split_tasks
from bioattn.analysis.threshold_baseline import estimate_threshold_baseline

# Scripts outside the project rely on these names and on their order.
FIXED_COLUMNS = (
    *("task", "attention", "layer", "depth"),
    *("baseline", "accuracy", "gain", "gain_low", "gain_high"),
    *("auc_baseline", "auc", "dprime", "criterion", "threshold_only"),
)
_COUNT_COLUMNS = ("n_categories", "n_trials", "n_seeds")
_LAST_COLUMNS = ("chance", "clean_accuracy", *_COUNT_COLUMNS, "at_chance", "data", "builtin")
MIN_LATE_IMPROVEMENT = 0.05
"""The relative fall in validation loss, over the last quarter of a fit, that counts as still improving."""


def summarize(result: Result, *, beta_on_test: bool | None = None) -> pd.DataFrame:
    """Tabulate what attention gains at each layer, with β chosen on other trials than those scored.

    β is never 0, so a harmful mechanism has a negative gain. A control of the cue uses the β of its
    mechanism. If a row is `at_chance`, its readout is at chance on clean items, so every interval spans the
    measure's whole range and every p is 1.

    Args:
        result: A sweep's result, or one task of it.
        beta_on_test: Whether to add the optimistic figures of Lindsay and Miller (2018), who took each
            category's best β on the test trials. By default, only for a run with the `paper` preset.

    Returns:
        A row for each task, condition, mechanism and layer. docs/results.md describes the columns.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> summarize(result)[["attention", "layer"]].values.tolist()
        [['tuning', 'conv5'], ['tuning', 'conv6']]
    """
    tasks = split_tasks(result).values()
    iter_rows = partial(_iter_summary_rows, beta_on_test=beta_on_test)
    table = pd.concat([tabulate_conditions(task, iter_rows) for task in tasks], ignore_index=True)
    factors = [name for task in tasks for name in get_factor_labels(task)]
    leading_columns = dict.fromkeys([*FIXED_COLUMNS, *factors, *table.drop(columns=list(_LAST_COLUMNS))])
    return table.reindex(columns=[*leading_columns, *_LAST_COLUMNS])


def describe_betas(rows: pd.DataFrame) -> list[str]:
    """Return notes on mechanisms in the summary `rows` that did not select their β, or whose βs all harm."""
    if "beta_source" not in rows:  # A saved summary.csv may lack the column.
        return []
    controls = rows[rows["beta_source"] != rows["attention"]].drop_duplicates(["attention", "beta_source"])
    notes = [
        f"{name} was run without its mechanism, and is scored at its strongest β."
        if source == "strongest"
        else f"{name} is scored at the β of {source}."
        for name, source in zip(controls["attention"], controls["beta_source"], strict=True)
    ]
    if harmful_names := ", ".join(rows["attention"][rows["grid_may_start_too_high"]].unique()):
        notes.append(f"Where {harmful_names} does harm at every β, the grid may start too high.")
    return notes


def _iter_summary_rows(task: xr.Dataset, beta_on_test: bool | None) -> Iterator[Row]:
    """Yield the summary row of each cell of a single-condition `task`. See `summarize` for `beta_on_test`."""
    if beta_on_test is None:
        beta_on_test = read_run_config(task).get("preset") == "paper"
    metadata = {name: task.attrs.get(name, np.nan) for name in ("task", "chance", "clean_accuracy", "data")}
    metadata["builtin"] = bool(task.attrs.get("builtin"))
    previous_scores = np.empty(0)
    for cell in iter_cells(task):
        design, row = cell.design, cell.identity_columns | _build_accuracy_columns(cell)
        if design.is_yes_no:
            # Most cells share their unattended scores, so the baseline is refitted only when these change.
            if not np.array_equal(scores := cell.scores[0][cell.replicate_indices], previous_scores):
                threshold_only = estimate_threshold_baseline(design, cell.scores[0], cell.replicate_indices)
                previous_scores = scores
            row |= _build_detection_columns(cell, threshold_only)
        if design.distractor_reports is not None:
            row |= _build_measure_columns(cell, ERROR_MEASURES)
            largest_beta = BetaSelection.from_index(cell.initial_indices[-1])
            for measure in ("accuracy", "distractor_errors"):
                row[f"{measure}_strongest"] = cell.estimate(measure, largest_beta).value
        for readout in ("features", "refit"):
            if f"score_{readout}" in task:
                other = Cell(task, design, cell.attention, cell.layer, f"score_{readout}")
                row[f"baseline_{readout}"] = other.estimate("accuracy", UNATTENDED).value
                row[f"accuracy_{readout}"] = other.estimate("accuracy", other.best_selection).value
                if design.is_yes_no:
                    row[f"auc_baseline_{readout}"] = other.estimate("auc", UNATTENDED).value
        if beta_on_test:
            row["accuracy_beta_chosen_on_test"] = _compute_in_sample_accuracy(cell)
            row["gain_beta_chosen_on_test"] = row["accuracy_beta_chosen_on_test"] - row["baseline"]
        row |= {"n_categories": len(design.categories), "n_trials": len(design)}
        row |= {"n_seeds": cell.distinct_seed_count, "at_chance": cell.at_chance}
        yield row | build_cost_columns(task, cell.attention, cell.layer) | metadata


def _compute_in_sample_accuracy(cell: Cell) -> float:
    """Return the accuracy without cross-fitting: each category at the β that is best on all of its trials."""

    def sum_by_category(scored_cell: Cell) -> np.ndarray:
        """Return each category's contribution to accuracy, as (candidate β, category)."""
        accuracy = scored_cell.get_outcomes("accuracy")
        indices = scored_cell.find_beta_indices(cell.betas[cell.candidate_indices])
        terms_by_beta = (accuracy.outcomes[i].mean(axis=0) * accuracy.weights for i in indices.tolist())
        return np.array([cell.design.categories.sum(terms) for terms in terms_by_beta])

    best_indices = sum_by_category(cell.reference or cell).round(10).argmax(axis=0)
    return float(np.take_along_axis(sum_by_category(cell), best_indices[None], axis=0).sum())


def _build_accuracy_columns(cell: Cell) -> Row:
    """Return the columns of every task: accuracy without and with attention, the gain and the selected β."""
    row: Row = {}
    for name, selection in (("baseline", UNATTENDED), ("accuracy", cell.best_selection)):
        estimate = cell.estimate("accuracy", selection)
        low, high = np.clip(estimate.compute_interval(), 0, 1)
        row |= {name: estimate.value, f"{name}_low": low, f"{name}_high": high}
    row |= cell.estimate_gain("accuracy", cell.best_selection).to_columns("gain", is_proportion=True)
    # If even the best β is harmful, a β below the grid may help.
    is_harmful = bool(row["gain_high"] < 0 and not cell.reference_name)
    return row | cell.build_beta_columns() | {"grid_may_start_too_high": is_harmful}


def _build_detection_columns(cell: Cell, threshold_only: Estimate) -> Row:
    """Return a yes-or-no cell's detection columns, and its gain over the accuracy `threshold_only`."""
    row = {"threshold_only": threshold_only.value}
    row |= _build_measure_columns(cell, ("hits", "false_alarms", "dprime", "criterion", "auc"))
    auc_selection = cell.select_beta("auc")
    row |= cell.estimate_gain("auc", cell.best_selection).to_columns("auc_gain", is_proportion=True)
    row |= cell.estimate_gain("auc", auc_selection).to_columns("auc_gain_by_auc", is_proportion=True)
    row["beta_half0_by_auc"], row["beta_half1_by_auc"] = cell.betas[auc_selection.beta_indices]
    gain = cell.estimate("accuracy", cell.best_selection) - threshold_only
    return row | gain.to_columns("gain_over_threshold", is_proportion=True)


def _build_measure_columns(cell: Cell, measures: tuple[str, ...]) -> Row:
    """Return two columns for each of `measures`: `<name>_baseline` at β = 0, and `<name>` at the best β."""
    columns = product(measures, (("_baseline", UNATTENDED), ("", cell.best_selection)))
    return {name + suffix: cell.estimate(name, selection).value for name, (suffix, selection) in columns}


def build_cost_columns(task: xr.Dataset, attention: str, layer: str) -> Row:
    """Return any of `parameters`, `macs`, mean `fit_seconds` and `still_improving` (a fraction of fits)."""
    labels = {"attention": attention, "layer": layer}
    row = {name: task[name].loc[labels].item() for name in ("parameters", "macs") if name in task}
    if "fit_seconds" in task:
        row["fit_seconds"] = task["fit_seconds"].loc[labels].values.mean().item()
    if "validation" in task:
        losses = task["validation"].loc[labels].transpose(..., "check").values
        losses = losses.reshape(-1, task.sizes["check"])
        if curves := [curve[~np.isnan(curve)] for curve in losses if not np.isnan(curve).all()]:
            row["still_improving"] = np.mean(list(map(_is_still_improving, curves))).item()
    return row


def _is_still_improving(losses: np.ndarray) -> bool:
    """Return whether validation `losses` end at their minimum and fell markedly in the fit's last quarter."""
    earlier_minimum = losses[: 1 + 3 * (len(losses) - 1) // 4].min()
    return bool(losses[-1] <= losses.min() and losses[-1] < (1 - MIN_LATE_IMPROVEMENT) * earlier_minimum)
