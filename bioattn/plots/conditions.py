"""Plots that compare conditions, and the figures of the cocktail-party study."""

from itertools import starmap

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.patches import Rectangle

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn._core.validation import as_list
from bioattn.analysis import results
from bioattn.analysis.conditions import get_factor_labels, get_trial_conditions, list_varied_factors
from bioattn.analysis.results import Layer, Result
from bioattn.attention.tuning import compute_gain
from bioattn.plots import comparison, elements, summary_rows
from bioattn.plots.captions import describe_data, describe_seeds, describe_trials, format_beta_range
from bioattn.plots.comparison import Results, is_result_collection
from bioattn.plots.figure import PaperFigure, escape_text, prepare_axes, set_title
from bioattn.plots.style import BLACK, Reference, get_mechanism_style

_SPEAKER_COLORS = ("#B2182B", "#2166AC")


def accuracy_by_condition(
    result: Result | Results,
    layer: Layer | None = None,
    *,
    measure: str = "accuracy",
    task: str | None = None,
    table: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw accuracy or AUC against the one factor that varies, such as the level or the set size.

    Where several factors vary, fix the others with `select_condition`.

    Args:
        result: A sweep's result, or one task of it. Or several, as a list or a dict by name. Two that had the
            same trials get their paired test.
        layer: A layer's name or depth. By default, the deepest.
        measure: "accuracy" (the default) or, for a yes-or-no task, "auc".
        task: The name of a task. By default, the first with choices; for AUC, or if there is none, the first
            yes-or-no task.
        table: The result's `summarize` if you already have it, or the rows to draw. By default, computed.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=6, levels=[-6, 0], **small)
        >>> accuracy_by_condition(result).get_xticks().tolist()
        [-6.0, 0.0]
    """
    labelled = comparison.label_results(result, table) if is_result_collection(result) else {"": result}
    tasks = comparison.select_shared_task(labelled, task, measure, prefer_choices=True)
    varied = list(dict.fromkeys(name for data in tasks.values() for name in list_varied_factors(data)))
    if len(varied) != 1:
        remedy = f"; choose a value with select_condition(result, {varied[-1]}=...)" if varied else ""
        raise InputError(f"this plot needs one factor to vary, not {' and '.join(varied) or 'none'}{remedy}")
    (factor,), first = varied, next(iter(tasks.values()))
    if missing := [label for label, data in tasks.items() if factor not in get_factor_labels(data)]:
        raise InputError(f"{missing[0]} has no factor {factor}")

    ax = prepare_axes(ax)
    positions = elements.set_factor_ticks(ax, (get_trial_conditions(data)[factor] for data in tasks.values()))
    if is_result_collection(result):
        comparison.draw_by_factor(ax, tasks, measure, factor, positions, layer)
    else:
        layer = results.find_swept_layer(first, layer)
        rows = summary_rows.select_rows(first.sel(layer=[layer]), table, by_condition=True)
        _draw_task_by_factor(ax, first, elements.locate_rows(rows, factor, positions), measure, factor)
        layer_name = "all layers" if layer == "together" else layer
        set_title(ax, f"{first.attrs['question']}, attending at {layer_name}", describe_trials(first))
    ax.set(xlabel=escape_text(get_factor_labels(first)[factor]), ylim=(0, 1.08 if len(tasks) > 1 else 1.02))
    ax.set_ylabel("AUC" if measure == "auc" else "Accuracy")
    ax.margins(x=0.1)
    elements.add_legend(ax)
    return ax


def _draw_task_by_factor(ax: Axes, task: xr.Dataset, table: pd.DataFrame, measure: str, factor: str) -> None:
    """Draw `measure` per mechanism, and reference levels, from a summary `table` whose `factor` holds x."""
    curves = elements.list_curves(task, table, table[factor])
    baseline = summary_rows.MEASURES[measure].baseline
    is_baseline_shared = (table.groupby(factor)[baseline].nunique() <= 1).all()
    elements.draw_factor_curves(ax, curves, measure, own_baselines=not is_baseline_shared)
    levels, columns = table.drop_duplicates(factor), {Reference.BASELINE: baseline}
    if is_baseline_shared:
        if measure == "accuracy":
            columns[Reference.THRESHOLD_ONLY] = "threshold_only"
            columns[Reference.DISTRACTOR_ERRORS] = "distractor_errors_baseline"
            _, low, high = summary_rows.get_estimates(levels, baseline)
            ax.fill_between(levels[factor], low, high, color=BLACK, alpha=0.1, linewidth=0)
        for reference, column in columns.items():
            if column in levels and levels[column].notna().any():
                ax.plot(levels[factor], levels[column], **reference.style)
    ax.axhline(0.5 if measure == "auc" else levels["chance"].iloc[0], **Reference.CHANCE.style)


def factorial_study(
    result: Result, *, task: str | None = None, table: pd.DataFrame | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a table of the gain in points, ± its 95% interval, and β, for each mechanism and layer.

    Tuning by channel at one layer, which is Song and Lindsay's condition, is boxed.

    Args:
        result: A sweep's result, or one task of it.
        task: The name of a task. By default, the first with choices or, failing that, the first of all.
        table: The result's `summarize` if you already have it, or the rows to draw. By default, computed.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    import seaborn  # imports pyplot, which no other plot needs

    data = results.find_task(result, task, prefer_choices=True)
    table = summary_rows.select_rows(data, table)
    order = {"index": table["attention"].unique(), "columns": table["layer"].unique()}
    points = 100 * table.pivot(index="attention", columns="layer", values=["gain", "gain_high"])
    gains, high = points["gain"].reindex(**order), points["gain_high"].reindex(**order)
    margins = (high - gains).clip(lower=1).map("±{:.0f}".format)
    labels = gains.map("{:+.0f}".format).replace({"-0": "0", "+0": "0"}) + margins
    betas = table.groupby(["attention", "layer"]).apply(format_beta_range).unstack().reindex(**order)
    labels = (labels + "\nβ " + betas.replace("–", "–\n", regex=True)).where(high.notna(), "at\nchance")
    gains = gains.mask(high.isna() & gains.notna(), 0)
    depths = results.get_layer_depths(data.sel(layer=list(gains)))

    ax, limit = prepare_axes(ax, 6.0, 4.4), max(gains.abs().max().max(), 1)
    style = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "cbar": False, "linewidths": 0.5}
    seaborn.heatmap(gains, annot=labels, fmt="", annot_kws={"size": "x-small"}, ax=ax, **style)
    ax.set_xticklabels(starmap(elements.format_layer, depths.items()), rotation=0, fontsize="small")
    ax.set_yticklabels(map(escape_text, gains.index), rotation=0, fontsize="small")
    ax.set(xlabel="Attended layer", ylabel="")
    tuning = results.find_multiplicative_mechanisms(data).get("tuning")
    if tuning in gains.index and (layer_count := np.isfinite(list(depths.values())).sum()):
        box = Rectangle((0, list(gains.index).index(tuning)), layer_count, 1, fill=False, clip_on=False)
        ax.add_patch(box).set(edgecolor=BLACK, linewidth=1.5)
    levels = summary_rows.get_reference_levels(table, "accuracy")
    baseline = levels.get(Reference.BASELINE)
    origin = "each one's own baseline" if baseline is None else f"{baseline:.0%}"
    heading = f"{data.attrs['question']}: points over {origin}"
    if baseline is not None and Reference.THRESHOLD_ONLY in levels and not data["at_chance"].any():
        threshold_gain = 100 * (levels[Reference.THRESHOLD_ONLY] - baseline)
        heading += f"\nThreshold alone {threshold_gain:+.0f}; AUC gains up to {table['auc_gain'].max():+.3f}"
    set_title(ax, heading, describe_trials(data))
    return ax


def gain_pattern(
    tuning: xr.Dataset,
    voices: xr.Dataset,
    speakers: tuple[str, str],
    layer: Layer = 1,
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Draw gains over frequency for two speakers, beside their spectra and pitch.

    Each gain is the mean over the layer's maps of 1 + f.

    Args:
        tuning: From `compute_tuning`, with a source that varies over frequency, such as "learned-freq".
        voices: From `describe_voices`.
        speakers: The names of the two speakers.
        layer: A layer's name or depth. The default is 1.
        figure: The figure or subfigure to draw in. By default, a new one.

    Returns:
        The figure.
    """
    if not isinstance(tuning, xr.Dataset) or not isinstance(voices, xr.Dataset):
        raise InputError("tuning= and voices= take the results of compute_tuning and describe_voices")
    if len(as_list(speakers)) != 2:
        raise InputError(f"speakers= takes a pair of speakers; got {speakers!r}")
    layer = results.find_layer({str(name): f.attrs["depth"] for name, f in tuning.data_vars.items()}, layer)
    if f"{layer}_freq" not in tuning.dims:
        raise InputError("the gains in tuning= do not vary over frequency; use a source such as learned-freq")
    for speaker in set(speakers) - set(tuning["category"].values):
        raise make_unknown_choice_error("speaker", speaker, tuning["category"].values)
    hertz, bands = voices["hertz"].values, np.arange(voices.sizes["hertz"])

    figure = figure or PaperFigure(6.0, 4.2)
    left, right = map(prepare_axes, figure.subplots(1, 2, sharey=True))
    right.axvline(1, **Reference.BASELINE.style)
    for speaker, color in zip(speakers, _SPEAKER_COLORS, strict=True):
        voice = voices.sel(category=speaker)
        gains = compute_gain(tuning[layer].sel(category=speaker).values, 1)
        low, median, high = np.interp(voice["pitch"].values, hertz, bands)
        label = escape_text(f"{speaker}: {voice['pitch'].values[1]:.0f} Hz", 24)
        left.plot(voice["spectrum"], bands, color=color, linewidth=1.3, label=label)
        row_centers = (np.arange(gains.shape[1]) + 0.5) * len(bands) / gains.shape[1] - 0.5
        right.plot(gains.mean(0), row_centers, color=color, linewidth=1.3)
        for ax in (left, right):
            ax.axhspan(low, high, color=color, alpha=0.15, linewidth=0)
            ax.axhline(median, color=color, linewidth=0.7, linestyle=":")
    ticks = [tick for tick in (100, 250, 500, 1000, 2000, 4000) if tick < hertz[-1]]
    left.set_yticks(np.interp(ticks, hertz, bands), map(str, ticks))
    left.set(xlabel="Mean level (dB)", ylabel="Frequency (Hz, mel scale)", ylim=(0, len(bands) - 1))
    left.legend(title="Median pitch", **elements.get_legend_style(), title_fontsize="x-small", handlelength=1)
    right.set(xlabel=f"Mean gain, {escape_text(layer)}")
    set_title(left, "Two voices", f"{describe_data(voices.attrs)}\nn = {voices.attrs['clips']} clips each")
    set_title(right, "Their gains", f"{tuning.attrs['source']}\nPitch is shaded")
    return figure


def draw_listener_accuracies(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot accuracy, its interval and baseline per row of a sweep summary; column `way` has the y labels."""
    ax, first, table = prepare_axes(ax), table.iloc[0], summary_rows.mask_chance_intervals(table)
    for y, (_, row) in enumerate(table.iterrows()):
        style = get_mechanism_style(row["attention"])
        ax.hlines(y, row["accuracy_low"], row["accuracy_high"], color=style["color"], linewidth=1)
        ax.plot(row["accuracy"], y, **style)
    ax.plot(table["baseline"], range(len(table)), "|", color=BLACK, markersize=9, label=Reference.BASELINE)
    ax.axvline(first["chance"], **Reference.CHANCE.style)
    labels = table["way"].mask(table["accuracy_low"].isna(), table["way"] + " (at chance)")
    ax.set_yticks(range(len(table)), map(escape_text, labels), fontsize="small")
    ax.set(xlim=(0, 1.02), ylim=(len(table) - 0.5, -0.5), xlabel="Accuracy")
    sample_size = f"n = {first['n_trials']:,} trials{describe_seeds(table['n_seeds'])}"
    set_title(ax, "Readout, all layers", f"{describe_data(first.to_dict())}\n{sample_size}")
    return ax
