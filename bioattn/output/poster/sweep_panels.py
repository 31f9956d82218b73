"""The panels of sweeps. The content of a result selects its panels, and its file name does not."""

from collections.abc import Iterator, Mapping
from functools import partial

import pandas as pd
import xarray as xr

from bioattn import plots
from bioattn.analysis import conditions
from bioattn.analysis.curves import measure_by_beta
from bioattn.analysis.results import find_multiplicative_mechanisms, find_swept_layer, find_task, is_yes_no
from bioattn.analysis.schema import Training
from bioattn.analysis.summary import summarize
from bioattn.output.poster.panel import DrawFunction, Panel, bind_plot, get_priority, is_trained
from bioattn.plots.conditions import draw_listener_accuracies
from bioattn.plots.gain import INTERVAL_NOTE, MAX_CURVES

_ACCURACY_NOTE = "In panels by condition or by way of listening, intervals are of the accuracy itself (95%)."
_AUC_NOTE = "Against parameters, bars are paired 95% intervals, and β is chosen for AUC on other trials."
_TRAINING_LABELS = {
    Training.FROZEN: "frozen",
    Training.JOINT: "trained together",
    Training.JOINT_OTHER_SPEAKERS: "new voices",
}


def iter_sweep_panels(tasks: Mapping[str, xr.Dataset]) -> Iterator[Panel]:
    """Yield the panels of `tasks` (datasets by panel name), then one that compares the audio readouts."""
    listener_tables = []
    for name, dataset in tasks.items():
        task = find_task(dataset)
        table = summarize(task)
        iter_panels = _iter_condition_panels if conditions.list_varied_factors(task) else _iter_layer_panels
        yield from iter_panels(name, task, table)
        if _is_audio_readout(task) and is_trained(task.attrs) and not conditions.get_factor_labels(task):
            listener_tables.append(_select_listener_rows(task, table))
    if listener_tables and len(rows := pd.concat(listener_tables).drop_duplicates(["data", "way"])):
        rows = rows[rows["data"] == rows["data"].mode()[0]].sort_values("accuracy")
        rows = pd.concat([rows[rows["training"] == training] for training in Training])
        draw = bind_plot(draw_listener_accuracies, rows)
        yield Panel("ways-to-listen", rows, draw, notes=(_ACCURACY_NOTE,))


def _iter_layer_panels(name: str, task: xr.Dataset, table: pd.DataFrame) -> Iterator[Panel]:
    """Yield the panels of a single-condition `task`, with the name prefix `name`. `table` is its summary."""
    mechanisms, layer = find_multiplicative_mechanisms(task), find_swept_layer(task)
    is_tuning_only = task.sizes["attention"] == 1 and "tuning" in mechanisms
    has_modules = "validation" in task and bool((task["attention_kind"] == "module").any())
    make_panel, bind_summary = partial(_make_panel, name, task), partial(bind_plot, table=table)
    overview = plots.gain_by_mechanism if task.sizes["attention"] > MAX_CURVES else plots.accuracy_by_layer
    yield make_panel("", table, bind_summary(overview, task), INTERVAL_NOTE)
    if 1 < task.sizes["attention"] <= MAX_CURVES:
        yield make_panel("-mechanisms", table, bind_summary(plots.gain_by_mechanism, task), INTERVAL_NOTE)
    if _is_audio_readout(task) and {"tuning", "learned-freq"} <= mechanisms.keys():
        yield make_panel("-factorial", table, bind_summary(plots.factorial_study, task))
    if is_tuning_only and len(table) > 3:
        notes = [] if task["swept"].all() else ["Grey cells were not swept."]
        yield make_panel("-strength", _tabulate_by_beta(task), bind_plot(plots.layer_beta_map, task), *notes)
    if has_modules:
        curves = task["validation"].sel(layer=layer).to_dataframe().dropna(subset="validation").reset_index()
        yield make_panel("-fits", curves, bind_plot(plots.fit_curves, task))
    if not is_yes_no(task):
        return
    yield make_panel("-auc", table, bind_summary(overview, task, "auc"), INTERVAL_NOTE)
    if has_modules:
        draw = bind_summary(plots.auc_against_parameters, task)
        yield make_panel("-parameters", table[table["layer"] == layer], draw, _AUC_NOTE)
    elif is_tuning_only:
        draw = bind_plot(plots.roc_path, task)
        yield make_panel("-roc", _tabulate_by_beta(task, mechanisms["tuning"]), draw)
    elif {"tuning", "spatial"} <= mechanisms.keys():
        for source in ("tuning", "spatial"):
            draw = bind_plot(plots.dprime_and_criterion, task, mechanisms[source])
            yield make_panel(f"-{source}-dprime", _tabulate_by_beta(task, mechanisms[source]), draw)


def _iter_condition_panels(name: str, task: xr.Dataset, table: pd.DataFrame) -> Iterator[Panel]:
    """Yield panels prefixed `name` from the summary `table`: the first varied factor on x, others fixed."""
    varied = conditions.list_varied_factors(task)
    for others, subset in conditions.split_conditions(task, excluded_factors=varied[:1]):
        rows = conditions.select_condition_rows(table, others | {"layer": find_swept_layer(task)})
        stem = name + "".join(f"-{factor}-{value}" for factor, value in others.items() if factor in varied)
        bind_measure = partial(bind_plot, plots.accuracy_by_condition, subset, table=rows)
        yield _make_panel(stem, task, "", rows, bind_measure(measure="accuracy"), _ACCURACY_NOTE)
        if is_yes_no(task):
            yield _make_panel(stem, task, "-auc", rows, bind_measure(measure="auc"), INTERVAL_NOTE)


def _make_panel(
    name: str, task: xr.Dataset, suffix: str, table: pd.DataFrame, draw: DrawFunction, *notes: str
) -> Panel:
    """Return the panel `name + suffix` (the main one if no suffix), with footnotes `notes` and the task's."""
    task_notes = (f"{task.attrs['data']}: {line}" for line in task.attrs.get("notes", "").splitlines())
    return Panel(name + suffix, table, draw, (*get_priority(task.attrs), not suffix), (*notes, *task_notes))


def _tabulate_by_beta(task: xr.Dataset, attention: str | None = None) -> pd.DataFrame:
    """Tabulate every measure at every β, for `attention` at its deepest layer or else for the whole task."""
    if attention:
        task = task.sel(attention=[attention], layer=[find_swept_layer(task.sel(attention=[attention]))])
    return measure_by_beta(task).to_dataframe().dropna(subset="accuracy").reset_index()


def _is_audio_readout(task: xr.Dataset) -> bool:
    """Return whether `task` is an audio task with choices, as opposed to yes-or-no answers."""
    return task.attrs["modality"] == "audio" and not is_yes_no(task)


def _select_listener_rows(task: xr.Dataset, table: pd.DataFrame) -> pd.DataFrame:
    """Return the summary `table`'s all-layer rows, less controls and `uncentred`, adding the label `way`."""
    is_included = (task["attention_control"] == "") & ~task["attention_source"].str.contains("uncentred")
    names, training = task["attention"][is_included].values, task.attrs["training"]
    rows = table[(table["layer"] == "together") & table["attention"].isin(names)]
    return rows.assign(training=training, way=rows["attention"] + f", {_TRAINING_LABELS[training]}")
