"""Build one table from the tables of a task's conditions."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import xarray as xr

from bioattn.analysis.conditions import Condition, split_conditions
from bioattn.analysis.confidence_intervals import adjust_holm

type Row = dict[str, Any]


def tabulate_conditions(task: xr.Dataset, build_rows: Callable[[xr.Dataset], Iterable[Row]]) -> pd.DataFrame:
    """Call `build_rows` on the trials of each condition of `task`, and join the rows into one table."""
    return join_conditions((condition, build_rows(subset)) for condition, subset in split_conditions(task))


def join_conditions(rows_by_condition: Iterable[tuple[Condition, Iterable[Row]]]) -> pd.DataFrame:
    """Return one table of all rows, with a column per factor and a `_p_holm` copy of each `_p` column."""
    pairs = [(condition, row) for condition, rows in rows_by_condition for row in rows]
    table = pd.DataFrame([row for _, row in pairs])
    for name in table.filter(regex="_p$"):  # The family of tests is every mechanism, layer and condition.
        table.insert(list(table).index(name) + 1, f"{name}_holm", adjust_holm(table[name].to_numpy(float)))
    table = table.join(pd.DataFrame([condition for condition, _ in pairs], table.index))
    return table.astype({"depth": "Int64"}) if "depth" in table else table
