"""Save the result of training networks from scratch."""

import pandas as pd
import xarray as xr

from bioattn import plots
from bioattn.analysis.training_summary import summarize_training
from bioattn.output import serialization
from bioattn.output.comparison import get_dataset_directory
from bioattn.output.serialization import PathLike, render_figure_files, serialize_dataset, serialize_table


def save_training(result: xr.Dataset, out: PathLike, *, overwrite: bool = False) -> pd.DataFrame:
    """Write a training comparison, its summary and its figure to a directory.

    A file that this function did not write, or that has been edited since, is never replaced.

    Args:
        result: From `compare_training`.
        out: The output directory, which is created if it does not exist.
        overwrite: Whether to replace any saved comparison. By default it is replaced only by one that has the
            same numbers, with or without further modules or seeds.

    Returns:
        The summary, as from `summarize_training`.
    """
    table = summarize_training(result)
    directory = get_dataset_directory(serialization.validate_path("out", out), "train", result, overwrite)
    directory.check()
    files = {"training.nc": serialize_dataset(result), "training.csv": serialize_table(table)}
    directory.write(files | render_figure_files(plots.training_overview(result), "training"))
    return table
