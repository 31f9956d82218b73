"""Plots of a scorecard: its verdicts, and each signature's values and curves beside the published ones."""

import math
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.experiments.signatures import verdicts
from bioattn.experiments.signatures.reference_values import published_values
from bioattn.experiments.signatures.scorecard import CELL_COLUMNS, OUTDATED_NOTE, SIZE_SUFFIX, Scorecard
from bioattn.plots.captions import describe_model_and_data
from bioattn.plots.elements import compute_offsets, draw_estimates, get_legend_style
from bioattn.plots.figure import PaperFigure, escape_text, prepare_axes
from bioattn.plots.style import BLACK, GREY, PALETTE, LineStyle, Reference, assign_mechanism_styles
from bioattn.plots.summary_rows import MEASURES, Estimates, get_estimates

_VERDICT_MARKERS: dict[str, LineStyle] = {
    verdicts.AGREES: {"marker": "o", "color": "#0072B2", "markersize": 9},
    verdicts.DISAGREES: {"marker": "X", "color": "#D55E00", "markersize": 9},
    verdicts.UNDECIDED: {"marker": "o", "color": GREY, "markersize": 8, "fillstyle": "none"},
    verdicts.DOES_NOT_APPLY: {"marker": "_", "color": "#BBBBBB", "markersize": 6},
}
_BIAS_COLOR = "#F0E4B8"
_MAX_CURVE_COLUMNS = 6


def scorecard(card: Scorecard, *, figure: FigureBase | None = None) -> Any:
    """Draw every verdict, by mechanism and signature, beside each mechanism's gain in the task.

    A second grid has the verdicts at matched modulation. The last rows are the bias control's, and every
    cell of a signature that it passes is shaded.

    Args:
        card: From `run_signatures` or `load_scorecard`.
        figure: The figure or subfigure to draw in. By default, a new one.

    Returns:
        The figure.
    """
    names = [name + suffix for name in _list_signatures(card) for suffix in ("", SIZE_SUFFIX)]
    table, bias = card.verdicts, card.bias_verdicts
    grids = {"At the β that is best in the task" if "gain" in table else "": table}
    if not card.matched.empty:
        grids[f"At a modulation of {card.attrs['matched_modulation']:g}"] = card.matched_verdicts
    columns = {title: [name for name in names if name in grid] for title, grid in grids.items()}
    labels = [f"{row.attention}, {row.layer}, β = {row.beta:g}" for row in table.itertuples()]
    labels += [f"bias control, {layer}" for layer in bias.get("layer", ())]
    measures = [measure for measure in MEASURES.values() if measure.gain in table]
    widths = [max(0.45 * len(grid_columns), 2) for grid_columns in columns.values()] + [1.5] * len(measures)

    figure = figure or PaperFigure(max(3.2 + sum(widths), 7), 2.5 + 0.25 * len(labels))
    axes = figure.subplots(1, len(widths), sharey=True, width_ratios=widths, squeeze=False)[0]
    for ax, (title, grid) in zip(axes, grids.items(), strict=False):
        rows = pd.concat([grid, bias], ignore_index=True) if grid is table else grid
        _draw_verdicts(ax, rows, bias, columns[title])
        ax.set_xlabel(title)
    axes[0].set_yticks(range(len(labels)), map(escape_text, labels))
    axes[0].set_ylim(len(labels) - 0.5, -0.5)
    for ax, measure in zip(axes[len(grids) :], measures, strict=True):
        prepare_axes(ax).axvline(0, color=GREY, linewidth=0.8)
        gain = get_estimates(table, measure.gain)
        ax.hlines(range(len(table)), gain.low, gain.high, color=BLACK, linewidth=1)
        ax.plot(gain.value, range(len(table)), "o", color=BLACK, markersize=4)
        ax.set_xlabel(f"Gain in {measure.label}")
        ax.tick_params(left=False, labelsize="small")
    for boundary in [*np.flatnonzero(table["attention"].ne(table["attention"].shift()))[1:], len(table)]:
        for ax in axes:
            ax.axhline(boundary - 0.5, color="#DDDDDD", linewidth=0.8)
    handles = axes[0].get_legend_handles_labels()[0]
    if not card.bias.empty:
        handles.append(Patch(color=_BIAS_COLOR, label="bias passes: no test of selection"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), **get_legend_style())
    title = escape_text(f"Signatures of attention\n{_describe_scorecard(card)}", 80)
    figure.suptitle(title, x=0.01, ha="left", fontsize="medium")
    return figure


