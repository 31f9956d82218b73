"""Print the numbers of docs/findings.md from the committed results, and draw its figure.

    python figures/findings.py

It needs no model and no data.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import bioattn
from bioattn import plots

FIGURES_DIRECTORY = Path(__file__).resolve().parent
RESULTS_DIRECTORY = FIGURES_DIRECTORY / "results"
EXTRA_COLUMN_SUFFIXES = (
    "_refit",
    "_features",
    "distractor_errors",
    "parameters",
    "macs",
    "fit_seconds",
    "still_improving",
)
POSTER_SWEEPS = [
    *("merged", "array", "orientation", "position"),
    *("merged-mechanisms", "array-mechanisms", "untrained", "unseen"),
]


@cache
def load_committed_result(name: str) -> xr.DataTree:
    return bioattn.load_result(RESULTS_DIRECTORY / name)


def format_interval(row: Mapping[Any, Any], name: str, scale: float = 100, digits: int = 1) -> str:
    """Format the column `name` of a summary row as `value [low, high]`, multiplied by `scale`."""
    value, low, high = (f"{scale * row[name + suffix]:+.{digits}f}" for suffix in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]"


def print_table(title: str, table: pd.DataFrame) -> None:
    print(f"\n## {title}\n{table.to_string(index=False, float_format='{:.3f}'.format)}")


def print_sweep(name: str) -> None:
    """Print the summary of the committed sweep `name`, with intervals."""
    rows = []
    for row in bioattn.summarize(load_committed_result(name), beta_on_test=True).to_dict("records"):
        columns = {key: row[key] for key in ("task", "attention", "layer", "clean_accuracy") if key in row}
        columns |= {key: format_interval(row, key) for key in ("baseline", "accuracy", "gain")}
        columns |= {"p_holm": row["gain_p_holm"], "gain_on_test": row["gain_beta_chosen_on_test"]}
        if row["task"] == "detection":
            columns |= {
                "threshold": row["threshold_only"],
                "over_it": format_interval(row, "gain_over_threshold"),
            }
            columns |= {"auc": row["auc_baseline"], "auc_gain": format_interval(row, "auc_gain_by_auc", 1, 3)}
        rows.append(columns | {key: row[key] for key in row if str(key).endswith(EXTRA_COLUMN_SUFFIXES)})
    print_table(name, pd.DataFrame(rows))


def print_contrasts() -> None:
    """Print the depth trends and paired contrasts that docs/findings.md reports."""
    for name in ("merged", "array", "orientation", "position"):
        print_table(f"Trend with depth: {name}", bioattn.fit_depth_trend(load_committed_result(name)))
    print_table(
        "All layers minus layer 13", bioattn.compare(load_committed_result("merged"), layer=("together", 13))
    )
    for attention in ("tuning-additive", "tuning-positive", "tuning-normalized", "gradient", "gaingrad"):
        print_table(
            f"{attention} minus tuning",
            bioattn.compare(load_committed_result("merged-mechanisms"), attention=(attention, "tuning")),
        )
    for name in ("merged", "array"):
        results = load_committed_result(f"{name}-mapgrad"), load_committed_result(name)
        for measure, beta in (("accuracy", "accuracy"), ("auc", "auc")):
            paired = bioattn.compare(*results, attention=("mapgrad", "tuning"), measure=measure, beta=beta)
            print_table(f"mapgrad minus tuning, in {measure}: {name}", paired.dropna(subset="difference"))
    # Without attention arrays give no false alarms, so d′ and criterion are compared between two strengths.
    arrays = load_committed_result("array-mechanisms")
    for measure in ("criterion", "dprime"):
        options: dict[str, Any] = {"layer": 13, "measure": measure, "gains": False}
        stronger = bioattn.compare(arrays, attention="tuning", beta=(1, 0.25), **options)
        print_table(f"{measure} in arrays: tuning at β = 1 minus at 0.25", stronger)
        print_table(
            f"{measure} in arrays: spatial minus tuning",
            bioattn.compare(arrays, attention=("spatial", "tuning"), **options),
        )


def print_physiology(physiology: xr.Dataset) -> None:
    """Print tuning quality by layer, and the effect of attention on the responses of later layers."""
    tuning = physiology[["quality", "quality_shuffled", "tuned", "reliability", "dead"]]
    print_table(
        "Tuning",
        tuning.assign(correlation=physiology["correlation"].mean("category")).to_dataframe().reset_index(),
    )
    recorded = physiology.drop_dims("category").dropna("layer", subset=["change"])
    signature = ((recorded["slope"] < 0) & (recorded["intercept"] > 1)).where(recorded["slope"].notnull())
    medians = recorded[["slope", "intercept"]].median("channel")
    table = medians.assign(recorded[["change", "silenced"]]).assign(signature=signature.mean("channel"))
    for name, quantile in (("slope_q1", 0.25), ("slope_q3", 0.75)):
        table[name] = recorded["slope"].quantile(quantile, "channel").drop_vars("quantile")
    print_table(f"Attention at {physiology.attrs['attended_layer']}", table.to_dataframe().reset_index())


def print_mapgrad_physiology(physiology: xr.Dataset) -> None:
    """Print the quartiles of the feature-similarity slope under `mapgrad`, by layer."""
    slopes = physiology["slope"].squeeze("attention", drop=True).quantile([0.5, 0.25, 0.75], "channel")
    table = (
        slopes.to_pandas()
        .T.add_prefix("slope_")
        .assign(correlation=physiology["correlation"].mean("category"))
    )
    print_table(f"mapgrad, attended at {physiology.attrs['attended_layer']}", table.reset_index())


def draw_figure(physiology: xr.Dataset) -> None:
    """Draw criterion-and-sensitivity.png."""
    figure = Figure((13, 12), layout="constrained")
    axes = figure.subplots(3, 2)
    plots.layer_beta_map(load_committed_result("merged"), ax=axes[0, 0])
    plots.roc_path(load_committed_result("merged"), ax=axes[0, 1])
    for column, attention in enumerate(("tuning", "spatial")):
        plots.dprime_and_criterion(load_committed_result("array-mechanisms"), attention, ax=axes[1, column])
    for column, attention in enumerate(("tuning", "gradient")):
        profile = physiology[["slope", "intercept"]].sel(attention=attention).dropna("layer", how="all")
        plots.feature_similarity(profile.assign_attrs(attention=attention), ax=axes[2, column])
    figure.savefig(FIGURES_DIRECTORY / "criterion-and-sensitivity.png", dpi=100)


def main() -> None:
    for name in POSTER_SWEEPS:
        print_sweep(name)
    print_contrasts()
    physiology = xr.load_dataset(RESULTS_DIRECTORY / "physiology.nc")
    print_physiology(physiology)
    print_mapgrad_physiology(xr.load_dataset(RESULTS_DIRECTORY / "physiology-mapgrad.nc"))
    draw_figure(physiology)


if __name__ == "__main__":
    main()
