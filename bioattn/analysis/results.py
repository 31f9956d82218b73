"""Look up a task, a mechanism or a layer in a sweep's result."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn._core.validation import as_list
from bioattn.analysis.legacy_format import upgrade_format
from bioattn.analysis.schema import DIMENSIONS, MECHANISM_COORDINATES, REQUIRED_VARIABLES

Result = xr.DataTree | xr.Dataset
Layer = int | str

_FIT_VARIABLES = ("fit_seconds", "validation")
_CELL_VARIABLES = ("parameters", "macs", "at_chance", *_FIT_VARIABLES)


def split_raw_tasks(result: Result) -> dict[str, xr.Dataset]:
    """Map task names to datasets in their saved format: detection, readout, then the rest alphabetically."""
    if not isinstance(result, Result):
        raise InputError(f"result must come from run_sweep or load_result; got a {type(result).__name__}")
    if isinstance(result, xr.DataTree):
        nodes = [node for node in result.children.values() if "task" in node.attrs] or [result]
        datasets = [node.to_dataset() for node in nodes]
    else:
        datasets = [result]
    if any("task" not in task.attrs or set(REQUIRED_VARIABLES) - set(task.variables) for task in datasets):
        raise InputError(
            f"not a sweep's result: it needs {', '.join(REQUIRED_VARIABLES)} and a task attribute"
        )
    tasks = {task.attrs["task"]: _restore_dimensions(task) for task in datasets}
    names = sorted(tasks, key=lambda name: (name != "detection", name != "readout", name))
    return {name: tasks[name] for name in names}


def split_tasks(result: Result) -> dict[str, xr.Dataset]:
    """Return each task's dataset by name, upgraded to the current format."""
    return {name: upgrade_format(task) for name, task in split_raw_tasks(result).items()}


def _restore_dimensions(task: xr.Dataset) -> xr.Dataset:
    """Restore dimensions that a scalar selection such as `sel(layer="conv5_3")` dropped, and order them."""
    if "beta" not in task.dims:
        raise InputError("the result has a single β; select β = 0 too, as in sel(beta=[0, 0.5])")
    cell_names = [name for name in task.data_vars if "beta" in task[name].dims or name in _CELL_VARIABLES]
    cue_names = [name for name in task.data_vars if "trial" in task[name].dims or name in _FIT_VARIABLES]
    for dimension, names in (("attention", cell_names), ("layer", cell_names), ("category", cue_names)):
        if dimension not in task.dims:
            expanded = {name: task[name].expand_dims(dimension) for name in names}
            task = task.drop_vars([*names, dimension]).assign(expanded)
    dims = {"depth": "layer"} | dict.fromkeys((*MECHANISM_COORDINATES, "attention_reference"), "attention")
    coords = {name: (dim, np.atleast_1d(task[name].values)) for name, dim in dims.items() if name in task}
    return task.assign_coords(coords).transpose(*DIMENSIONS, ..., missing_dims="ignore")


def read_run_config(task: xr.Dataset) -> dict[str, Any]:
    """Return the options of the run that produced `task`."""
    return json.loads(task.attrs.get("config", "{}"))


def is_yes_no(task: xr.Dataset) -> bool:
    """Return whether the answers are yes or no, so that hits, false alarms and an ROC are defined."""
    return "choice" not in task.dims


def index_valid_trials(task: xr.Dataset) -> np.ndarray | slice:
    """Return an indexer of the flattened (category, trial) axis that excludes padding."""
    is_valid = task["half"].values.ravel() >= 0
    return slice(None) if is_valid.all() else is_valid  # A slice avoids copying the scores.


def _parse_name(parameter: str, value: object) -> str:
    """Return the name in `value` (a name, a named object or a list of one) of the argument `parameter`."""
    if len(values := as_list(value.values.tolist() if isinstance(value, xr.DataArray) else value)) != 1:
        raise InputError(f"{parameter}= takes one value here; got {len(values)}. Make one call for each")
    return str(getattr(values[0], "name", values[0]))


def find_task(result: Result, task: str | None = None, *, prefer_choices: bool = False) -> xr.Dataset:
    """Return the dataset named `task`; by default the first, preferring yes-or-no unless `prefer_choices`."""
    tasks = split_tasks(result)
    if task is None:
        return min(tasks.values(), key=lambda dataset: is_yes_no(dataset) == prefer_choices)
    if (name := _parse_name("task", task)) not in tasks:
        raise InputError(f"this needs the {name} task, but the result contains only {' and '.join(tasks)}")
    return tasks[name]


def find_yes_no_task(result: Result, task: str | None = None) -> xr.Dataset:
    """Return `find_task(result, task)`, and raise an InputError unless it is a yes-or-no task."""
    if is_yes_no(dataset := find_task(result, task)):
        return dataset
    raise InputError(f"this needs a yes-or-no task, such as detection; {dataset.attrs['task']} has choices")


def find_attention(task: xr.Dataset, attention: str | None = None) -> str:
    """Return the validated name of the mechanism `attention`, which may be None if `task` has only one."""
    names = [str(name) for name in task["attention"].values]
    if attention is None:
        if len(names) > 1:
            raise InputError(f"the result contains several mechanisms; name one of {', '.join(names)}")
        return names[0]
    if (name := _parse_name("attention", attention)) not in names:
        raise make_unknown_choice_error("mechanism", name, names)
    return name


def find_multiplicative_mechanisms(task: xr.Dataset) -> dict[str, str]:
    """Map each source to the name of its mechanism that has the multiplicative rule and no control."""
    mask = (task["attention_rule"] == "multiplicative") & (task["attention_control"] == "")
    return {mechanism["attention_source"].item(): mechanism.item() for mechanism in task["attention"][mask]}


def get_layer_depths(data: xr.Dataset | xr.DataArray) -> dict[str, float]:
    """Map each name along the `layer` dimension to its depth, which is NaN for a set of layers."""
    return dict(zip(map(str, data["layer"].values), data["depth"].values.astype(float), strict=True))


def get_swept_depths(task: xr.Dataset, attention: str) -> dict[str, float]:
    """Map each layer at which the mechanism `attention` was swept to its depth."""
    return get_layer_depths(task["depth"][task["swept"].sel(attention=attention).any("beta").values])


def find_layer(depths: Mapping[str, float], layer: Layer | None = None) -> str:
    """Return the name of `layer` (a name or depth; by default the deepest) in a map of name to depth."""
    if layer is None:
        return max(depths, key=lambda name: np.nan_to_num(depths[name]))
    if (query := _parse_name("layer", layer)) in depths:
        return query
    for name, depth in depths.items():
        if query == f"{depth:g}":
            return name
    choices = (name if np.isnan(depth) else f"{name} ({depth:g})" for name, depth in depths.items())
    raise make_unknown_choice_error("layer", query, choices)


def find_swept_layer(task: xr.Dataset, layer: Layer | None = None) -> str:
    """Return the name of `layer` among the layers of the task's first mechanism; by default the deepest."""
    return find_layer(get_swept_depths(task, str(task["attention"].values[0])), layer)
