"""Read netCDF files, and serialize datasets, tables and figures to bytes."""

import codecs
import io
import os
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5netcdf
import pandas as pd
import xarray as xr

from bioattn._core.errors import InputError
from bioattn._core.output_manifest import read_manifest
from bioattn.analysis.schema import FORMAT_VERSION

if TYPE_CHECKING:
    from bioattn.plots.figure import PaperFigure

PathLike = str | os.PathLike[str]
_ONE_HOT_ENCODING, _FIXED_POINT_ENCODING = {"dtype": "int8"}, {"dtype": "int32", "scale_factor": 1 / 16}


def validate_path(parameter: str, value: object) -> Path:
    """Return `value` as a Path with `~` expanded, or raise an InputError for the argument `parameter`."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{parameter}= takes a path, not a {type(value).__name__}")
    return Path(value).expanduser()


def read_dataset(file: Path) -> xr.Dataset:
    """Load a netCDF file through memory. HDF5 would lock a path, which fails on some cluster file systems."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    try:
        dataset = xr.load_dataset(io.BytesIO(content), engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is damaged or is not a result") from error
    if dataset.attrs.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{file} was written by a later bioattn; upgrade to read it")
    return dataset


def read_attributes(file: Path) -> dict[str, Any]:
    """Read the global attributes of `file`, with no lock. They are empty if it is missing or not netCDF."""
    try:
        with file.open("rb") as stream, h5netcdf.File(stream, "r") as dataset:
            return dict(dataset.attrs)
    except OSError:
        return {}


def list_task_files(directory: Path) -> list[Path]:
    """List `directory`'s .nc files that are named after their `task`, or in its manifest or summary.csv."""
    # A listed task counts even if its file is corrupt, so that loading reports it.
    expected = set().union(*read_manifest(directory).get("sweep", {}).values())
    if (summary := directory / "summary.csv").is_file():
        rows = summary.read_text("utf-8-sig", errors="replace").splitlines()[1:]
        expected |= {f"{row.partition(',')[0]}.nc" for row in rows}
    files = sorted(directory.glob("*.nc"))
    return [file for file in files if file.name in expected or read_attributes(file).get("task") == file.stem]


def list_score_variables(task: xr.Dataset) -> list[Hashable]:
    """List the variables of per-trial scores: `score`, and those of other readouts, like `score_refit`."""
    return [name for name in task.data_vars if str(name).startswith("score")]


def serialize_dataset(dataset: xr.Dataset) -> bytes:
    """Encode `dataset` as compressed netCDF. This is done in memory, since HDF5 crashes on a full disk."""
    # Strings are stored as character arrays, because HDF5 does not compress variable-length strings.
    encoding: dict[Hashable, dict[str, object]] = {
        name: {"zlib": True} | ({"dtype": "S1"} if array.dtype.kind in "OUT" else {})
        for name, array in dataset.data_vars.items()
    }
    if dataset.attrs.get("compact"):
        # A trial has similar scores under most mechanisms, so they compress best when they are adjacent.
        dataset = dataset.transpose(..., "attention", "layer", "beta")
        for name in list_score_variables(dataset):
            encoding[name] |= _ONE_HOT_ENCODING if "choice" in dataset.dims else _FIXED_POINT_ENCODING
            encoding[name] |= {"_FillValue": -128, "complevel": 9, "chunksizes": dataset[name].shape}
    return bytes(dataset.drop_encoding().to_netcdf(engine="h5netcdf", encoding=encoding))


def serialize_table(table: pd.DataFrame) -> bytes:
    """Encode `table` as a CSV file in UTF-8."""
    # Excel needs a byte-order mark to decode it. ASCII needs none, and some CSV readers do not strip one.
    content = format_csv(table).encode()
    return content if content.isascii() else codecs.BOM_UTF8 + content


def format_csv(table: pd.DataFrame, header: bool = True) -> str:
    """Format `table` as CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""
    escaped = table.copy(deep=False)
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        if any(_escape_formula(cell) is not cell for cell in column.unique()):
            escaped[name] = column.map(_escape_formula)
    return escaped.rename(columns=_escape_formula).to_csv(index=False, header=header, lineterminator="\n")


def _escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with an apostrophe if it is text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def render_figure_files(figure: "PaperFigure", stem: str) -> dict[str, bytes]:
    """Render `figure`, and return the contents by file name: `<stem>.png` and `<stem>.pdf`."""
    return {f"{stem}.{suffix}": content for suffix, content in figure.render(("png", "pdf")).items()}
