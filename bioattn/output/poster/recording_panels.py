"""The panels of saved results other than sweeps: trainings, tuning, physiology and scorecards."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from bioattn import plots
from bioattn.analysis.training_summary import summarize_training
from bioattn.attention.tuning import compute_gain
from bioattn.experiments.signatures.scorecard import Scorecard
from bioattn.output.poster.panel import Panel, bind_plot, get_priority
from bioattn.output.serialization import read_dataset
from bioattn.plots.tuning import draw_shuffled_quality

VOICES_FILE = "voices.nc"  # from `describe_voices`; gains over frequency get a panel if it is beside them


def iter_recording_panels(name: str, data: xr.Dataset, directory: Path) -> Iterator[Panel]:
    """Yield the panels, prefixed `name`, that `data` supports. `directory` is searched for `VOICES_FILE`."""
    make_panel = partial(Panel, priority=get_priority(data.attrs))
    if "validation_accuracy" in data:
        yield make_panel(name, summarize_training(data), bind_plot(plots.training_gains, data))
        table = data["validation_accuracy"].to_dataframe().reset_index()
        yield make_panel(f"{name}-curves", table, bind_plot(plots.validation_curves, data))
    if "slope" in data:
        profiles = data[["slope", "intercept"]]  # from `fit_feature_similarity`, or several of its results
        if "attention" not in profiles.dims:
            profiles = profiles.expand_dims(attention=[profiles.attrs["attention"]])
        for attention in profiles["attention"].values:
            profile = profiles.sel(attention=attention).dropna("layer", how="all")
            table = profile.to_dataframe().dropna().reset_index()
            draw = bind_plot(plots.feature_similarity, profile.assign_attrs(attention=attention))
            yield make_panel(f"{name}-similarity-{attention}", table, draw)
    if "quality" in data:
        table = data[["quality", "quality_shuffled", "tuned", "reliability"]].to_dataframe().reset_index()
        yield make_panel(f"{name}-tuning", table, bind_plot(draw_shuffled_quality, data))
    for reference in data.indexes.get("reference", []):
        table = data["correlation"].sel(reference=[reference]).to_dataframe().reset_index()
        draw = bind_plot(plots.gain_correlations, data["correlation"], reference)
        yield make_panel(f"{name}-{reference}", table, draw)
    layers = [f for f in data.data_vars.values() if f.dims[:2] == ("category", f"{f.name}_channel")]
    if layers and layers[0].ndim == 2:
        quality = {f.name: abs(f).max("category").to_pandas() for f in layers}
        table = pd.concat(quality, names=["layer", "channel"]).reset_index(name="quality")
        yield make_panel(name, table, bind_plot(plots.tuning_quality, data))
    elif layers and f"{layers[0].name}_freq" in data.dims and (directory / VOICES_FILE).exists():
        yield _build_gain_panel(name, data, str(layers[0].name), read_dataset(directory / VOICES_FILE))


def build_scorecard_panel(name: str, card: Scorecard) -> Panel:
    """Return the two-column panel `<name>-scorecard` of `card`'s verdicts, taller for more mechanisms."""
    draw = partial(plots.scorecard, card)
    priority, height = (*get_priority(card.attrs), True), max(1, 0.55 + 0.06 * len(card.task))
    return Panel(f"{name}-scorecard", card.verdicts, draw, priority, width=2, height=height)


def _build_gain_panel(name: str, tuning: xr.Dataset, layer: str, voices: xr.Dataset) -> Panel:
    """Return the `gain_pattern` panel `name`, for the lowest- and highest-pitched speakers in `voices`."""
    medians = voices.sel(percentile=50, drop=True)
    speakers = medians.sortby("pitch")["category"].values[[0, -1]].tolist()
    gains = compute_gain(tuning[layer].sel(category=speakers), 1).mean(f"{layer}_channel").values
    band_count = voices.sizes["hertz"]
    by_band = np.repeat(gains, math.ceil(band_count / gains.shape[1]), axis=1)[:, :band_count]
    table = medians.sel(category=speakers).assign(gain=(("category", "hertz"), by_band)).to_dataframe()
    draw = partial(plots.gain_pattern, tuning, voices, speakers, layer)
    return Panel(name, table.reset_index(), draw, get_priority(tuning.attrs))
