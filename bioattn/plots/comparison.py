"""Draw several results on shared axes, with the paired tests between them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeIs

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from bioattn._core.errors import InputError
from bioattn.analysis import results
from bioattn.analysis.conditions import describe_condition
from bioattn.analysis.confidence_intervals import adjust_holm
from bioattn.analysis.inference import compare
from bioattn.analysis.pairing import align_trials
from bioattn.analysis.results import Layer, Result
from bioattn.plots import elements
from bioattn.plots.captions import describe_data, get_question
from bioattn.plots.elements import Curve
from bioattn.plots.figure import prepare_axes, set_title
from bioattn.plots.style import BLACK, PALETTE, Reference
from bioattn.plots.summary_rows import MEASURES, get_estimates, select_rows, select_task

Results = Mapping[str, Result] | Sequence[Result]
Tasks = dict[str, xr.Dataset]  # one task of each result, by the result's label
_ALPHA, _STAR_CAPTION = 0.05, "Stars: paired p < 0.05 (Holm)"


class _Pair(NamedTuple):
    """One mechanism in each of two results that had the same trials."""

    label: str
    first: xr.Dataset
    second: xr.Dataset
    attention: str | None = None

    def find_deepest_layers(self) -> tuple[str, ...]:
        """Return the deepest layer at which the mechanism was swept, in each of the two results."""
        return tuple(
            results.find_layer(results.get_swept_depths(task, results.find_attention(task, self.attention)))
            for task in (self.first, self.second)
        )

    def compare(self, measure: str, **options: Any) -> pd.DataFrame:
        """Return the table of `inference.compare` for `measure`, first minus second, passing it `options`."""
        return compare(self.first, self.second, attention=self.attention, measure=measure, **options)


def is_result_collection(value: Result | Results) -> TypeIs[Results]:
    """Return whether `value` is a collection of results. A single result is a Mapping, but not a dict."""
    return isinstance(value, dict | list | tuple)


def label_results(collection: Results, table: pd.DataFrame | None) -> dict[str, Result]:
    """Return results by label: dict key, or else a unique model, data or index. Rejects a summary `table`."""
    if not collection:
        raise InputError("result= needs at least one result; got an empty collection")
    if table is not None:
        raise InputError("table= can be used only with a single result, not with a list or dict of results")
    if isinstance(collection, Mapping):
        return {str(label): result for label, result in collection.items()}
    for attribute in ("model", "data"):
        labels = [str(results.find_task(result).attrs.get(attribute)) for result in collection]
        if len(set(labels)) == len(labels):
            return dict(zip(labels, collection, strict=True))
    return {f"result {number}": result for number, result in enumerate(collection, 1)}


def select_shared_task(
    labelled: Mapping[str, Result], task: str | None, measure: str, prefer_choices: bool = False
) -> Tasks:
    """Map each label in `labelled` to its result's dataset for the task `select_task` finds in the first."""
    name = select_task(next(iter(labelled.values())), task, measure, prefer_choices).attrs["task"]
    return {label: select_task(result, name, measure) for label, result in labelled.items()}


def compare_layers(tasks_by_condition: Sequence[Tasks], measure: str) -> list[pd.DataFrame | None]:
    """Return each condition's `compare` table of `measure` by layer, Holm-corrected over all conditions.

    A condition has None unless it holds exactly one pair of curves, over the same depths.
    """
    tables = {}
    for index, tasks in enumerate(tasks_by_condition):
        pairs, _ = _find_pairs(tasks)
        if len(pairs) == 1 and len(tasks) == 2:
            first, second = (np.sort(task["depth"].values) for task in tasks.values())
            if np.array_equal(first, second, equal_nan=True):
                tables[index] = pairs[0].compare(measure)
    adjusted = dict(zip(tables, _adjust_p_values(list(tables.values())), strict=True))
    return [adjusted.get(index) for index in range(len(tasks_by_condition))]


