"""Performance curves over β and over the decision threshold, with no selection of β."""

import numpy as np
import pandas as pd
import xarray as xr

from bioattn.analysis.cell import iter_cells
from bioattn.analysis.conditions import get_trial_conditions, list_varied_factors, split_conditions
from bioattn.analysis.crossfit import BetaSelection
from bioattn.analysis.results import Result, find_task, find_yes_no_task


def measure_by_beta(result: Result, task: str | None = None) -> xr.Dataset:
    """Compute every measure of a task at every β.

    The peak of a curve is biased upward. `summarize` avoids that bias by cross-fitting.

    Args:
        result: A sweep's result, or one task of it.
        task: The name of a task. By default, the first yes-or-no task, or else the first with choices.

    Returns:
        A variable for each measure, over (attention, layer, beta) and each factor that varies. It is NaN
        where a β was not swept. The coordinate `at_chance` marks a readout that is at chance on clean items.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> result = bioattn.run_sweep("audio", task="detection", layers=[5, 6], **small)
        >>> measure_by_beta(result)["dprime"].dims
        ('attention', 'layer', 'beta')
    """
    dataset = find_task(result, task)
    conditions = get_trial_conditions(dataset)
    factors = {name: pd.Index(conditions[name].unique()) for name in list_varied_factors(dataset)}
    template = dataset["swept"].expand_dims(factors).transpose(..., *factors)
    curves = xr.Dataset(attrs=dataset.attrs)
    for condition, subset in split_conditions(dataset):
        indexers = {name: values.get_loc(condition[name]) for name, values in factors.items()}
        for cell in iter_cells(subset):
            indexers["attention"] = dataset.indexes["attention"].get_loc(cell.attention)
            indexers["layer"] = dataset.indexes["layer"].get_loc(cell.layer)
            indexers["beta"] = dataset.indexes["beta"].get_indexer(cell.betas)
            selections = [BetaSelection.from_index(index) for index in range(len(cell.betas))]
            for measure in cell.design.measures:
                if measure not in curves:
                    curves[measure] = xr.full_like(template, np.nan, float)
                estimates = (cell.estimate(measure, selection) for selection in selections)
                curves.variables[measure][indexers] = [estimate.value for estimate in estimates]
    at_chance = dataset["at_chance"]
    return curves.assign_coords(at_chance=at_chance.any("seed") if "seed" in at_chance.dims else at_chance)


def trace_roc(result: Result, task: str | None = None) -> xr.Dataset:
    """Compute the ROC curve without attention, by moving one threshold for all categories.

    Args:
        result: A sweep's result, or one task of it.
        task: The name of a yes-or-no task. By default, the first.

    Returns:
        `hits` and `false_alarms`, over `threshold`.
    """
    from sklearn.metrics import roc_curve  # slow to import, and no sweep needs it

    dataset = find_yes_no_task(result, task)
    cell = next(iter_cells(dataset))
    scores = cell.scores[0]
    false_alarms, hits, thresholds = roc_curve(np.tile(cell.design.present, len(scores)), scores.ravel())
    rates = {"hits": ("threshold", hits), "false_alarms": ("threshold", false_alarms)}
    return xr.Dataset(rates, coords={"threshold": thresholds}, attrs=dataset.attrs)
