"""Decide whether a new result contains a saved one, in which case it may replace it without `overwrite`.

The numbers are compared, since no hash covers every change in the user's code or in a library. Before they
are computed, only a difference in the settings is detected.
"""

from collections.abc import Hashable, Iterable
from pathlib import Path

import numpy as np
import xarray as xr

from bioattn._core.output_manifest import OUTPUT_FILE_NAMES
from bioattn.analysis.results import read_run_config
from bioattn.output.directory import OutputDirectory, has_conflict
from bioattn.output.serialization import read_dataset

ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-3, 1e-4  # Rounding differs between machines and batch sizes.
_DEFINING_ATTRIBUTES = ("data_digest", "model", "display", "steps", "batch", "rate", "augment")
_DEFINING_OPTIONS = (
    *("seed", "trials", "preset", "fit_items", "fit_trials", "fit_in", "sites", "window", "size"),
    *("untrained", "cue_clips", "train_together", "train_steps", "hold_out"),
)


def get_dataset_directory(path: Path, command: str, new: xr.Dataset, overwrite: bool) -> OutputDirectory:
    """Return the output directory of `command` ("tuning" or "train") for result `new`, empty until run."""

    def contains_saved() -> bool:
        if not (file := path / OUTPUT_FILE_NAMES[command][0]).exists():
            return False
        saved = read_dataset(file)
        if not all(saved[axis].isin(new[axis]).all() for axis in ("attention", "seed") if axis in saved.dims):
            return False
        if new.data_vars:  # copied, because `LayerDataset` renames the dimensions of a selected layer
            return contains_values(xr.Dataset(dict(new.variables)), saved, set(saved.data_vars) - {"seconds"})
        is_same_data = "data_digest" in new.attrs or saved.attrs["data"] == new.attrs["data"]
        return is_same_data and has_same_settings(new, saved)

    return OutputDirectory(path, command, new.attrs, overwrite, contains_saved)


def has_same_settings(new: xr.Dataset, saved: xr.Dataset) -> bool:
    """Return whether two results agree in defining attributes, and in experiment hash or defining options."""
    if has_conflict(new.attrs, saved.attrs, _DEFINING_ATTRIBUTES):
        return False
    is_same_hash = saved.attrs.get("experiment") == new.attrs.get("experiment")
    return is_same_hash or not has_conflict(read_run_config(new), read_run_config(saved), _DEFINING_OPTIONS)


def contains_values(new: xr.Dataset, saved: xr.Dataset, names: Iterable[Hashable]) -> bool:
    """Return whether `new` matches, within tolerance, each non-NaN value of `saved`'s variables `names`."""
    for name in names:
        expected = saved[name]
        if name not in new or set(new[name].dims) != set(expected.dims):
            return False
        try:
            actual = new[name].reindex_like(expected, copy=False).transpose(*expected.dims)
        except ValueError:  # an unlabelled dimension has another length
            return False
        is_close = np.isclose(actual, expected, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE)
        if not (is_close | expected.isnull().values).all():
            return False
    return True
