"""Summarize a result of `compare_training`: means over seeds, with t intervals."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from bioattn._core.errors import InputError
from bioattn.analysis.confidence_intervals import PSEUDOCOUNT, adjust_holm
from bioattn.analysis.schema import BASELINE


def check_training_result(result: xr.Dataset) -> None:
    """Raise an InputError unless `result` comes from `compare_training` and includes its baseline."""
    if not isinstance(result, xr.Dataset) or "best_step" not in result or BASELINE not in result["attention"]:
        raise InputError(f"result must come from compare_training and include its baseline, {BASELINE!r}")


def summarize_training(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the test accuracy of networks trained from scratch, and what each module adds to it.

    The gain is paired by seed. One seed gives no interval. Seeds can agree by chance, so the standard error
    is at least what a pseudocount of four test items gives.

    Args:
        result: From `compare_training`, with its baseline.

    Returns:
        A row per module, with `accuracy` and `gain`, their 95% intervals over seeds (`_low`, `_high`), and
        `p_holm`, which is corrected for the number of modules. docs/training.md describes the other columns.
    """
    check_training_result(result)
    accuracy = pd.DataFrame(result["accuracy"].to_pandas())
    gains = accuracy.drop(BASELINE) - accuracy.loc[BASELINE]
    df = result.sizes["seed"] - 1
    min_standard_error = np.sqrt(PSEUDOCOUNT) / result.attrs["test_items"]
    table = pd.DataFrame(index=accuracy.index)
    for name, values in (("accuracy", accuracy), ("gain", gains)):
        mean = values.mean(axis=1)
        margin = (stdtrit(df, 0.975) * values.sem(axis=1)).clip(lower=ndtri(0.975) * min_standard_error)
        table[name], table[f"{name}_low"], table[f"{name}_high"] = mean, mean - margin, mean + margin
    table = table.assign(**table.filter(like="accuracy").clip(0, 1))
    # To agree with the interval, p is the larger of a paired t test's and a z test's at the minimum error.
    absolute_gain = gains.mean(axis=1).abs()
    t = (absolute_gain / gains.sem(axis=1)).mask((absolute_gain == 0) & (df > 0), 0).to_numpy(float)
    p_values = 2 * np.maximum(stdtr(df, -t), ndtr(-absolute_gain.to_numpy(float) / min_standard_error))
    table["p_holm"] = pd.Series(adjust_holm(p_values), gains.index)
    table["parameters"] = result["parameters"]
    table["added_parameters"] = table["parameters"] - table.loc[BASELINE, "parameters"]
    table["seconds"] = result["seconds"].mean("seed")
    table["best_at_end"] = (result["best_step"] == result["step"].max()).sum("seed")
    return table.assign(seeds=df + 1).reset_index()
