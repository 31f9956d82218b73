"""Split and select the trials of a result by condition. Conditions are never pooled."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import xarray as xr

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn._core.validation import as_list
from bioattn.analysis.results import Result, split_tasks

Condition = dict[str, Any]  # a value for each factor


def get_factor_labels(task: xr.Dataset) -> dict[str, str]:
    """Map the name of each factor of `task` to its axis label."""
    return {name: label for name, label in json.loads(task.attrs["factors"]).items() if name in task.coords}


def get_trial_conditions(task: xr.Dataset) -> pd.DataFrame:
    """Return a table of factor values, indexed by `trial`, without trials that are padding for every cue."""
    columns = {name: task[name].values for name in get_factor_labels(task)}
    return pd.DataFrame(columns, range(task.sizes["trial"]))[(task["half"].values >= 0).any(axis=0)]


def describe_condition(task: xr.Dataset) -> list[str]:
    """Return a text such as "level: -6.0" for each factor that has a single value."""
    columns = get_trial_conditions(task).items()
    return [f"{name}: {values.iloc[0]}" for name, values in columns if values.nunique(dropna=False) == 1]


def list_varied_factors(task: xr.Dataset) -> list[str]:
    """Return the names of the factors that have more than one value."""
    columns = get_trial_conditions(task).items()
    return [str(name) for name, values in columns if values.nunique(dropna=False) > 1]


def has_same_display_settings(first: xr.Dataset, second: xr.Dataset) -> bool:
    """Return whether the display's fixed fields are equal in both tasks, or either did not record them."""
    settings = [task.attrs.get("display_settings", "") for task in (first, second)]
    return "" in settings or json.loads(settings[0]) == json.loads(settings[1])


def select_condition_rows(table: pd.DataFrame, condition: Condition) -> pd.DataFrame:
    """Return the rows of a summary `table` that have the factor values in `condition`."""
    for factor, value in condition.items():
        table = table[table[factor].isin([value])]  # Unlike ==, this matches NaN.
    return table


def split_conditions(
    task: xr.Dataset, excluded_factors: Sequence[str] = ()
) -> Iterator[tuple[Condition, xr.Dataset]]:
    """Yield (factor values, subset of `task`) for each condition, pooling over `excluded_factors`."""
    table = get_trial_conditions(task).drop(columns=list(excluded_factors))
    if table.empty:
        yield {}, task
        return
    for values, rows in table.groupby(list(table), sort=False, dropna=False):
        first, last = rows.index[0], rows.index[-1]
        # A condition's trials are usually contiguous, and a slice avoids copying their scores.
        trials = slice(first, last + 1) if last - first + 1 == len(rows) else rows.index.to_numpy()
        yield dict(zip(table, values, strict=True)), task.isel(trial=trials)


def select_condition(result: Result, /, **values: Any) -> xr.DataTree:
    """Select the trials that have the specified values of the factors.

    Args:
        result: A sweep's result, or one task of it.
        **values: For any of the run's factors, such as `level` or `set_size`, a value or a list of values.

    Returns:
        A result with only those trials.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=6, levels=[-6, 0], **small)
        >>> select_condition(result, level=0)["detection"].sizes["trial"]
        8
    """
    tasks = split_tasks(result)
    for name, task in tasks.items():
        table = get_trial_conditions(task)
        for factor, requested in values.items():
            if factor not in table:
                raise InputError(f"this result does not vary {factor}; its factors are {list(table)}")
            for value in as_list(requested) or [requested]:
                if not table[factor].isin([value]).any():
                    raise make_unknown_choice_error(factor, value, table[factor].unique())
            table = table[table[factor].isin(as_list(requested))]
        tasks[name] = task.isel(trial=table.index.to_numpy())
    selected = xr.DataTree.from_dict(tasks)
    selected.encoding = dict(result.encoding)
    return selected
