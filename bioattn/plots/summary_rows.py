"""Select the rows and columns of a sweep's summary that a plot draws."""

from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.analysis.results import Result, find_task, find_yes_no_task
from bioattn.analysis.summary import summarize
from bioattn.plots.style import Reference


class Measure(NamedTuple):
    """The labels of a measure, and the summary columns of its baseline and its gain."""

    label: str
    heading: str
    baseline: str
    gain: str


MEASURES = {
    "accuracy": Measure("accuracy", "accuracy", "baseline", "gain"),
    "auc": Measure("AUC", "sensitivity", "auc_baseline", "auc_gain"),
}


class Estimates(NamedTuple):
    """Values with the bounds of their intervals, as scalars or as arrays of one length."""

    value: Any
    low: Any
    high: Any


def get_estimates(rows: pd.DataFrame | pd.Series, column: str) -> Estimates:
    """Return (value, low, high) from `column` of the summary `rows` and its `_low` and `_high` columns."""
    return Estimates(rows[column], rows[f"{column}_low"], rows[f"{column}_high"])


def add_gain_interval(rows: pd.DataFrame, measure: str) -> Estimates:
    """Return `measure` from summary `rows`, bounded by its baseline plus the paired interval of its gain."""
    baseline, gain = rows[MEASURES[measure].baseline], get_estimates(rows, MEASURES[measure].gain)
    return Estimates(rows[measure], baseline + gain.low, baseline + gain.high)


def select_task(result: Result, task: str | None, measure: str, prefer_choices: bool = False) -> xr.Dataset:
    """Return `find_task`'s dataset, validating `measure`: "accuracy" or, for a yes-or-no task, "auc"."""
    if measure not in list(MEASURES):
        raise make_unknown_choice_error("measure", measure, MEASURES)
    if measure == "auc":
        return find_yes_no_task(result, task)
    return find_task(result, task, prefer_choices=prefer_choices)


def select_rows(task: xr.Dataset, table: pd.DataFrame | None, by_condition: bool = False) -> pd.DataFrame:
    """Return `task`'s rows of the summary `table` (computed if None); one condition unless `by_condition`."""
    if table is None:
        table = summarize(task)
    if not isinstance(table, pd.DataFrame) or not {"task", "layer", "gain", "beta_half0"} <= set(table):
        raise InputError("table= takes the result's summary, from summarize")
    rows = table[(table["task"] == task.attrs["task"]) & table["layer"].isin(task["layer"].values)]
    rows = rows[rows["attention"].isin(task["attention"].values)]
    if not by_condition and rows.duplicated(["attention", "layer"]).any():
        raise InputError("this plot needs one condition; choose one with select_condition")
    return mask_chance_intervals(rows)


def mask_chance_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Return a summary with NaN for the interval bounds of rows whose readout is at chance."""
    if "at_chance" not in table:  # an old summary.csv lacks the column
        return table
    bounds = table.filter(regex="^(baseline|accuracy|(auc_)?gain(_by_auc)?)_(low|high)$")
    return table.assign(**bounds.mask(table["at_chance"], axis=0))


def get_reference_levels(rows: pd.DataFrame, measure: str) -> dict[Reference, float]:
    """Return the unattended levels of `measure`, omitting any that differ between the summary `rows`."""
    baseline = MEASURES[measure].baseline
    columns = {Reference.BASELINE: baseline, Reference.REFIT: f"{baseline}_refit"}
    if measure == "accuracy":
        columns[Reference.THRESHOLD_ONLY] = "threshold_only"
    levels = {reference: rows[column] for reference, column in columns.items() if column in rows}
    # Jointly trained gains each have their own baseline.
    return {key: level.iloc[0] for key, level in levels.items() if level.max() - level.min() < 1e-9}
