"""Run one sweep in float32 and with `--precision auto`, and show how far they agree at each β.

    python benchmarks/precision.py [--eight-bit] --modality vision --data PATH [any other option of the sweep]

Tuning and readouts are refitted in each precision, as they would be for a user. `--eight-bit` adds a
run with 8-bit convolutions, for a network such as VGG16 whose convolutions all follow a ReLU.
"""

import argparse
from typing import Any

import pandas as pd
import xarray as xr
from common import print_table, use_empty_cache
from eight_bit import use_eight_bit_convolutions

import bioattn
from bioattn.analysis.results import is_yes_no
from bioattn.cli.parser import parse_arguments


def run_in_precision(precision: str, options: dict[str, Any]) -> xr.DataTree:
    overrides: dict[str, Any] = {"precision": precision, "quiet": True}
    return bioattn.run_sweep(**options | overrides)


def measure_agreement(reduced: xr.Dataset, reference: xr.Dataset, beta: float) -> dict[str, float]:
    """Return the percentage of equal decisions at `beta`, and each metric's largest change over layers."""
    first, second = (task["score"].sel(beta=beta) for task in (reduced, reference))
    if is_yes_no(reference):
        is_equal = (first > 0) == (second > 0)
    else:
        is_equal = first.fillna(0).argmax("choice") == second.fillna(0).argmax("choice")
    is_equal = is_equal.where((reduced["swept"] & reference["swept"]).sel(beta=beta))
    row = {"decisions": is_equal.count().item(), "% the same": 100 * is_equal.mean().item()}
    curves = [bioattn.measure_by_beta(task).sel(beta=beta) for task in (reduced, reference)]
    for measure in ("accuracy", "auc") if is_yes_no(reference) else ("accuracy",):
        row[f"max {measure} change"] = abs(curves[0][measure] - curves[1][measure]).max().item()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--eight-bit", action="store_true")
    arguments, sweep_arguments = parser.parse_known_args()
    sweep_options = parse_arguments(["sweep", *sweep_arguments])[1]
    options = sweep_options.as_json() | {"data": sweep_options.load_corpus()}
    reference, runs = run_in_precision("float32", options), {"auto": run_in_precision("auto", options)}
    if arguments.eight_bit:
        with use_eight_bit_convolutions(), use_empty_cache():
            runs["8 bits"] = run_in_precision("auto", options)
    for name, reduced in runs.items():
        for task in reference:
            pair = reduced[task].to_dataset(), reference[task].to_dataset()
            betas = sorted(set(pair[0]["beta"].values) & set(pair[1]["beta"].values) - {0})
            table = pd.DataFrame({beta: measure_agreement(*pair, beta) for beta in betas}).T
            print_table(f"{name}: {pair[0].attrs['question']}, by β", table, digits=4)


if __name__ == "__main__":
    main()
