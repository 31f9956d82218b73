"""The elements that plots share: layer and factor ticks, curves with intervals, β labels and legends."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from bioattn.analysis.schema import BETA_COLUMNS
from bioattn.plots.figure import escape_text, estimate_line_length, get_rc_setting, get_width_inches
from bioattn.plots.style import BLACK, LineStyle, Reference, assign_mechanism_styles
from bioattn.plots.summary_rows import MEASURES, Estimates, add_gain_interval, get_estimates

_MAX_LAYER_TICKS = 16
_MIN_RELATIVE_GAP = 0.15
"""A factor's values are drawn to scale unless two would be closer than this fraction of the mean gap."""
_BETA_LABEL_GID = "beta"
_LINE_SPACING = 1.2
_MAX_NARROW_INCHES = 3.5  # Axes up to this width get their legend below them instead of beside them.


class Curve(NamedTuple):
    """One mechanism's rows of a summary, with the x position of each row."""

    label: str
    style: LineStyle
    rows: pd.DataFrame
    x: pd.Series


def list_curves(task: xr.Dataset, table: pd.DataFrame, x: pd.Series) -> list[Curve]:
    """Return a curve for each mechanism in `table`, a summary of `task` whose rows lie at positions `x`."""
    styles, names = assign_mechanism_styles(task), table["attention"].to_numpy()
    return [Curve(name, styles[name], table[names == name], x[names == name]) for name in pd.unique(names)]


def format_layer(layer: str, depth: float) -> str:
    """Return the tick label of a layer: its depth or, for a set of layers (whose depth is NaN), its name."""
    return escape_text(layer.replace("+", "\n+ "), 12) if np.isnan(depth) else f"{depth:g}"


