"""Save and load the result of a sweep."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bioattn import plots
from bioattn._core.errors import InputError
from bioattn._core.output_manifest import get_owned_checksums, read_manifest
from bioattn._core.weight_store import Weights, read_weights
from bioattn.analysis.conditions import get_factor_labels, has_same_display_settings
from bioattn.analysis.results import Result, find_task, read_run_config, split_raw_tasks
from bioattn.analysis.schema import check_reserved_names
from bioattn.analysis.summary import summarize
from bioattn.output import serialization
from bioattn.output.comparison import contains_values, has_same_settings
from bioattn.output.directory import IDENTITY_ATTRIBUTES, OutputDirectory, finish_pending_write
from bioattn.output.serialization import PathLike, list_task_files, read_dataset, render_figure_files


def save_result(
    result: Result, out: PathLike, *, overwrite: bool = False, compact: bool = False
) -> pd.DataFrame:
    """Write the scores, summary.csv, the figure, and the config and weights of the run to a directory.

    A file that the directory's manifest does not list with its current checksum is never replaced.

    Args:
        result: A sweep's result, or one task of it.
        out: The output directory, which is created if it does not exist.
        overwrite: Whether to replace saved scores that this result lacks or does not match; False by default.
        compact: Whether to make the files several times smaller, for sharing. Every decision is kept, but a
            task with choices keeps only the reported choice, and yes-or-no scores are rounded to an eighth.
            The default is False.

    Returns:
        The summary, as from `summarize`.

    Examples:
        >>> import tempfile
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     table = save_result(result, directory)
        ...     list(load_result(directory))
        ['detection']
    """
    tasks, weights = split_raw_tasks(result), result.encoding.get("weights")
    check_reserved_names(tasks, [])
    if compact:
        tasks = {name: _quantize_scores(task) for name, task in tasks.items()}
        result = xr.DataTree.from_dict(tasks)
    _check_single_experiment(tasks, "the result")
    directory = get_sweep_directory(serialization.validate_path("out", out), tasks, overwrite)
    directory.check()
    weights = weights or _read_saved_weights(directory.path, directory.attrs)  # a selection carries none
    table = summarize(result)
    files = {f"{name}.nc": serialization.serialize_dataset(task) for name, task in tasks.items()}
    files["summary.csv"] = serialization.serialize_table(table)
    files |= render_figure_files(plots.gain_by_layer(result, table=table), "sweep")
    directory.write(files, weights=weights)
    return table


def _quantize_scores(task: xr.Dataset) -> xr.Dataset:
    """Return the compact form of `task`, which preserves every decision: one-hot or rounded scores."""
    task = task.assign_attrs(compact=1)
    for name in serialization.list_score_variables(task):
        scores = task[name]
        if "choice" in scores.dims:
            is_reported = scores["choice"] == scores.fillna(0).idxmax("choice")
            task[name] = is_reported.astype(np.float32).where(scores.notnull()).transpose(*scores.dims)
        else:  # rounds to the midpoints of bins that are closed on the right, since 0 reports "absent"
            task[name] = scores.copy(data=(np.ceil(8 * scores.values) - 0.5) / 8)
    return task


def load_result(path: PathLike) -> xr.DataTree:
    """Read a sweep's result into memory.

    Args:
        path: A result directory, or one task's .nc file.

    Returns:
        A tree with a child for each task, such as `result["detection"]`. docs/results.md describes them.
    """
    path = serialization.validate_path("path", path)
    finish_pending_write(path.parent if path.suffix == ".nc" else path)
    files = [path] if path.is_file() else list_task_files(path)
    if not files:
        raise InputError(f"{path} holds no sweep's result, such as detection.nc or readout.nc")
    tasks = {name: task for file in files for name, task in split_raw_tasks(read_dataset(file)).items()}
    _check_single_experiment(tasks, str(path))
    result = xr.DataTree.from_dict(tasks)
    # `save_result` writes these again.
    result.encoding["weights"] = _read_saved_weights(files[0].parent, next(iter(tasks.values())).attrs)
    return result


def _read_saved_weights(directory: Path, attrs: Mapping[str, Any]) -> Weights:
    """Read the trained weights of the sweep in `directory`, if it is the experiment that `attrs` describe."""
    saved = next(map(serialization.read_attributes, list_task_files(directory)), None)
    if saved is None or any(saved.get(name) != attrs.get(name) for name in ("experiment", "weights_digest")):
        return {}
    names = {file.name for file in directory.glob("weights*.safetensors")}
    if names and "sweep" in read_manifest(directory):
        names &= get_owned_checksums("sweep", directory).keys()
    weights: Weights = {}
    for name in sorted(names, key=lambda name: (len(name), name)):  # the latest has the highest number
        with suppress(InputError):  # a corrupt weights file does not affect the scores
            weights |= read_weights(directory / name)
    return weights


def _check_single_experiment(tasks: Mapping[str, xr.Dataset], source: str) -> None:
    """Raise an InputError if `tasks` differ in model or data. `source` names their origin in the message."""
    if len({tuple(map(task.attrs.get, IDENTITY_ATTRIBUTES)) for task in tasks.values()}) > 1:
        raise InputError(f"{source} holds tasks of more than one experiment: {' and '.join(tasks)}")


def get_sweep_directory(path: Path, tasks: Mapping[str, xr.Dataset], overwrite: bool) -> OutputDirectory:
    """Return the output directory for a sweep's `tasks` (datasets by name, unscored until it has run)."""
    path = path.expanduser()

    def contains_saved() -> bool:
        files = list_task_files(path)
        if not files or any(file.stem not in tasks for file in files):
            return False
        return all(_contains_task(tasks[file.stem], find_task(read_dataset(file))) for file in files)

    attrs, names = next(iter(tasks.values())).attrs, [f"{name}.nc" for name in tasks]
    return OutputDirectory(path, "sweep", attrs, overwrite, contains_saved, names)


