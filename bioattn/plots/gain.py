"""The main figure of a sweep: what attention gains at each layer, or for each mechanism."""

from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from bioattn._core.errors import InputError
from bioattn.analysis.conditions import select_condition, select_condition_rows, split_conditions
from bioattn.analysis.results import Result, is_yes_no, split_tasks
from bioattn.analysis.summary import describe_betas, summarize
from bioattn.plots import comparison, elements, summary_rows
from bioattn.plots.captions import describe_trials, format_beta_range, get_question
from bioattn.plots.comparison import Results, is_result_collection
from bioattn.plots.figure import PaperFigure, escape_text, get_rc_setting, prepare_axes, set_title, wrap_text
from bioattn.plots.style import GREY, Reference
from bioattn.plots.summary_rows import MEASURES, get_reference_levels, select_rows, select_task

MAX_CURVES = 5  # More mechanisms cannot be distinguished as curves by layer.
_MAX_DOT_PLOT_LAYERS = 4
_PANEL_WIDTH, _PANEL_HEIGHT = 4.6, 4.3
INTERVAL_NOTE = (
    "Bars are paired 95% intervals of the gain. β ≠ 0 is chosen for accuracy, never on the trials scored."
)
_Columns = list[list[Callable[..., Axes]]]  # a figure's panels by column; each is a function that takes `ax`


def gain_by_layer(result: Result | Results, *, table: pd.DataFrame | None = None) -> PaperFigure:
    """Draw accuracy by attended layer: the figure of a sweep.

    Each task has a column, and each condition a row. A yes-or-no task also gets its threshold-only baseline,
    and a column for AUC. If you have set matplotlib's `figure.figsize`, the panels have that size
    and stand in one column. More than five mechanisms are drawn as by `gain_by_mechanism`.

    Args:
        result: A sweep's result, or one task of it. Or several, as a list or a dict by name: their gains then
            share the axes, with the paired test of the first against each other that had the same trials.
        table: The result's `summarize` if you already have it, or the rows to draw. By default, computed.

    Returns:
        The figure.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> [ax.get_ylabel() for ax in gain_by_layer(result).axes]
        ['Accuracy', 'AUC (chance is 0.5)']
    """
    if is_result_collection(result):
        tasks, columns = _build_comparison_columns(comparison.label_results(result, table))
        beta_notes: list[str] = []
    else:
        tasks, columns, beta_notes = _build_columns(result, summarize(result) if table is None else table)
    legend_area = 0.4 * len({name for task in tasks for name in task["attention"].values})
    if size := get_rc_setting("figure.figsize", None):
        columns = [[draw for column in columns for draw in column]]
        figure = PaperFigure(size[0], size[1] * len(columns[0]) + 0.6 + legend_area / size[0], exact=True)
    else:
        width = max(_PANEL_WIDTH * len(columns), 6.0)
        figure = PaperFigure(width, _PANEL_HEIGHT * max(map(len, columns)) + 0.3 + legend_area / width)

    notes = [line for task in tasks for line in task.attrs.get("notes", "").splitlines()]
    body = figure.add_footnote(dict.fromkeys([INTERVAL_NOTE, *beta_notes, *notes]))
    grid = body.add_gridspec(max(map(len, columns)), len(columns), wspace=0.05)
    for column, panels in enumerate(columns):
        for row, draw in enumerate(panels):
            ax = draw(ax=body.add_subplot(grid[row, column]))
            if is_result_collection(result):  # the labels state baselines, which differ between panels
                elements.add_legend(ax, below=True)
    if not is_result_collection(result):
        elements.merge_legends(*body.axes)
    models = dict.fromkeys(task.attrs.get("model", "the network") for task in tasks)
    title = f"Attention by layer in {' and '.join(models)}"
    if any(task.attrs.get("builtin") for task in tasks):
        title += "\nBuilt-in stimuli, not real data"
    figure.suptitle(wrap_text(title, figure.get_figwidth(), "large"))
    return figure


def _list_measures(task: xr.Dataset) -> list[str]:
    """Return the measures to plot for `task`: "accuracy" and, for a yes-or-no task, "auc"."""
    return list(MEASURES) if is_yes_no(task) else ["accuracy"]