def set_layer_ticks(ax: Axes, depths: Mapping[str, float], label: str = "Attended layer") -> dict[str, float]:
    """Put the layers of `depths` (name to depth) on an x axis titled `label`, sets last; return x by name."""
    positions = {layer: depth for layer, depth in depths.items() if not np.isnan(depth)}
    layer_sets = [layer for layer in depths if layer not in positions]
    first, last = min(positions.values(), default=0), max(positions.values(), default=0)
    set_spacing, font_size = max((last - first) / 4, 1), get_rc_setting("xtick.labelsize", "small")
    max_ticks = min(_MAX_LAYER_TICKS, estimate_line_length(get_width_inches(ax), font_size) // 3)
    stride = len(positions) // max(2, max_ticks - 4 if layer_sets else max_ticks) + 1
    ticks = sorted(positions, key=positions.__getitem__)[::stride] + layer_sets
    positions |= {layer: last + set_spacing * number for number, layer in enumerate(layer_sets, 1)}

    labels = [format_layer(layer, depths[layer]) for layer in ticks]
    ax.set_xticks([positions[layer] for layer in ticks], labels, fontsize=font_size)
    if len(layer_sets) > 1:
        for text in ax.get_xticklabels()[-len(layer_sets) :]:
            text.set_rotation(90)
    margin = set_spacing * 0.5 if layer_sets else 0.6
    ax.set(xlim=(min(positions.values()) - 0.6, max(positions.values()) + margin), xlabel=label)
    return {layer: positions[layer] for layer in depths}


def set_factor_ticks(ax: Axes, columns: Iterable[pd.Series]) -> pd.Series:
    """Put a tick at each distinct value in `columns`, one factor's values per result; return x by value.

    Numbers are sorted, and text keeps its order. Values that cannot be drawn to scale, such as infinity, NaN
    or a series over several decades, are spaced evenly.
    """
    values = pd.Index(pd.concat(columns).unique())
    if values.dtype.kind in "iuf":
        values = values.sort_values()
        numbers = values.to_numpy(float)
        if np.isfinite(numbers).all() and (gaps := np.diff(numbers)).min() >= _MIN_RELATIVE_GAP * gaps.mean():
            ax.set_xticks(numbers)
            return pd.Series(numbers, values)
    labels = [_format_tick(value, "g") for value in values]
    if len(set(labels)) < len(labels):
        labels = [_format_tick(value, "") for value in values]
    ax.set_xticks(range(len(values)), labels)
    return pd.Series(np.arange(len(values)), values)


def _format_tick(value: Any, number_format: str) -> str:
    """Format a factor's `value` as a tick label; a float with the spec `number_format`, and signs − and ∞."""
    if isinstance(value, float):
        return format(value, number_format).replace("inf", "∞").replace("-", "−").replace("nan", "NaN")
    return escape_text(value)


def locate_rows(rows: pd.DataFrame, factor: str, positions: pd.Series) -> pd.DataFrame:
    """Return summary `rows` with column `factor` mapped to x by `positions` (x by value), sorted by x."""
    located = rows.copy()
    located[factor] = positions.reindex(rows[factor]).to_numpy()
    return located.sort_values(factor, kind="stable")


def compute_offsets(count: int, width: float = 0.6, max_spacing: float = math.inf) -> np.ndarray:
    """Return `count` marker offsets centred on 0, spaced by `width / count` but at most by `max_spacing`."""
    return (np.arange(count) - (count - 1) / 2) * min(max_spacing, width / count)


def draw_estimates(ax: Axes, x: Any, estimates: Estimates, label: str, style: LineStyle) -> Line2D:
    """Draw a line through the estimates, with a vertical bar for each interval, and return the line."""
    ax.vlines(x, estimates.low, estimates.high, color=style["color"], linewidth=1, alpha=0.6)
    return ax.plot(x, estimates.value, label=escape_text(label), **style)[0]


def draw_layer_curve(ax: Axes, curve: Curve, estimates: Estimates, offset: float) -> None:
    """Draw `estimates`, one per layer of `curve`, shifted by `offset` in x. Sets of layers are not joined."""
    order = np.argsort(curve.x.to_numpy())
    x, y, low, high = (np.asarray(column)[order] for column in (curve.x + offset, *estimates))
    is_single = curve.rows["depth"].notna().to_numpy()[order]
    line = draw_estimates(ax, x, Estimates(y, low, high), curve.label, curve.style)
    line.set_data(x[is_single], y[is_single])
    ax.plot(x[~is_single], y[~is_single], **curve.style)[0].set_linestyle("none")


def draw_factor_curves(ax: Axes, curves: Sequence[Curve], measure: str, own_baselines: bool) -> None:
    """Draw `measure` for each of `curves`, with its βs and, if `own_baselines`, its dashed baseline."""
    for label, style, rows, x in curves:
        # The summary has no interval of the AUC itself.
        estimates = add_gain_interval(rows, measure) if measure == "auc" else get_estimates(rows, measure)
        draw_estimates(ax, x, estimates, label, style)
        if own_baselines:
            ax.plot(x, rows[MEASURES[measure].baseline], "--", color=style["color"], linewidth=0.9)
    if own_baselines:
        ax.plot([], [], "--", color=BLACK, linewidth=0.9, label=Reference.BASELINE)
    draw_beta_labels(ax, curves)


def draw_beta_labels(ax: Axes, curves: Sequence[Curve]) -> None:
    """Write a row of βs for each curve below the x label. If the halves chose different βs, both appear."""
    ticks, colors = ax.get_xticks(), [curve.style["color"] for curve in curves]
    font_size = get_rc_setting("xtick.labelsize", "small")
    characters_per_tick = estimate_line_length(get_width_inches(ax), font_size) / len(ticks)
    separator = "/" if characters_per_tick >= 11 else "\n"
    ticks = ticks[:: -math.ceil(5 / characters_per_tick)]
    line_height = FontProperties(size=font_size).get_size_in_points() * _LINE_SPACING
    annotate = partial(ax.annotate, textcoords="offset points", annotation_clip=False, gid=_BETA_LABEL_GID)
    offset, x_label = line_height / 3, ax.xaxis.label
    for curve, color in zip(curves, colors, strict=True):
        write = partial(annotate, va="top", fontsize=font_size, linespacing=_LINE_SPACING, color=color)
        # A control has the colour of its mechanism, so its row needs a name.
        name = curve.rows["attention"].iloc[0].rpartition(":")[2] if colors.count(color) > 1 else ""
        heading, line_count = escape_text(f"{name} β".strip()), 1
        write(heading, (0, 0), (-4, -offset), xycoords=("axes fraction", x_label), ha="right")
        for x, betas in zip(curve.x, curve.rows[BETA_COLUMNS].to_numpy(), strict=True):
            if np.isclose(x, ticks).any():
                label = separator.join(dict.fromkeys(f"{beta:.3g}" for beta in betas))
                write(label, (x, 0), (0, -offset), xycoords=("data", x_label), ha="center")
                line_count = max(line_count, len(label.splitlines()))
        offset += line_height * (line_count + 0.2)


def get_legend_style() -> dict[str, Any]:
    """Return the keyword arguments that every legend shares."""
    return {"frameon": False, "fontsize": get_rc_setting("legend.fontsize", "small")}


def add_legend(ax: Axes, below: bool = False) -> None:
    """Add a legend outside the axes: on their right or, if they are narrow or `below` is set, below them."""
    if not below and get_width_inches(ax) > _MAX_NARROW_INCHES:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), **get_legend_style())
        return
    beta_labels = [text for text in ax.texts if text.get_gid() == _BETA_LABEL_GID]
    beta_extents = [2.4 * float(text.get_fontsize()) - text.get_position()[1] for text in beta_labels]
    offset_points = 3.8 * matplotlib.rcParams["font.size"] + max(beta_extents, default=0)
    transform = ax.transAxes + ScaledTranslation(0, -offset_points / 72, ax.figure.dpi_scale_trans)
    options = _fit_legend(ax.get_legend_handles_labels()[1], get_width_inches(ax))
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=transform, **options)


def merge_legends(*axes: Axes) -> None:
    """Replace the legends of `axes` with one at the bottom of their figure. Reference levels come last."""
    handles = {str(line.get_label()): line for ax in axes for line in ax.get_legend_handles_labels()[0]}
    for legend in filter(None, (ax.get_legend() for ax in axes)):
        legend.remove()
    if handles:
        labels, figure = sorted(handles, key=lambda label: label in Reference), axes[0].figure
        options = _fit_legend(labels, get_width_inches(figure)) | {"handlelength": 2.5}
        figure.legend([handles[label] for label in labels], labels, loc="outside lower center", **options)


def _fit_legend(labels: Iterable[str], inches: float) -> dict[str, Any]:
    """Return `legend` keyword arguments, with as many columns of the longest `labels` as fit in `inches`."""
    options = get_legend_style()
    lengths = np.cumsum(sorted((10 + len(label) for label in labels), reverse=True))  # a handle takes 10
    column_count = np.sum(lengths <= estimate_line_length(inches, options["fontsize"]))
    return options | {"ncols": max(1, int(column_count))}
