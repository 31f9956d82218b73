"""Plots of tuning curves, and of how the effect of attention on a map depends on its tuning."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.analysis.results import Layer, find_layer, get_layer_depths
from bioattn.plots.captions import describe_model_and_data
from bioattn.plots.elements import add_legend, get_legend_style, set_layer_ticks
from bioattn.plots.figure import PaperFigure, escape_text, prepare_axes, set_title
from bioattn.plots.style import GREY, PALETTE, get_mechanism_style

_MAX_CATEGORY_TICKS = 30
_NO_EFFECT = {"slope": 0, "intercept": 1}


def tuning_curves(
    tuning: xr.Dataset,
    layer: Layer | None = None,
    channels: int | Sequence[int] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw tuning f over categories for some of a layer's maps.

    Args:
        tuning: From `compute_tuning`.
        layer: A layer's name or depth. By default, the deepest.
        channels: The index of a map, or a list of indices. By default, the four most sharply tuned.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    layer = find_layer(_get_tuning_depths(tuning), layer)
    values = tuning[layer].transpose("category", ...).values
    sharpest = np.argsort(-_compute_quality(tuning[layer]))[:4]
    indices = np.atleast_1d(sharpest if channels is None else channels)
    if indices.dtype.kind not in "iu" or not np.isin(indices, range(values.shape[1])).all():
        raise InputError(f"{layer} has maps 0 to {values.shape[1] - 1}; got channels={channels}")

    ax = prepare_axes(ax, 6.4, 4.4)
    ax.axhline(0, color=GREY, linewidth=0.8)
    for channel, color, marker in zip(indices, cycle(PALETTE), cycle("os^Dv")):
        ax.plot(values[:, channel], color=color, marker=marker, ms=4, lw=1, label=f"map {channel}")
    labels = [text if len(text) <= 18 else f"{text[:17]}…" for text in map(str, tuning["label"].values)]
    stride = (len(labels) - 1) // _MAX_CATEGORY_TICKS + 1
    ticks = range(0, len(labels), stride)
    ax.set_xticks(ticks, map(escape_text, labels[::stride]), rotation=90, fontsize="small")
    ax.set(xlabel="Category", ylabel="Tuning f (SD)")
    add_legend(ax)
    set_title(ax, f"Tuning curves at {layer}", _describe_categories(tuning))
    return ax


def tuning_quality(tuning: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Draw each layer's spread of tuning quality, which is a map's largest |f|.

    Args:
        tuning: From `compute_tuning`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    depths, ax = _get_tuning_depths(tuning), prepare_axes(ax, 6.4)
    qualities = [_compute_quality(tuning[layer]) for layer in depths]
    _draw_percentiles(ax, set_layer_ticks(ax, depths, "Layer"), qualities, "tuning")
    ax.set(ylabel="Largest |f| of a map", ylim=(0, None))
    set_title(ax, "Tuning quality", _describe_categories(tuning))
    return ax


def draw_shuffled_quality(assessment: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Draw the mean tuning quality by layer from `assess_tuning`, with true and with shuffled labels."""
    ax = prepare_axes(ax)
    x = list(set_layer_ticks(ax, get_layer_depths(assessment), "Layer").values())
    ax.plot(x, assessment["quality"], label="true labels", **get_mechanism_style("tuning"))
    shuffled_style = get_mechanism_style("tuning", control="shuffled")
    ax.plot(x, assessment["quality_shuffled"], label="shuffled labels", **shuffled_style)
    ax.set(ylabel="Largest |f|, mean of maps", ylim=(0, None))
    ax.legend(**get_legend_style())
    set_title(ax, "Tuning quality", _describe_categories(assessment))
    return ax


