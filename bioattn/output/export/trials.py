"""Convert a sweep's result to a tidy table, with a row for each trial, mechanism, layer, β and seed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bioattn._core.errors import InputError
from bioattn.analysis.cell import Cell, iter_cells
from bioattn.analysis.conditions import Condition, split_conditions
from bioattn.analysis.results import Result, index_valid_trials, is_yes_no, split_tasks
from bioattn.analysis.seeds import find_duplicate_seeds
from bioattn.output.sweeps import get_seeds

MAX_ROWS = 20_000_000
_ITEM_COLUMNS = {  # column prefix by per-item variable; the suffix is the item's number, 1 for the target
    "source": "item",
    "source_category": "category",
    "source_report": "report",
    "source_place": "place",
}
_SHARED_BASELINE = {"attention": "none", "layer": "none", "depth": np.nan}  # for all mechanisms at β = 0


class _ScoreSet(NamedTuple):
    """The scores of all trials in one condition, for one mechanism, layer, β and seed."""

    beta: float
    seed: int
    logits: np.ndarray  # (trial, choice)


def tabulate_trials(result: Result) -> pd.DataFrame:
    """List every score of a sweep, for a mixed model or a plot of your own.

    Args:
        result: A sweep's result, or one task of it. It may hold up to 20 million scores.

    Returns:
        A row for each trial, mechanism, layer, β and seed. Unattended trials are listed once, with
        `attention` and `layer` "none", as are seeds with identical scores. docs/results.md describes the
        columns.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=6, betas=1, **small)
        >>> tabulate_trials(result).groupby("beta").size().to_dict()
        {0.0: 64, 1.0: 64}
    """
    return pd.concat(iter_trial_tables(result), ignore_index=True)


def iter_trial_tables(result: Result) -> Iterator[pd.DataFrame]:
    """Check the row limit at once, and return the rows of `tabulate_trials` in chunks, to save memory."""
    tasks = list(split_tasks(result).values())
    cells = (cell for task in tasks for _, data in split_conditions(task) for cell in _iter_score_sets(data))
    if (row_count := sum(len(scores.logits) for score_sets in cells for scores in score_sets)) > MAX_ROWS:
        raise InputError(
            f"the table would have {row_count:,} rows, and the limit is {MAX_ROWS:,}; export one selection "
            'at a time in Python, as in export_result(result.sel(attention=["tuning"]), out)'
        )
    columns = list(dict.fromkeys(name for task in tasks for name in next(_iter_task_tables(task))))
    columns.sort(key=lambda name: name.rpartition("_")[0] in _ITEM_COLUMNS.values())  # the items come last
    return (table.reindex(columns=columns) for task in tasks for table in _iter_task_tables(task))


def _iter_task_tables(task: xr.Dataset) -> Iterator[pd.DataFrame]:
    """Yield `task`'s rows of `tabulate_trials`: one table per condition and distinct `_ScoreSet`."""
    for condition, data in split_conditions(task):
        trials = _tabulate_stimuli(data)
        factors = {_get_factor_column(name, condition): value for name, value in condition.items()}
        baselines = data["score"].values[data["swept"].values.astype(bool) & (data["beta"].values == 0)]
        is_shared = all(np.array_equal(baselines[0], scores, equal_nan=True) for scores in baselines)
        for cell, score_sets in zip(iter_cells(data), _iter_score_sets(data), strict=True):
            for scores in score_sets:
                identity = _SHARED_BASELINE if is_shared and scores.beta == 0 else cell.identity_columns
                keys = {"task": task.attrs["task"], **identity, "beta": scores.beta, **factors}
                table = pd.DataFrame(keys, trials.index).astype({"depth": "Int64"})
                yield pd.concat([table, _tabulate_responses(data, cell, scores), trials], axis=1)


