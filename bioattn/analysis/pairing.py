"""Pair the trials and the layers of two results."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from bioattn._core.errors import InputError
from bioattn.analysis.conditions import get_factor_labels, has_same_display_settings
from bioattn.analysis.results import index_valid_trials
from bioattn.analysis.seeds import count_distinct_seeds

type LayerPair = tuple[str | None, str | None]


def align_trials(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """Return `second` in the category, trial and seed order of `first`. Raise if their trials differ."""
    if second is first:
        return second
    first_trials, second_trials = _tabulate_trials(first, second), _tabulate_trials(second, first)
    mismatches = [
        str(column[0])
        for column in dict.fromkeys([*first_trials, *second_trials])
        if not np.array_equal(first_trials.get(column, []), second_trials.get(column, []))
    ]
    has_equal_seed_counts = first.sizes.get("seed") == second.sizes.get("seed")
    if not has_equal_seed_counts and max(count_distinct_seeds(first) + count_distinct_seeds(second)) > 1:
        mismatches.append("seeds")
    mismatches += [key for key in ("data_digest", "display") if first.attrs.get(key) != second.attrs.get(key)]
    if mismatches or not has_same_display_settings(first, second):
        cause = mismatches[0] if mismatches else "display_settings"
        raise InputError(f"a paired comparison needs the same trials, but the results differ in {cause}")

    first_seeds, second_seeds = (list(task.indexes.get("seed", [])) for task in (first, second))
    if first_seeds != second_seeds and sorted(first_seeds) == sorted(second_seeds):
        second = second.sel(seed=first_seeds)
    scores, axes = second["score"].variable, ("category", "trial")
    if first["half"].shape != second["half"].shape or not first_trials.index.equals(second_trials.index):
        flat_indices = np.zeros(first["half"].size, int)
        flat_indices[first_trials.index] = second_trials.index
        categories, trials = np.unravel_index(flat_indices.reshape(first["half"].shape), second["half"].shape)
        scores = scores.isel(category=xr.Variable(axes, categories), trial=xr.Variable(axes, trials))
    trial_variables = first.drop_dims(["attention", "layer", "beta", "seed", "choice"], errors="ignore")
    trial_variables = trial_variables.drop_vars("seed", errors="ignore")
    aligned = second.drop_dims(axes).assign(score=scores)
    return aligned.merge(trial_variables, compat="override", combine_attrs="override")


def _tabulate_trials(task: xr.Dataset, other: xr.Dataset) -> pd.DataFrame:
    """Return the sorted trials of `task`, by flat (category, trial) index, to compare with task `other`'s."""
    optional_names = ["stimulus"] if "stimulus" in task and "stimulus" in other else []
    columns = {}
    for name in ("category", "truth", "half", *sorted(get_factor_labels(task)), "source", *optional_names):
        values = task[name].broadcast_like(task["half"]).transpose("category", "trial", ...).values
        for item_index, column in enumerate(values.reshape(task["half"].size, -1).T):
            if column.dtype.kind == "f":  # NaN must compare equal to NaN.
                columns[name, item_index] = np.nan_to_num(column, nan=np.finfo(column.dtype).tiny)
            elif not item_index or (column != "").any():  # Skip padding for a condition that was dropped.
                columns[name, item_index] = column
    return pd.DataFrame(columns).iloc[index_valid_trials(task)].sort_values(list(columns), kind="stable")


def pair_layers(first: Mapping[str, float], second: Mapping[str, float]) -> list[LayerPair]:
    """Return (first, second) pairs of layer names, from two maps of name to depth. None marks no match.

    Layers are matched by name, unless matching by depth gives more pairs, as for two different models.
    """
    name_matches = {name: name for name in first if name in second}
    names_by_depth = {depth: name for name, depth in second.items() if not np.isnan(depth)}
    depth_matches = {name: name for name in name_matches if np.isnan(first[name])}
    depth_matches |= {name: names_by_depth[depth] for name, depth in first.items() if depth in names_by_depth}
    matches = max(name_matches, depth_matches, key=len)
    if not matches:
        raise InputError("the two sides have no layer in common; name one for each, as in layer=(13, 1)")
    pairs: list[LayerPair] = [(name, matches.get(name)) for name in first]
    pairs += [(None, name) for name in second if name not in matches.values()]
    return sorted(pairs, key=lambda pair: None in pair)