def _contains_task(new: xr.Dataset, saved: xr.Dataset) -> bool:
    """Return whether task `new` has `saved`'s items, answers and scores or, if unscored, its settings."""
    if not _contains_design(new, saved):
        return False
    if "score" not in new:
        return has_same_settings(new, saved)
    if "seed" in new.dims and "seed" not in saved.dims:
        new = new.sel(seed=get_seeds(saved)[0])
    new = new.isel(item=slice(saved.sizes["item"]))  # an added condition may have more items
    for name in ("truth", "half", "source"):
        is_equal = new[name].reindex_like(saved[name]).variable == saved[name].variable
        if not (is_equal | (saved["half"].variable < 0)).all():
            return False
    if saved.attrs.get("compact") and not new.attrs.get("compact"):
        new = _quantize_scores(new)
    return contains_values(new, saved, serialization.list_score_variables(saved))


def get_seeds(task: xr.Dataset) -> list[int]:
    """Return the training seeds of `task`. A result with one seed has it only in its options."""
    if "seed" in task.coords:
        return task["seed"].values.ravel().tolist()
    config = read_run_config(task)
    return config.get("seeds") or [config.get("seed", 0)]


def _contains_design(new: xr.Dataset, saved: xr.Dataset) -> bool:
    """Return whether `new` has every seed, trial, condition, readout and β of `saved`, at its precision."""
    is_trial = saved["half"].values >= 0  # the other entries are padding
    saved = saved.isel(category=is_trial.any(axis=1), trial=is_trial.any(axis=0))
    required = saved["swept"].values.astype(bool)
    if "added" in saved and "score" not in new and not read_run_config(new)["betas"]:
        required &= saved["added"].values == 0  # the new grids have yet to be extended
    swept = new["swept"].reset_coords(drop=True).reindex_like(saved["swept"], fill_value=False)
    checks = [
        (swept.values >= required).all(),
        new.attrs.get("compact", 0) <= saved.attrs.get("compact", 0),
        read_run_config(new).get("refit", False) >= read_run_config(saved).get("refit", False),
        has_same_display_settings(new, saved),
        set(get_seeds(new)) >= set(get_seeds(saved)),
        *(saved.indexes[axis].isin(new.indexes.get(axis, [])).all() for axis in ("category", "trial")),
    ]
    if "half" in new:
        halves = new["half"].reindex_like(saved["half"], fill_value=-1).values
        checks.append((halves[saved["half"].values >= 0] >= 0).all())
    return all(checks) and all(
        name in new.coords and saved[name].variable.equals(new[name].reindex_like(saved[name]).variable)
        for name in get_factor_labels(saved)
    )
