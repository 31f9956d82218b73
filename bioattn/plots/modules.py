"""Plots of fitted mechanisms: their parameter cost, their fits, and the gains that they learn."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from scipy import stats

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.analysis import results
from bioattn.analysis.results import Layer, Result
from bioattn.plots import elements
from bioattn.plots.captions import describe_model_and_data, describe_trials, format_beta_range
from bioattn.plots.figure import escape_text, prepare_axes, set_title
from bioattn.plots.style import Reference, assign_mechanism_styles
from bioattn.plots.summary_rows import Estimates, get_estimates, get_reference_levels, select_rows


def auc_against_parameters(
    result: Result,
    layer: Layer | None = None,
    *,
    task: str | None = None,
    table: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each mechanism's gain in AUC, with β chosen for AUC, against its parameters for one cue.

    Args:
        result: A sweep's result, or one task of it.
        layer: A layer's name or depth. By default, the deepest.
        task: The name of a yes-or-no task. By default, the first.
        table: The result's `summarize` if you already have it, or the rows to draw. By default, computed.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    data = _select_fitted_layer(results.find_yes_no_task(result, task), layer, "parameters")
    rows = select_rows(data, table).query("parameters > 0")

    ax, styles = prepare_axes(ax, 6.2), assign_mechanism_styles(data)
    # Mechanisms of similar size are spread along x, so that their markers do not overlap.
    positions = rows["parameters"] * 1.18 ** rows.groupby(np.log(rows["parameters"]).round()).cumcount()
    for (_, row), x in zip(rows.iterrows(), positions, strict=True):
        gain, style = get_estimates(row, "auc_gain_by_auc"), styles[row["attention"]] | {"linestyle": "none"}
        elements.draw_estimates(ax, x, gain, row["attention"], style)
        if "beta_half0_by_auc" in row:  # an old summary.csv lacks the column
            label = f"β {format_beta_range(row.to_frame().T, ['beta_half0_by_auc', 'beta_half1_by_auc'])}"
            text = ax.annotate(label, (x, gain.high), (0, 2), textcoords="offset points", rotation=90)
            text.set(ha="center", va="bottom", fontsize="x-small", color=style["color"])
    ax.margins(y=0.16)
    ax.axhline(0, **Reference.BASELINE.style)
    levels = get_reference_levels(rows, "auc")
    baseline = levels.get(Reference.BASELINE)
    if baseline is not None and Reference.REFIT in levels:
        ax.axhline(levels[Reference.REFIT] - baseline, **Reference.REFIT.style)
    decades = np.log10(positions)
    ax.set(xscale="log", xlim=(10 ** np.floor(decades.min() - 0.05), 10 ** np.ceil(decades.max() + 0.05)))
    origin = "own baseline" if baseline is None else f"{baseline:.3f}"
    ax.set(xlabel="Added parameters a cue", ylabel=f"AUC gain over {origin}")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    elements.add_legend(ax)
    set_title(ax, f"{data.attrs['question']} at {data['layer'].item()}", describe_trials(data))
    return ax


def fit_curves(
    result: Result, layer: Layer | None = None, *, task: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each mechanism's lowest loss so far on held-out fit trials, as a mean over cues and seeds.

    Args:
        result: A sweep's result, or one task of it.
        layer: A layer's name or depth. By default, the deepest.
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    data = _select_fitted_layer(results.find_task(result, task), layer, "validation")
    losses = data["validation"].isel(layer=0).dropna("check", how="all")
    # Fits end at different checks, and each keeps its best parameters.
    losses = losses.copy(data=np.fmin.accumulate(losses.values, losses.get_axis_num("check")))
    losses = losses.mean(set(losses.dims) - {"attention", "check"}).dropna("attention", how="all")

    ax, styles = prepare_axes(ax, 6.2), assign_mechanism_styles(data)
    for name, curve in zip(losses["attention"].values, losses.values, strict=True):
        ax.plot(curve, label=escape_text(name), **styles[name])
    ax.set(xlabel="Check of the fit", ylabel="Lowest held-out loss")
    ax.set_ylim(0, 1.1 * losses[:, 0].max().item())
    elements.add_legend(ax)
    set_title(ax, f"Fits for {data.attrs['question']} at {data['layer'].item()}", _describe_cues(data))
    return ax


def gain_correlations(
    correlation: xr.DataArray, reference: str = "tuning", *, ax: Axes | None = None
) -> Axes:
    """Draw how fitted gains correlate with others, by layer: the mean over cues with its 95% t interval.

    Args:
        correlation: From `correlate_gains`.
        reference: One of its references. The default is "tuning".
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    if not isinstance(correlation, xr.DataArray) or "reference" not in correlation.dims:
        raise InputError("correlation= takes the result of correlate_gains")
    if reference not in correlation["reference"].values.tolist():
        raise make_unknown_choice_error("reference", reference, correlation["reference"].values)
    ax, data = prepare_axes(ax, 6.2), correlation.sel(reference=reference)
    x = np.array(list(elements.set_layer_ticks(ax, results.get_layer_depths(data), "Layer").values()))
    styles = assign_mechanism_styles(data)
    ax.axhline(0, **Reference.BASELINE.style).set_label("_zero")  # the underscore hides it from the legend
    for name, offset in zip(data["attention"].values, elements.compute_offsets(len(styles)), strict=True):
        by_cue = data.sel(attention=name).to_pandas().T
        mean, margin = by_cue.mean(), by_cue.sem() * stats.t.ppf(0.975, by_cue.count() - 1)
        estimates = Estimates(mean, mean - margin, mean + margin)
        elements.draw_estimates(ax, x + offset, estimates, name, styles[name])
    ax.set(ylabel=escape_text(f"Correlation with {reference}"), ylim=(-1, 1))
    elements.add_legend(ax)
    set_title(ax, f"Gains fitted for {data.attrs['question']}", _describe_cues(data))
    return ax


def _describe_cues(data: xr.Dataset | xr.DataArray) -> str:
    """Return a caption with the model, the data and the number of cues."""
    return f"{describe_model_and_data(data.attrs)}\nn = {data.sizes['category']} cues"


def _select_fitted_layer(task: xr.Dataset, layer: Layer | None, variable: str) -> xr.Dataset:
    """Return `task` at `layer` (by default the deepest). Raise if it lacks `variable`, which fits record."""
    if variable not in task:
        raise InputError(f"this result has no {variable}; it needs a fitted mechanism, such as learned or se")
    return task.sel(layer=[results.find_swept_layer(task, layer)])