def _adjust_p_values(tables: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return tables from `compare` with `difference_p_holm` corrected over the rows of all of them."""
    adjusted = iter(adjust_holm(np.concatenate([[], *(table["difference_p"] for table in tables)])))
    return [table.assign(difference_p_holm=list(islice(adjusted, len(table)))) for table in tables]


def draw_by_layer(tasks: Tasks, layer_tests: pd.DataFrame | None, measure: str, *, ax: Axes) -> Axes:
    """Draw each result's gain in `measure` by layer, starred by `layer_tests` from `compare_layers`."""
    ax, columns = prepare_axes(ax), MEASURES[measure]
    tables = {label: select_rows(task, None).astype({"depth": float}) for label, task in tasks.items()}
    for rows in tables.values():  # networks name their layers differently, so single layers align by depth
        rows["_key"] = rows["layer"].where(rows["depth"].isna(), rows["depth"].map("{:g}".format))
    all_rows = pd.concat(tables.values())
    positions = elements.set_layer_ticks(ax, dict(zip(all_rows["_key"], all_rows["depth"], strict=True)))
    curves = [curve._replace(x=curve.x.map(positions)) for curve in _iter_curves(tasks, tables, "_key")]
    for curve, offset in zip(curves, elements.compute_offsets(len(curves), max_spacing=0.12), strict=True):
        labelled = curve._replace(label=f"{curve.label} (from {curve.rows[columns.baseline].iloc[0]:.2f})")
        elements.draw_layer_curve(ax, labelled, get_estimates(curve.rows, columns.gain), offset)
    elements.draw_beta_labels(ax, curves)
    ax.axhline(0, **Reference.BASELINE.style)
    ax.set_ylabel(f"Gain in {columns.label}")

    pairs, caption = _find_pairs(tasks)
    tests = _adjust_p_values([pair.compare(measure, layer=pair.find_deepest_layers()) for pair in pairs])
    for pair, table in zip(pairs, tests, strict=True):
        (row,) = table.itertuples()
        interval = f"{row.difference:+.3f} [{row.difference_low:+.3f}, {row.difference_high:+.3f}]"
        p_value = f"p = {row.difference_p_holm:.2g}{' (Holm)' * (len(pairs) > 1)}"
        outcome = "at chance" if row.at_chance else f"{interval}, {p_value}"
        layers = " and ".join(dict.fromkeys(pair.find_deepest_layers()))
        caption.append(f"{pair.label} at {layers}:\n{outcome}")
    if layer_tests is not None:
        x_by_layer = curves[0].x.set_axis(curves[0].rows["layer"])
        _draw_stars(ax, layer_tests["first_layer"][layer_tests["difference_p_holm"] < _ALPHA].map(x_by_layer))
        caption.append(_STAR_CAPTION)
    _set_comparison_title(ax, tasks, columns.heading, caption)
    return ax


def draw_by_factor(
    ax: Axes, tasks: Tasks, measure: str, factor: str, positions: pd.Series, layer: Layer | None
) -> None:
    """Draw and test each result's `measure` at `layer` along `factor`. `positions` maps its values to x."""
    layers = {label: results.find_swept_layer(task, layer) for label, task in tasks.items()}
    tasks = {label: task.sel(layer=[layers[label]]) for label, task in tasks.items()}
    tables = {label: select_rows(task, None, by_condition=True) for label, task in tasks.items()}
    tables = {label: elements.locate_rows(rows, factor, positions) for label, rows in tables.items()}
    elements.draw_factor_curves(ax, list(_iter_curves(tasks, tables, factor)), measure, own_baselines=True)

    pairs, caption = _find_pairs(tasks)
    tests = [pair.compare(measure, layer=pair.find_deepest_layers(), gains=False) for pair in pairs]
    for pair, table in zip(pairs, _adjust_p_values(tests), strict=True):
        significant = table[table["difference_p_holm"] < _ALPHA]
        if len(pairs) == 1 and len(tasks) == 2:
            _draw_stars(ax, elements.locate_rows(significant, factor, positions)[factor])
            caption.append(_STAR_CAPTION)
        else:
            values = ", ".join(map(str, significant[factor])) or "none"
            caption.append(f"{pair.label} has paired p < 0.05 (Holm) at {values}")
    layer_names = dict.fromkeys("all layers" if name == "together" else name for name in layers.values())
    _set_comparison_title(ax, tasks, f"attending at {' and '.join(layer_names)}", caption)


def _find_pairs(tasks: Tasks) -> tuple[list[_Pair], list[str]]:
    """Return (pairs, notes): the first result with each other by mechanism, and notes on unpairable ones."""
    (label, first), *others = tasks.items()
    pairs, notes = [], []
    for other_label, second in others:
        try:
            align_trials(first, second)
        except InputError:
            notes.append(f"{label} and {other_label} had different trials or seeds: no paired test")
            continue
        if first.sizes["attention"] == second.sizes["attention"] == 1:
            pairs.append(_Pair(f"{label} − {other_label}", first, second))
        else:
            shared = first.indexes["attention"].intersection(second.indexes["attention"], sort=False)
            pairs += [_Pair(f"{label} − {other_label}, {name},", first, second, name) for name in shared]
    return pairs, notes


def _iter_curves(tasks: Tasks, tables: Mapping[str, pd.DataFrame], x_column: str) -> Iterator[Curve]:
    """Yield a curve per result (colour) and mechanism (marker), from `tables`: summaries by result label."""
    mechanisms = list(dict.fromkeys(name for table in tables.values() for name in table["attention"]))
    colors = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", PALETTE)
    markers = dict(zip(mechanisms, cycle("os^DvPX")))
    for (result_label, table), color in zip(tables.items(), cycle(colors)):
        for name, style, rows, x in elements.list_curves(tasks[result_label], table, table[x_column]):
            label = f"{result_label}: {name}" if len(mechanisms) > 1 else result_label
            label += ", at chance" if rows["at_chance"].any() else ""
            yield Curve(label, style | {"color": color, "marker": markers[name]}, rows, x)


def _draw_stars(ax: Axes, x: pd.Series) -> None:
    """Mark the positions `x` with significance stars along the top of the axes."""
    ax.plot(x, [0.97] * len(x), "*", color=BLACK, transform=ax.get_xaxis_transform())
    ax.margins(y=0.12)


def _set_comparison_title(ax: Axes, tasks: Tasks, subject: str, caption: list[str]) -> None:
    """Set the title: the task's question and `subject`, the data and conditions, then the `caption` lines."""
    data_names = " and ".join(dict.fromkeys(describe_data(task.attrs) for task in tasks.values()))
    conditions = dict.fromkeys(line for task in tasks.values() for line in describe_condition(task))
    heading = f"{get_question(next(iter(tasks.values())))}: {subject}"
    set_title(ax, heading, "\n".join([", ".join([data_names, *conditions]), *caption]))