def _draw_verdicts(ax: Axes, table: pd.DataFrame, bias: pd.DataFrame, columns: list[str]) -> None:
    """Draw a marker per verdict in `columns` of `table`, shaded where the `bias` control's verdict agrees."""
    for verdict, style in _VERDICT_MARKERS.items():
        row_indices, column_indices = np.nonzero(table[columns].to_numpy() == verdict)
        ax.plot(column_indices, row_indices, linestyle="none", label=verdict, **style)
    if not bias.empty:
        passes = bias.set_index("layer").reindex(index=table["layer"], columns=columns) == verdicts.AGREES
        for row, column in np.argwhere(passes.to_numpy()):
            ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=_BIAS_COLOR, zorder=0))
        columns = [name if name in bias else f"{name.removesuffix(SIZE_SUFFIX)}: size" for name in columns]
    labels = map(escape_text, columns)
    ax.set_xticks(range(len(columns)), labels, rotation=40, ha="left", rotation_mode="anchor")
    ax.set_xlim(-0.5, len(columns) - 0.5)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False, labelsize="small")


def signature(card: Scorecard, name: str | None = None) -> PaperFigure:
    """Draw one signature: its first measure by depth, and its curves, with any published values.

    Args:
        card: From `run_signatures`, `measure_signature` or `load_scorecard`.
        name: The name of a signature. By default, the first.

    Returns:
        The figure.
    """
    names = _list_signatures(card)
    name = names[0] if name is None else name
    if name not in names:
        raise make_unknown_choice_error("signature", name, names)
    values = card.values[card.values["signature"] == name]
    if values["value"].isna().all():
        raise InputError(f"{name} has nothing to draw: {values['note'].iloc[0]}")
    values, curves = _select_first_measure(values.dropna(subset="value")), card.curves
    curves, published = curves[curves["signature"] == name], published_values().query("signature == @name")

    panel_count = len(curves.groupby(CELL_COLUMNS))
    heights = [3.2, 0.9 + 1.7 * math.ceil(panel_count / _MAX_CURVE_COLUMNS)] if panel_count else [3.2]
    width = max(6.5, 3 + 2.2 * values["layer"].nunique(), 0.8 + 1.8 * min(panel_count, _MAX_CURVE_COLUMNS))
    figure = PaperFigure(width, 0.7 + sum(heights))
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    _draw_values(subfigures[0], values, published[published["measure"] == values["measure"].iloc[0]])
    if panel_count:
        _draw_curves(subfigures[1], curves, _select_first_measure(published.dropna(subset="x")))
    title = f"{name.capitalize()}: {_describe_scorecard(card)}"
    if len(citations := published["citation"].str.replace(r"\), .*", ")", regex=True).unique()):
        title += f"\nPublished: {'; '.join(citations)}"
    figure.suptitle(escape_text(title, int(13 * width)), x=0.01, ha="left", fontsize="medium")
    return figure


