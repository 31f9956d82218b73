"""Text that states what a plot is based on: the model, the data, the sample size and β."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bioattn.analysis.conditions import describe_condition, split_conditions
from bioattn.analysis.schema import BETA_COLUMNS, Training
from bioattn.analysis.seeds import count_distinct_seeds


def get_question(task: xr.Dataset) -> str:
    """Return the task's description, such as "speaker detection", or its name if it has none."""
    return task.attrs.get("question", task.attrs["task"])


def describe_data(attrs: Mapping[Any, Any]) -> str:
    """Return the data's name from a result's `attrs`, marked if built in, and left-truncated if long."""
    name = str(attrs.get("data", "unnamed data"))
    name = name if len(name) <= 32 else f"…{name[-31:]}"
    return f"built-in {name}" if attrs.get("builtin") else name


def describe_model_and_data(attrs: Mapping[Any, Any]) -> str:
    """Return text such as "vgg16 on imagenette" from a result's attributes."""
    return f"{attrs.get('model', 'network')} on {describe_data(attrs)}"


def describe_trials(task: xr.Dataset) -> str:
    """Return a caption with a task's model, data, display, sample size, chance warning and condition."""
    setup = describe_model_and_data(task.attrs)
    if task.attrs.get("display", "mixture") != "mixture":
        setup += f", {task.attrs['display']}"
    if task.attrs["training"] != Training.FROZEN:
        setup += ", trained together"
    counts = np.array([(subset["half"].values >= 0).sum(axis=1) for _, subset in split_conditions(task)])
    cue_count, is_balanced = _format_range(np.count_nonzero(counts, axis=1)), np.ptp(counts[counts > 0]) == 0
    cues = "1 cue" if cue_count == "1" else f"{cue_count} cues"
    trials = f"{cues} × {counts.max()}" if is_balanced else f"{cues}, {_format_range(counts.sum(axis=1))}"
    lines = [setup, f"n = {trials} trials{describe_seeds(count_distinct_seeds(task))}"]
    if task["at_chance"].all():
        lines.append("At chance on clean items: no finding")
    elif task["at_chance"].any():
        lines.append("A network is at chance: no finding from it")
    return "\n".join([*lines, *describe_condition(task)])


def describe_seeds(seed_counts: Iterable[int]) -> str:
    """Return the range of `seed_counts` as a suffix such as " × 1 to 3 seeds", or "" if every count is 1."""
    return "" if max(seed_counts) == 1 else f" × {_format_range(seed_counts)} seeds"


def _format_range(counts: Iterable[int]) -> str:
    """Return the range of `counts` as "1 to 3", or as "3" if they are all equal."""
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


def format_beta_range(rows: pd.DataFrame, columns: list[str] = BETA_COLUMNS) -> str:
    """Return the range of the β `columns` of summary `rows`, as "0.5–1", or as "1" if all are equal."""
    betas = rows[columns].to_numpy(float)
    return "–".join(dict.fromkeys(f"{beta:.3g}" for beta in (betas.min(), betas.max())))
