"""Save and load a scorecard of signatures."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bioattn import plots
from bioattn._core.errors import InputError
from bioattn._core.weight_store import Weights
from bioattn.experiments.signatures.scorecard import Scorecard
from bioattn.output import serialization
from bioattn.output.comparison import ABSOLUTE_TOLERANCE
from bioattn.output.directory import OutputDirectory, finish_pending_write
from bioattn.output.serialization import PathLike, read_attributes, read_dataset, render_figure_files

_OPTIONAL_TABLES = ("matched", "bias", "differences")  # each written as <name>.csv, unless it is empty
_TABLES = ("values", "curves", "task", *_OPTIONAL_TABLES)
SCORECARD_FILE = "signatures.nc"
"""Holds every table, as variables named `table.column`. The other files are derived from it."""


def get_scorecard_directory(
    path: Path,
    attrs: Mapping[str, Any],
    signatures: Iterable[str],
    overwrite: bool,
    tables: xr.Dataset | None = None,
) -> OutputDirectory:
    """Return the output directory for a scorecard with attributes `attrs` and the named `signatures`.

    Without `overwrite`, a saved scorecard is replaced only by one with the same numbers. `tables` holds the
    new numbers; if it is None, only the `design` attribute is compared. That attribute excludes the user's
    code, since an edit may leave every number unchanged.
    """

    def matches_saved() -> bool:
        """Return whether the saved scorecard has the new design and, if `tables` is given, its numbers."""
        if read_attributes(path / SCORECARD_FILE).get("design") != attrs.get("design", ""):
            return False
        if tables is None:
            return True
        saved = read_dataset(path / SCORECARD_FILE)
        has_same_columns = saved.sizes == tables.sizes and set(saved) == set(tables)
        return has_same_columns and all(
            np.allclose(saved[name], column, rtol=ABSOLUTE_TOLERANCE, atol=ABSOLUTE_TOLERANCE, equal_nan=True)
            if column.dtype.kind == "f"
            else saved[name].values.tolist() == column.values.tolist()
            for name, column in tables.items()
        )

    names = [f"{name}.{suffix}" for name in signatures for suffix in ("png", "pdf")]
    names += [f"{table}.csv" for table in _OPTIONAL_TABLES]
    return OutputDirectory(path, "signatures", attrs, overwrite, matches_saved, names)


def save_scorecard(card: Scorecard, path: Path, overwrite: bool, weights: Weights | None = None) -> None:
    """Write the tables and figures of `card`, and any `weights` that were trained for it, to `path`."""
    columns = {
        f"{table}.{name}": (table, column.to_numpy(None if column.dtype.kind in "bif" else str))
        for table in _TABLES
        for name, column in getattr(card, table).items()
    }
    dataset = xr.Dataset(columns, attrs=card.attrs)
    tables = {"signatures": card.values, "scorecard": card.verdicts, "curves": card.curves}
    tables |= {name: getattr(card, name) for name in _OPTIONAL_TABLES if not getattr(card, name).empty}
    files = {SCORECARD_FILE: serialization.serialize_dataset(dataset)}
    files |= {f"{name}.csv": serialization.serialize_table(table) for name, table in tables.items()}
    files |= render_figure_files(plots.scorecard(card), "scorecard")
    signatures = card.values.dropna(subset="value")["signature"].unique()
    for name in signatures:
        files |= render_figure_files(plots.signature(card, name), name)
    get_scorecard_directory(path, card.attrs, signatures, overwrite, dataset).write(files, weights=weights)


def load_scorecard(folder: PathLike) -> Scorecard:
    """Read the scorecard that `bioattn signatures` or `run_signatures` saved.

    Args:
        folder: The output directory of that run.

    Returns:
        The scorecard, as it was computed.
    """
    path = serialization.validate_path("folder", folder)
    finish_pending_write(path)
    if not (path / SCORECARD_FILE).is_file():
        raise InputError(f"{path} has no {SCORECARD_FILE}; give the output directory of bioattn signatures")
    saved = read_dataset(path / SCORECARD_FILE)
    columns: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
    for key, column in saved.data_vars.items():
        table, _, name = str(key).partition(".")
        columns[table][name] = column.values if column.dtype.kind in "bif" else column.values.astype(str)
    return Scorecard(**{table: pd.DataFrame(columns[table]) for table in _TABLES}, attrs=dict(saved.attrs))
