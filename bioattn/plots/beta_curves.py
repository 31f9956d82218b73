"""Plots of a mechanism's effect as a function of its strength β."""

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from bioattn._core.errors import make_unknown_choice_error
from bioattn.analysis import results
from bioattn.analysis.cell import UNATTENDED, Cell, iter_cells
from bioattn.analysis.curves import measure_by_beta, trace_roc
from bioattn.analysis.design import Design
from bioattn.analysis.results import Layer, Result
from bioattn.plots.captions import describe_trials, get_question
from bioattn.plots.elements import add_legend, format_layer, get_legend_style
from bioattn.plots.figure import escape_text, prepare_axes, set_title
from bioattn.plots.style import BLACK, GREY, Reference, assign_mechanism_styles

_LABELS = {"auc": "AUC", "dprime": "d′", "hits": "hit rate", "false_alarms": "false-alarm rate"}
_MAX_BETA_TICKS, _MAX_LAYER_TICKS = 10, 20


def layer_beta_map(
    result: Result,
    attention: str | None = None,
    *,
    measure: str = "accuracy",
    task: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the change in a measure at every layer and β of one mechanism. Grey cells were not swept.

    Args:
        result: A sweep's result, or one task of it.
        attention: The name of a mechanism. It may be left out if the result has only one.
        measure: "accuracy" (the default). A yes-or-no task also has "auc", "dprime", "criterion", "hits" and
            "false_alarms". A report of an item's label also has "distractor_errors" and "other_errors".
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    data = results.find_task(result, task)
    attention = results.find_attention(data, attention)
    depths = results.get_swept_depths(data, attention)
    data = data.sel(attention=[attention], layer=list(depths))
    Design(data)  # raises if there are several conditions
    curves = measure_by_beta(data).isel(attention=0)
    if measure not in list(curves.data_vars):
        raise make_unknown_choice_error("measure", measure, curves.data_vars)
    swept = curves.dropna("beta", how="all", subset=["accuracy"]).sortby("beta").sortby("depth")
    change = swept[measure] - swept[measure].sel(beta=0)

    ax = prepare_axes(ax)
    colormap = matplotlib.colormaps["RdBu_r"].with_extremes(bad="#BBBBBB")
    norm = CenteredNorm(halfrange=float(abs(change).fillna(0).max()) or 0.01)
    image = ax.imshow(change, cmap=colormap, norm=norm, aspect="auto", origin="lower", interpolation="none")
    ax.figure.colorbar(image, ax=ax, label=f"Change in {_LABELS.get(measure, measure.replace('_', ' '))}")
    betas = [f"{beta:.3g}" for beta in change["beta"].values]
    layers = [format_layer(layer, depths[layer]) for layer in change["layer"].values]
    for axis, labels, max_ticks in ((ax.xaxis, betas, _MAX_BETA_TICKS), (ax.yaxis, layers, _MAX_LAYER_TICKS)):
        stride = len(labels) // (max_ticks + 1) + 1
        axis.set_ticks(range(0, len(labels), stride), labels[::stride], fontsize="small")
    ax.set(xlabel="Strength β", ylabel="Attended layer")
    set_title(ax, f"{get_question(data)}: {attention}", describe_trials(data))
    return ax


def roc_path(
    result: Result,
    attention: str | None = None,
    layer: Layer | None = None,
    *,
    task: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw hits against false alarms as β grows, over the unattended ROC.

    A path along the curve is a shift of criterion. Only a path above it does more than a moved threshold.

    Args:
        result: A sweep's result, or one task of it.
        attention: The name of a mechanism. It may be left out if the result has only one.
        layer: A layer's name or depth. By default, the deepest.
        task: The name of a yes-or-no task. By default, the first.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> roc_path(result, "tuning", layer=6).get_ylabel()
        'Hit rate'
    """
    data, cell = _select_cell(result, task, attention, layer)
    selections, rates = map(cell.select_beta, cell.betas), ("false_alarms", "hits")
    path = np.array([[cell.estimate(rate, selection).value for rate in rates] for selection in selections])
    roc, style = trace_roc(data), assign_mechanism_styles(data)[cell.attention]

    ax = prepare_axes(ax, 4.8, 5.0)
    ax.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1, label=Reference.CHANCE)
    ax.plot(roc["false_alarms"], roc["hits"], color=BLACK, linewidth=1, label=Reference.THRESHOLD_ONLY)
    ax.plot(*path[np.argsort(cell.betas)].T, label=escape_text(cell.attention), **style)
    labelled_points: list[np.ndarray] = []
    background = {"facecolor": "white", "edgecolor": "none", "alpha": 0.7, "pad": 0.5}
    for beta, point in zip(cell.betas, path, strict=True):
        if all(np.abs((point - other) / (0.16, 0.06)).max() > 1 for other in labelled_points):  # no overlap
            labelled_points.append(point)
            shift, side = (-6, "right") if point[0] > 0.8 else (6, "left")
            text = ax.annotate(f"β = {beta:.3g}", point, (shift, -11), textcoords="offset points", ha=side)
            text.set(fontsize="small", bbox=background)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.set(xlabel="False-alarm rate", ylabel="Hit rate")
    ax.legend(loc="lower right", **get_legend_style())
    set_title(ax, f"{get_question(data)}: {cell.attention} at {cell.layer}", describe_trials(data))
    return ax


def dprime_and_criterion(
    result: Result,
    attention: str | None = None,
    layer: Layer | None = None,
    *,
    task: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw d′ and criterion against β. Bands are 95% intervals of the change.

    Neither is defined at a β whose hit or false-alarm rate is 0 or 1. If β = 0 is one, the bands are
    intervals of the values themselves.

    Args:
        result: A sweep's result, or one task of it.
        attention: The name of a mechanism. It may be left out if the result has only one.
        layer: A layer's name or depth. By default, the deepest.
        task: The name of a yes-or-no task. By default, the first.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    data, cell = _select_cell(result, task, attention, layer)
    betas, dprime_style = np.sort(cell.betas), assign_mechanism_styles(data)[cell.attention]
    criterion_style = dprime_style | {"color": BLACK, "markerfacecolor": "white"}

    ax = prepare_axes(ax)
    for measure, style in (("dprime", dprime_style), ("criterion", criterion_style)):
        baseline = cell.estimate(measure, UNATTENDED).value
        estimate, origin = (cell.estimate, 0) if np.isnan(baseline) else (cell.estimate_gain, baseline)
        estimates = [estimate(measure, cell.select_beta(beta)) for beta in betas]
        values = np.array([origin + point.value for point in estimates])
        if not np.isnan(baseline):
            ax.axhline(baseline, color=style["color"], linestyle=":", linewidth=0.8)
        if not cell.at_chance:
            low, high = origin + np.transpose([point.compute_interval() for point in estimates])
            ax.fill_between(betas, low, high, color=style["color"], alpha=0.15, linewidth=0)
        ax.plot(betas, values, label=_LABELS.get(measure, measure), **style)
    if not np.isnan(baseline):
        ax.plot([], [], ":", color=GREY, linewidth=0.8, label=Reference.BASELINE)
    if (undefined := betas[np.isnan(values)]).size:
        label, transform = "undefined: a rate is 0 or 1", ax.get_xaxis_transform()
        ax.plot(undefined, [0.03] * len(undefined), "x", color=GREY, transform=transform, label=label)
    ax.set(xlabel="Strength β", ylabel="Standard deviations")
    add_legend(ax)
    set_title(ax, f"{get_question(data)}: {cell.attention} at {cell.layer}", describe_trials(data))
    return ax


def _select_cell(
    result: Result, task: str | None, attention: str | None, layer: Layer | None
) -> tuple[xr.Dataset, Cell]:
    """Return (dataset, cell) for a yes-or-no `task`, restricted to mechanism `attention` at one `layer`."""
    data = results.find_yes_no_task(result, task)
    attention = results.find_attention(data, attention)
    layer = results.find_layer(results.get_swept_depths(data, attention), layer)
    data = data.sel(attention=[attention], layer=[layer])
    return data, next(iter_cells(data))