def _build_columns(result: Result, table: pd.DataFrame) -> tuple[list[xr.Dataset], _Columns, list[str]]:
    """Return (tasks with rows in the summary `table`, a column of panels per task and measure, β notes)."""
    tasks, columns, beta_notes = [], _Columns(), []
    for task in split_tasks(result).values():
        if (task_rows := select_rows(task, table, by_condition=True)).empty:
            continue
        tasks.append(task)
        beta_notes += describe_betas(task_rows)
        subsets = [(data, select_condition_rows(task_rows, key)) for key, data in split_conditions(task)]
        plot = gain_by_mechanism if task_rows["attention"].nunique() > MAX_CURVES else accuracy_by_layer
        panels = [partial(plot, data, table=rows) for data, rows in subsets if len(rows)]
        columns += [[partial(panel, measure=measure) for panel in panels] for measure in _list_measures(task)]
    if not tasks:
        raise InputError("table= has no rows for this result")
    return tasks, columns, beta_notes


def _build_comparison_columns(labelled: dict[str, Result]) -> tuple[list[xr.Dataset], _Columns]:
    """Return (datasets of the shared tasks, a column of panels per task and measure) for results by label."""
    tasks_by_label = {label: split_tasks(result) for label, result in labelled.items()}
    first, *others = tasks_by_label.values()
    names = [name for name in first if all(name in other for other in others)]
    if not names:
        raise InputError("these results have no task in common")
    columns: _Columns = []
    for name in names:
        subsets = [
            {label: select_condition(tasks[name], **condition) for label, tasks in tasks_by_label.items()}
            for condition, _ in split_conditions(first[name])  # The first result determines the panels.
        ]
        for measure in _list_measures(first[name]):
            by_condition = [comparison.select_shared_task(subset, name, measure) for subset in subsets]
            panels = zip(by_condition, comparison.compare_layers(by_condition, measure), strict=True)
            columns.append([partial(comparison.draw_by_layer, *panel, measure) for panel in panels])
    return [tasks[name] for tasks in tasks_by_label.values() for name in names], columns