def tuning_overview(tuning: xr.Dataset) -> PaperFigure:
    """Draw the sharpest curves at the first, middle and last layers, and tuning quality by layer.

    Args:
        tuning: From `compute_tuning`.

    Returns:
        The figure.
    """
    all_layers = list(_get_tuning_depths(tuning))
    layers = dict.fromkeys([all_layers[0], all_layers[len(all_layers) // 2], all_layers[-1]])
    row_count = len(layers) // 2 + 1
    figure = PaperFigure(12, 4.2 * row_count)
    for number, layer in enumerate(layers, 1):
        tuning_curves(tuning, layer, ax=figure.add_subplot(row_count, 2, number))
    tuning_quality(tuning, ax=figure.add_subplot(row_count, 2, len(layers) + 1))
    return figure


def feature_similarity(profile: xr.Dataset, measure: str = "slope", *, ax: Axes | None = None) -> Axes:
    """Draw how attended ÷ unattended activity depends on preference, by recorded layer.

    The feature-similarity gain model predicts a slope below 0 and an intercept above 1.

    Args:
        profile: From `fit_feature_similarity`.
        measure: "slope" (the default) or "intercept".
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    if measure not in list(_NO_EFFECT):
        raise make_unknown_choice_error("measure", measure, _NO_EFFECT)
    if not isinstance(profile, xr.Dataset) or measure not in profile or "depth" not in profile.coords:
        raise InputError(f"not a feature-similarity profile: it needs {measure} and a depth coordinate")
    ax, attrs, values = prepare_axes(ax, 6.4), profile.attrs, profile[measure].transpose("layer", ...).values
    ax.axhline(_NO_EFFECT[measure], color=GREY, linestyle=":", linewidth=1, label="no effect")
    positions = set_layer_ticks(ax, get_layer_depths(profile), "Recorded layer")
    _draw_percentiles(ax, positions, values, attrs["attention"])
    ax.set_ylabel(f"{measure.capitalize()} of attended ÷ unattended")
    heading = f"Feature similarity: {attrs['attention']} at {attrs['attended_layer']}, β = {attrs['beta']:g}"
    map_count = np.isfinite(values).sum(1).max()
    set_title(ax, heading, f"{_describe_categories(profile)}\nn = up to {map_count} maps a layer")
    return ax


def _draw_percentiles(
    ax: Axes, positions: Mapping[str, float], values_by_layer: Iterable[np.ndarray], attention: str
) -> None:
    """Draw each layer's median, middle 50% and 90% at its x in `positions`, in `attention`'s line style."""
    x, style = list(positions.values()), get_mechanism_style(attention)
    finite = [values[np.isfinite(values)] for values in values_by_layer]
    percentiles = [np.percentile(values if values.size else np.nan, [5, 25, 50, 75, 95]) for values in finite]
    q05, q25, median, q75, q95 = np.transpose(percentiles)
    ax.plot(x, median, label="median map", **style)
    ax.vlines(x, q25, q75, color=style["color"], linewidth=7, alpha=0.3, label="middle 50%")
    ax.vlines(x, q05, q95, color=style["color"], linewidth=1, alpha=0.6, label="middle 90%")
    add_legend(ax)


def _get_tuning_depths(tuning: xr.Dataset) -> dict[str, float]:
    """Validate `tuning`, a result of `compute_tuning`, and return the depths by layer name."""
    layers = tuning.data_vars if isinstance(tuning, xr.Dataset) else {}
    if not layers or any("depth" not in f.attrs or f.ndim != 2 for f in layers.values()):
        raise InputError("not tuning curves: each layer needs (category, channel) values and a depth")
    return {str(layer): float(f.attrs["depth"]) for layer, f in layers.items()}


def _compute_quality(f: xr.DataArray) -> np.ndarray:
    """Return each channel's largest |f|, from (category, channel) tuning values."""
    return abs(f).max("category").values


def _describe_categories(data: xr.Dataset) -> str:
    """Return a caption with the model, the data and any number of categories."""
    sample_size = f"\nn = {data.sizes['category']} categories" if "category" in data.dims else ""
    return describe_model_and_data(data.attrs) + sample_size