def _get_factor_column(name: str, condition: Condition) -> str:
    """Return the column name for factor `name` of `condition`, prefixed `condition_` if it would clash."""
    prefix, _, number = name.rpartition("_")
    is_item_column = prefix in _ITEM_COLUMNS.values() and number.isdigit()
    # The sweep rejects clashes with the other columns.
    if is_item_column or name in ("cue", "chosen", "response", "correct", "weight"):
        while name in condition:
            name = f"condition_{name}"
    return name


def _iter_score_sets(task: xr.Dataset) -> Iterator[list[_ScoreSet]]:
    """Yield the distinct score sets of each cell of a single-condition `task`, in `iter_cells` order."""
    seeds, valid, betas = get_seeds(task), index_valid_trials(task), task["beta"].values
    swept, baselines = task["swept"].values.astype(bool), list[np.ndarray]()
    for attention, layer in np.argwhere(swept.any(axis=-1)):
        scores, shape = task["score"].values[attention, layer], (len(seeds), task["half"].size, -1)
        indices = [index for index in np.argsort(betas) if swept[attention, layer, index]]
        by_beta = {betas[index]: scores[index].reshape(shape)[:, valid] for index in indices}
        distinct_seeds, score_sets = np.unique(find_duplicate_seeds(list(by_beta.values()))), []
        for beta, logits in by_beta.items():  # Repeated baselines and seeds would count as more data.
            if beta != 0:
                score_sets += [_ScoreSet(beta, seeds[index], logits[index]) for index in distinct_seeds]
            elif not any(np.array_equal(logits, baseline) for baseline in baselines):
                baselines.append(logits)
                baseline_seeds = np.unique(find_duplicate_seeds([logits]))
                score_sets += [_ScoreSet(beta, seeds[index], logits[index]) for index in baseline_seeds]
        yield score_sets


def _tabulate_stimuli(task: xr.Dataset) -> pd.DataFrame:
    """Return a row per trial, with the columns that do not depend on attention: cue, half and items."""

    def flatten_trials(name: str) -> np.ndarray:
        array = task[name].broadcast_like(task["half"]).transpose("category", "trial", ...)
        return array.values.reshape(task["half"].size, -1)[index_valid_trials(task)]

    names = [name for name in ("category", "trial", "half", "stimulus") if name in task.variables]
    columns = {name: flatten_trials(name)[:, 0] for name in names}
    for name, prefix in _ITEM_COLUMNS.items():
        if name in task:
            columns |= {f"{prefix}_{number}": item for number, item in enumerate(flatten_trials(name).T, 1)}
    return pd.DataFrame(columns).rename(columns={"category": "cue"})


def _tabulate_responses(task: xr.Dataset, cell: Cell, scores: _ScoreSet) -> pd.DataFrame:
    """Return a row per trial of `cell`: its response in `scores`, and logit or correct choice's margin."""
    design, logits = cell.design, scores.logits
    if is_yes_no(task):
        score, answers = logits[:, 0], np.array(["absent", "present"])
        truth, response = answers[design.present.astype(int)], answers[(score > 0).astype(int)]
    else:
        truth, is_correct = design.truth, task["choice"].values == design.truth[:, None]
        response = task["choice"].values[logits.argmax(1)]
        score = logits[is_correct] - np.where(is_correct, -np.inf, logits).max(1)
    scored_betas = cell.betas[cell.best_selection.beta_indices[1 - design.half]]  # chosen on the other half
    columns = {"seed": scores.seed, "chosen": (scored_betas == scores.beta).astype(np.int8), "truth": truth}
    columns |= {"response": response, "correct": (truth == response).astype(np.int8), "score": score}
    return pd.DataFrame(columns).assign(weight=design.weights * len(design))


def has_non_ascii_text(result: Result) -> bool:
    """Return whether any name or label that the table of trials could show is not ASCII."""
    texts: list[Any] = []
    for name, task in split_tasks(result).items():
        arrays = [array.values for array in task.variables.values() if array.dtype.kind in "OUT"]
        texts += [name, *task.variables, *(text for array in arrays for text in pd.unique(array.ravel()))]
    return not all(str(text).isascii() for text in texts)
