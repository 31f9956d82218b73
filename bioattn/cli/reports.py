"""Print the results of commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bioattn._core.output_manifest import get_owned_checksums
from bioattn.analysis.schema import BETA_COLUMNS

if TYPE_CHECKING:
    import xarray as xr

    from bioattn.experiments.signatures.scorecard import Scorecard

SUMMARY_COLUMNS = ["attention", "layer", "depth", *BETA_COLUMNS, "baseline", "accuracy"]
GAIN_COLUMNS = ["gain", "gain_low", "gain_high"]
OPTIONAL_COLUMNS = ["threshold_only", "auc_baseline", "auc", "distractor_errors"]  # printed if measured


def format_size(byte_count: int) -> str:
    """Format a number of bytes in kB, MB or GB."""
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:,.1f} {unit}"
    return f"{byte_count / 1e3:.1f} kB"


def print_table(table: pd.DataFrame) -> None:
    """Print a table with three decimals and blank missing values. pandas ignores `na_rep` for `pd.NA`."""
    print(table.to_string(index=False, float_format="{:.3f}".format, na_rep="").replace("<NA>", "    "))


def print_task_summary(summary: pd.DataFrame, task: "xr.Dataset") -> None:
    """Print one task's `summary` rows, with the attributes and caveats of its result dataset `task`."""
    from bioattn.analysis.summary import describe_betas
    from bioattn.experiments.sweep.result_builder import describe_caveats

    attrs, factors = task.attrs, list(json.loads(task.attrs["factors"]))
    print(f"\n{attrs['question'].capitalize()}: {attrs['clean_accuracy']:.1%} on clean test items", end="")
    print(f", chance {attrs['chance']:.1%}, computed in {attrs['precision']}")
    measured_columns = summary.filter(OPTIONAL_COLUMNS).dropna(axis="columns", how="all")
    table = summary.filter([*factors, *SUMMARY_COLUMNS, *GAIN_COLUMNS, *measured_columns])
    for name in (*factors, *BETA_COLUMNS):  # three decimals would merge close values
        table[name] = table[name].map(lambda value: f"{value:.12g}" if isinstance(value, float) else value)
    print_table(table)
    for note in (*describe_betas(summary), *describe_caveats(task)):
        print(note)
    if names := list(summary["attention"][summary["n_seeds"] < task.sizes.get("seed", 1)].unique()):
        print(f"Seeds gave the same scores for {', '.join(names)}, and those count as one.")
    if "still_improving" in summary and (rows := summary["attention"][summary["still_improving"] > 0.5]).size:
        print(f"Still improving at the end: {', '.join(rows.unique())}. Try more --fit-trials.")


def print_scorecard(card: "Scorecard") -> None:
    """Print the verdicts at the task's β, at the matched β and for the bias control, and then the notes."""
    print(f"\nEach mechanism acts at its best β for {card.attrs['question']}, where it has this gain")
    print_table(card.verdicts.drop(columns=["auc_gain_low", "auc_gain_high"], errors="ignore"))
    if not card.matched.empty:
        print(f"\nAt the β that gives each a modulation of {card.attrs['matched_modulation']:g}")
        print_table(card.matched_verdicts)
    print("\nThe bias control adds no sensitivity, so a signature that it passes is no test of selection")
    print_table(card.bias_verdicts)
    for note, rows in card.values[card.values["note"] != ""].groupby("note", sort=False):
        print(f"{', '.join(rows['signature'].unique())} ({', '.join(rows['attention'].unique())}): {note}")


def print_builtin_notice(corpus_name: str) -> None:
    """Print that the results are for the built-in corpus `corpus_name`, and suggest `--data`."""
    print(f"\nThese are the built-in {corpus_name}. Use --data for real data.")


def print_written_files(directory: Path, command: str) -> None:
    """Print the paths of the files that the manifest of `directory` lists for `command`."""
    print("\nWrote", *(f"  {directory / name}" for name in get_owned_checksums(command, directory)), sep="\n")
