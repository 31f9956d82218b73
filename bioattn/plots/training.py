"""Plots of networks that were trained from scratch, with and without an attention module."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from bioattn.analysis.schema import BASELINE
from bioattn.analysis.training_summary import check_training_result, summarize_training
from bioattn.plots.captions import describe_model_and_data
from bioattn.plots.elements import add_legend
from bioattn.plots.figure import PaperFigure, escape_text, prepare_axes, set_title
from bioattn.plots.style import GREY, assign_mechanism_styles


def training_gains(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw each module's gain in test accuracy: a dot a seed, and the mean with its paired 95% interval.

    Args:
        result: From `compare_training`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    table, ax = summarize_training(result).set_index("attention"), prepare_axes(ax)
    modules, styles = table.drop(BASELINE), assign_mechanism_styles(result)
    gains = 100 * (result["accuracy"] - result["accuracy"].sel(attention=BASELINE))
    ax.axhline(0, color=GREY, linewidth=0.8)
    for x, (name, row) in enumerate(modules.iterrows()):
        style, by_seed = styles[str(name)], gains.sel(attention=name).values
        ax.errorbar(x, 100 * row["gain"], 100 * (row["gain_high"] - row["gain"]), **style)
        ax.plot(x + np.linspace(0.15, 0.3, len(by_seed)), by_seed, ".", color=style["color"], alpha=0.5)
    ax.set_xticks(range(len(modules)), modules.index, fontsize="small")
    ax.set(xlim=(-0.6, max(len(modules), 1) - 0.4), ylabel="Gain in test accuracy (points)")
    baseline = f"{table.loc[BASELINE, 'accuracy']:.1%} with no module"
    set_title(ax, "Mean gain, 95% interval, and each seed", f"{_describe_training(result)}\n{baseline}")
    return ax


def validation_curves(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw validation accuracy through training, averaged over seeds. The untrained start is left out.

    Args:
        result: From `compare_training`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    check_training_result(result)
    ax = prepare_axes(ax)
    styles = assign_mechanism_styles(result) | {BASELINE: {"color": GREY, "linewidth": 3}}
    curves = 100 * result["validation_accuracy"].mean("seed").isel(step=slice(1, None))
    for name in curves["attention"].values:
        ax.plot(curves["step"], curves.sel(attention=name), label=escape_text(name), **styles[name])
    ax.set(xlabel=f"Steps of {result.attrs['batch']} items", ylabel="Validation accuracy (%)")
    set_title(ax, "Learning", _describe_training(result))
    add_legend(ax)
    return ax


def training_overview(result: xr.Dataset) -> PaperFigure:
    """Draw `training_gains` beside `validation_curves`.

    Args:
        result: From `compare_training`.

    Returns:
        The figure.
    """
    figure = PaperFigure(10, 4)
    training_gains(result, figure.add_subplot(1, 2, 1))
    validation_curves(result, figure.add_subplot(1, 2, 2))
    return figure


def _describe_training(result: xr.Dataset) -> str:
    """Return a caption with the model, the data and the number of seeds."""
    seeds = "1 seed" if result.sizes["seed"] == 1 else f"{result.sizes['seed']} seeds"
    return f"{describe_model_and_data(result.attrs)}, n = {seeds}"