def _select_first_measure(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` of measured or published values whose `measure` equals that of the first row."""
    return rows[rows["measure"].isin(rows["measure"].head(1))]


def _draw_values(figure: SubFigure, values: pd.DataFrame, published: pd.DataFrame) -> None:
    """Draw one measure's scorecard `values`, a panel per attended layer, then any `published` values."""
    layers, has_depth = values.groupby("layer", sort=False), values["depth"].notna().any()
    widths = [1.0] * len(layers) + ([0.2 + 0.1 * len(published)] if len(published) else [])
    axes = figure.subplots(1, len(widths), sharey=True, width_ratios=widths, squeeze=False)[0]
    mechanisms, lines = list(values["attention"].unique()), {}
    for ax, (layer, layer_rows) in zip(axes, layers, strict=False):
        for name, rows in layer_rows.groupby("attention", sort=False):
            index, rows = mechanisms.index(name), rows.sort_values("depth")
            x = rows["depth"] + compute_offsets(len(mechanisms), 0.4)[index] if has_depth else [index]
            (style,) = assign_mechanism_styles(xr.Dataset(coords={"attention": [name]})).values()
            estimates = Estimates(rows["value"], rows["low"].clip(-1e6, 1e6), rows["high"].clip(-1e6, 1e6))
            lines[name] = draw_estimates(ax, x, estimates, str(name), style)
        prepare_axes(ax).set_title(escape_text(f"Attended: {layer}"), fontsize="medium", loc="left")
        if has_depth:
            ax.set_xlabel("Recorded layer")
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        else:
            ax.set(xticks=[], xlim=(-1, len(mechanisms)))
    if len(published):
        ax, positions = prepare_axes(axes[-1]), np.arange(len(published))
        ax.vlines(positions, published["low"], published["high"], color=BLACK, linewidth=2)
        ax.plot(positions, published["value"], "*", color=BLACK, markersize=9)
        ax.set_xticks(positions, published["where"], rotation=45, ha="right", fontsize="small")
        ax.set_xlim(-0.7, len(published) - 0.3)
        ax.set_title("Published", fontsize="medium", loc="left")
    _set_value_limits(axes[0], values, published)
    expected_ranges = set(values[["expected_low", "expected_high"]].itertuples(index=False, name=None))
    no_effect = 1 if expected_ranges & {verdicts.ENHANCEMENT_RANGE, verdicts.SUPPRESSION_RANGE} else 0
    for ax in axes:
        ax.axhline(no_effect, color=GREY, linewidth=0.6, zorder=0)
    axes[0].set_ylabel(escape_text(values["measure"].iloc[0]))
    figure.legend(handles=list(lines.values()), loc="outside right upper", **get_legend_style())


def _set_value_limits(ax: Axes, values: pd.DataFrame, published: pd.DataFrame) -> None:
    """Fit the y axis to `values`, their narrowest interval and `published`; symlog if any exceeds 10."""
    narrowest = values[["low", "high"]].iloc[(values["high"] - values["low"]).fillna(np.inf).argmin()]
    points = pd.concat([values["value"], narrowest, *(published[name] for name in ("value", "low", "high"))])
    points = points[np.isfinite(points)]
    bottom, top = min(points.min(), 0), max(points.max(), 0.05)
    if top > 10:
        ax.set_yscale("symlog", linthresh=1)
        ax.set_ylim(bottom - 0.2, 2 * top)
    else:
        ax.set_ylim(bottom - 0.15 * (top - bottom), top + 0.25 * (top - bottom))


def _draw_curves(figure: SubFigure, curves: pd.DataFrame, published: pd.DataFrame) -> None:
    """Draw one signature's `curves` in a panel per mechanism and layer, each with the `published` points."""
    cells = curves.groupby(CELL_COLUMNS, sort=False)
    colors = dict(zip(curves["curve"].unique(), cycle(PALETTE)))
    colors = {name: GREY if name == Reference.BASELINE else color for name, color in colors.items()}
    shape = math.ceil(len(cells) / _MAX_CURVE_COLUMNS), min(len(cells), _MAX_CURVE_COLUMNS)
    # A shared scale keeps a small effect from looking large, unless one large effect would flatten the rest.
    axes = figure.subplots(*shape, sharex=True, sharey=bool(curves["y"].abs().max() < 5), squeeze=False)
    for ax, (cell, rows) in zip(axes.flat, cells, strict=False):
        for name, curve in rows.groupby("curve", sort=False):
            ax.plot(curve["x"], curve["y"], "o-", color=colors[name], markersize=2.5, linewidth=1.2)
            points = published[published["where"] == name]
            ax.plot(points["x"], points["value"], "*:", color=colors[name], markersize=4, linewidth=0.7)
        prepare_axes(ax).set_title(escape_text(", ".join(map(str, cell)), 26), fontsize="small", loc="left")
        ax.tick_params(labelsize="x-small", labelbottom=True)
    for ax in axes.flat[len(cells) :]:
        ax.remove()
    figure.supxlabel(escape_text(curves["x_label"].iloc[0]), fontsize="medium")
    figure.supylabel(escape_text(curves["y_label"].iloc[0], 24), fontsize="medium")
    handles = [Line2D([], [], color=color, label=escape_text(name)) for name, color in colors.items()]
    if len(published):
        handles.append(Line2D([], [], color=BLACK, marker="*", linestyle=":", lw=0.7, label="published"))
    column_count = min(len(handles), 7)
    figure.legend(handles=handles, loc="outside upper right", ncols=column_count, **get_legend_style())


def _describe_scorecard(card: Scorecard) -> str:
    """Return a caption with the model, the data, the sample size and the task that chose β."""
    attrs = card.attrs
    caption = f"{describe_model_and_data(attrs)}, {attrs['cues']} cues × {attrs['targets']} targets"
    caption += f"; β from {attrs['question']}" if "question" in attrs else ""
    return f"{caption}\n{OUTDATED_NOTE}" if card.is_outdated else caption


def _list_signatures(card: Scorecard) -> list[str]:
    """Validate the type of `card`, and return the names of its signatures."""
    if not isinstance(card, Scorecard):
        raise InputError(f"card= takes a Scorecard, from run_signatures, not a {type(card).__name__}")
    return list(card.values["signature"].unique())