def accuracy_by_layer(
    result: Result | Results,
    measure: str = "accuracy",
    *,
    task: str | None = None,
    table: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one panel of `gain_by_layer`, for one condition.

    Args:
        result: A sweep's result, or one task of it. Or several, as a list or a dict by name: their gains then
            share the axes, with the paired test of the first against each other that had the same trials.
        measure: "accuracy" (the default) or, for a yes-or-no task, "auc".
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        table: The result's `summarize` if you already have it, or the rows to draw. By default, computed.
        ax: The axes to draw on, which get no legend. By default, those of a new figure.

    Returns:
        The axes.
    """
    is_new_figure, ax = ax is None, prepare_axes(ax, 5.6, 4.6)
    if any(line.get_label() == Reference.BASELINE for line in ax.lines):
        raise InputError("ax= already shows a result; give both at once, as in accuracy_by_layer([a, b])")
    if is_result_collection(result):
        tasks = comparison.select_shared_task(comparison.label_results(result, table), task, measure)
        comparison.draw_by_layer(tasks, comparison.compare_layers([tasks], measure)[0], measure, ax=ax)
    else:
        data = select_task(result, task, measure)
        _draw_task_by_layer(ax, data, select_rows(data, table), measure)
    if is_new_figure:
        elements.merge_legends(ax)
    return ax


def _draw_task_by_layer(ax: Axes, task: xr.Dataset, table: pd.DataFrame, measure: str) -> None:
    """Draw `measure` by layer from the summary `table`, with reference levels and a second axis for gain."""
    levels = get_reference_levels(table, measure)
    baseline: Any = levels.get(Reference.BASELINE, np.nan)
    depths = dict(zip(table["layer"], table["depth"].astype(float), strict=True))
    positions = elements.set_layer_ticks(ax, depths)
    curves = elements.list_curves(task, table, table["layer"].map(positions))
    for curve, offset in zip(curves, elements.compute_offsets(len(curves), max_spacing=0.12), strict=True):
        value, low, high = summary_rows.add_gain_interval(curve.rows, measure)
        estimates = summary_rows.Estimates(value, low.clip(0, 1), high.clip(0, 1))
        elements.draw_layer_curve(ax, curve, estimates, offset)
        own_baselines = curve.rows[MEASURES[measure].baseline]
        if np.isnan(baseline) and own_baselines.notna().any():
            ax.plot(curve.x + offset, own_baselines, "_", color=curve.style["color"], markersize=12)
            label = Reference.BASELINE if curve is curves[0] else None
            ax.plot([], [], "_", color=GREY, markersize=12, label=label)
    elements.draw_beta_labels(ax, curves)

    if measure == "accuracy" or baseline < 0.75:  # the chance line would compress an AUC near 1
        levels[Reference.CHANCE] = 0.5 if measure == "auc" else table["chance"].iloc[0]
    for reference in Reference:
        if not np.isnan(levels.get(reference, np.nan)):
            ax.axhline(levels[reference], zorder=1, **reference.style)
    ax.autoscale(axis="y")
    if task["at_chance"].all():
        ax.set_ylim(0, 1)  # with no intervals to set the scale, noise would fill the axes
    set_title(ax, f"{get_question(task)}: {MEASURES[measure].heading}", describe_trials(task))
    ax.set_ylabel("AUC (chance is 0.5)" if measure == "auc" else "Accuracy")
    if not np.isnan(baseline):
        gain_axis = ax.secondary_yaxis("right", (lambda y: y - baseline, lambda y: y + baseline))
        gain_axis.set_ylabel("Gain", color=GREY)
        gain_axis.tick_params(colors=GREY)
        gain_axis.spines["right"].set_color(GREY)


def gain_by_mechanism(
    result: Result,
    measure: str = "accuracy",
    *,
    task: str | None = None,
    table: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a dot plot of gains with their paired 95% intervals: a row per mechanism, a shade per layer.

    Of more than four layers, four are shown, evenly spread from the first to the last. Each row gives the
    range of the βs that were chosen at them.

    Args:
        result: A sweep's result, or one task of it, in one condition.
        measure: "accuracy" (the default) or, for a yes-or-no task, "auc".
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.
        table: The result's `summarize` if you already have it, or the rows to draw. By default, computed.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", attention=["tuning", "uniform"], **small)
        >>> [label.get_text() for label in gain_by_mechanism(result).get_yticklabels()]
        ['tuning', 'uniform']
    """
    data = select_task(result, task, measure)
    table = select_rows(data, table)
    names, all_layers = list(table["attention"].unique()), table["layer"].unique()
    count = min(len(all_layers), _MAX_DOT_PLOT_LAYERS)
    layers = all_layers[np.linspace(0, len(all_layers) - 1, count).round().astype(int)]

    ax = prepare_axes(ax, 6.2, 2.2 + 0.3 * len(names))
    shades = matplotlib.colormaps["Blues"](np.linspace(1, 0.45, count)[::-1])
    offsets = elements.compute_offsets(count, 0.7)
    for layer, shade, marker, offset in zip(layers, shades, "^sDo"[-count:], offsets, strict=True):
        rows = table[table["layer"] == layer]
        y = rows["attention"].map(names.index) + offset
        gain = summary_rows.get_estimates(rows, MEASURES[measure].gain)
        ax.hlines(y, gain.low, gain.high, color=shade, linewidth=1)
        ax.plot(gain.value, y, marker, color=shade, markersize=4, label=escape_text(layer))
    levels = get_reference_levels(table, measure)
    baseline = levels.get(Reference.BASELINE)
    ax.axvline(0, zorder=1, **Reference.BASELINE.style)
    for reference in (Reference.THRESHOLD_ONLY, Reference.REFIT):
        if reference in levels and baseline is not None:
            ax.axvline(levels[reference] - baseline, zorder=1, **reference.style)
    left, right = ax.get_xlim()
    ax.set(xlim=(left, right + 0.3 * (right - left)), ylim=(len(names) - 0.5, -0.5))
    for name, rows in table[table["layer"].isin(layers)].groupby("attention"):
        text = ax.text(0.99, names.index(name), f"β {format_beta_range(rows)}", ha="right", va="center")
        text.set(transform=ax.get_yaxis_transform(), fontsize="x-small", color=GREY)
    for row in range(1, len(names), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="#F3F3F3", zorder=0, linewidth=0)
    ax.set_yticks(range(len(names)), map(escape_text, names))
    ax.tick_params(axis="y", length=0)
    origin = "each one's own baseline" if baseline is None else f"{baseline:.2f}"
    ax.set_xlabel(f"Gain in {MEASURES[measure].label}, from {origin}")
    elements.add_legend(ax)
    note = f"\n{count} of {len(all_layers)} layers are shown" if count < len(all_layers) else ""
    set_title(ax, get_question(data), describe_trials(data) + note)
    return ax
