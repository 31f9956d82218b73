"""Measure the coverage, false-positive rate and power of the statistics on simulated experiments.

Prints the table of docs/statistics.md or, if any option describes a design, the rates of that design.
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from joblib import Parallel, delayed
from simulation import simulate_task

from bioattn.analysis.cell import Cell, iter_cells
from bioattn.analysis.confidence_intervals import Estimate
from bioattn.analysis.contrasts import ContrastTerm, compute_slope_weights, estimate_contrast
from bioattn.analysis.crossfit import BetaSelection
from bioattn.analysis.results import is_yes_no
from bioattn.analysis.threshold_baseline import estimate_threshold_baseline

HIGH_VARIANCE: dict[str, Any] = {
    "variance_fractions": (0.3, 0.2, 0.3),
    "memory": 0.1,
    "items": 4,
    "trials": 150,
}
ALL_BETAS = (0, *(2.0**power for power in range(-6, 6)))
"""Every β to which the grids below could be extended."""
VISION_GRID: dict[str, Any] = {"betas": ALL_BETAS, "start": (0.25, 0.5, 1)}
AUDIO_GRID: dict[str, Any] = {"betas": ALL_BETAS, "start": (0.125, 0.25, 0.5, 1)}
DESIGNS: dict[str, dict[str, Any]] = {
    "default vision, 8 × 16": {"categories": 9, "cued": 8, "trials": 16, **VISION_GRID},
    "default vision, 20 × 8": {"categories": 20, "trials": 8, **VISION_GRID},
    "default audio, 8 × 80": {"categories": 8, "trials": 80, **AUDIO_GRID},
    "5 categories": {"categories": 5},
    "6 categories": {"categories": 6},
    "20 categories": {"categories": 20},
    "6 categories, readout": {"categories": 6, "task": "readout"},
    "6 categories that do not differ": {"categories": 6, "variance_fractions": (0, 0.25, 0.25)},
    "1 category cued of 6": {"categories": 6, "cued": 1, "variance_fractions": (0, 0.25, 0.25)},
    "6 categories, 3 seeds": {"categories": 6, "networks": 3, "network_sd": 0.15},
    "6 categories, own criteria": {"categories": 6, "category_shift": 0.7},
    "6 categories, harmful": {"categories": 6, "effect": -0.6},
    "6 categories, harmful, readout": {"categories": 6, "effect": -0.6, "task": "readout"},
    "6 categories, nearly inert": {"categories": 6, "effect": 0.02, "memory": 0.999},
    "20 categories, nearly inert": {"categories": 20, "effect": 0.01, "memory": 0.9999},
    "6 categories, grid too weak": {"categories": 6, "betas": ALL_BETAS, "start": (0.125, 0.25)},
    "6 categories, grid too strong": {"categories": 6, "betas": ALL_BETAS, "start": (2, 4)},
    "20 categories, grid too weak": {"categories": 20, "betas": ALL_BETAS, "start": (0.125, 0.25)},
    "5 categories, rough": {"categories": 5, **HIGH_VARIANCE},
    "20 categories, rough": {"categories": 20, **HIGH_VARIANCE},
}


def estimate_error_rates(
    seeds: Iterable[int], effect: float = 0.6, start: Sequence[float] = (), **design: Any
) -> pd.Series:
    """Simulate one experiment per seed with the `simulate_task` options `design`; return each check's rate.

    An experiment has a mechanism with `effect` and a null mechanism, each at three layers. With `start`, each
    grid begins with those βs and is extended as in a sweep. The suffix of a check's name gives its rate:
    `covers` is the coverage of the true gain at the selected βs, `found` the power, `null` the false-positive
    rate, and `upper_bound` and `lower_bound` the coverage of the one-sided limits at the best β.
    """
    effects = {"real": [effect] * 3, "null": [0.0] * 3}
    tasks = (_prepare_task(simulate_task(effects=effects, seed=seed, **design), start) for seed in seeds)
    has_shift = bool(design.get("shift") or design.get("category_shift"))
    checks = [check for task in tasks for check in _iter_checks(task, effect, has_shift)]
    return pd.DataFrame(checks, columns=["check", "rate"]).groupby("check", sort=False)["rate"].mean()


def _prepare_task(task: xr.Dataset, start: Sequence[float]) -> xr.Dataset:
    """Add the variables that `iter_cells` requires, which is faster than calling `find_task`.

    Every β outside `start` is marked as added, so that each half reaches only those that it would request.
    """
    swept = task["swept"].variable
    is_added = ~np.isin(task["beta"].values, [0, *start]) & bool(start)
    task = task.assign(added=swept * is_added, at_chance=~swept.any("beta"))
    return task.assign(attention_reference=("attention", ["", ""])).assign_attrs(factors="{}")


def _is_significant(estimate: Estimate) -> bool:
    return estimate.compute_p_value() < 0.05


def _test_contrast(cells: Sequence[Cell], weights: Iterable[float]) -> bool:
    """Return whether a weighted sum of the cells' gains in accuracy is significant, as in `compare`."""
    terms = [ContrastTerm(partial(cells.__getitem__, index), weight) for index, weight in enumerate(weights)]
    return _is_significant(estimate_contrast(terms, "accuracy"))


def _iter_checks(task: xr.Dataset, effect: float, has_shift: bool) -> Iterator[tuple[str, bool]]:
    """Yield each check's name and outcome. With a shift of criterion, no gain in accuracy or d′ is null."""
    cells = list(iter_cells(task))
    real_cells, null_cells = cells[:3], cells[3:]
    for measure in ("accuracy", "auc") if is_yes_no(task) else ("accuracy",):
        true_gains = task[f"true_{measure}"].values[0, 0] - task[f"true_{measure}"].values[0, 0, 0]
        for cell in real_cells:
            selection = cell.select_beta(measure)
            low, high = cell.estimate_gain(measure, selection).compute_interval()
            yield f"{measure}_covers", low <= true_gains[selection.beta_indices].mean() <= high
            yield f"{measure}_found", low > 0 if effect > 0 else high < 0
            best_index = cell.candidate_indices[true_gains[cell.candidate_indices].argmax()]
            lower_bound, upper_bound = cell.bound_gain(measure, BetaSelection.from_index(best_index))
            yield f"{measure}_upper_bound", true_gains[best_index] <= upper_bound
            yield f"{measure}_lower_bound", true_gains[best_index] >= lower_bound
        for cell in null_cells if measure == "auc" or not has_shift else ():
            yield f"{measure}_null", _is_significant(cell.estimate_gain(measure, cell.select_beta(measure)))

    for pair in combinations(real_cells, 2):
        yield "compare_null", _test_contrast(pair, (1, -1))
    yield "compare_found", _test_contrast((real_cells[0], null_cells[0]), (1, -1))
    for layer_cells in (real_cells, null_cells):
        yield "trend_null", _test_contrast(layer_cells, compute_slope_weights(task["depth"].values))
    if is_yes_no(task):
        first = null_cells[0]
        baseline = estimate_threshold_baseline(first.design, first.scores[0], first.replicate_indices)
        for cell in null_cells:
            if not has_shift:
                yield "dprime_null", _is_significant(cell.estimate_gain("dprime", cell.best_selection))
            yield "threshold_null", _is_significant(cell.estimate("accuracy", cell.best_selection) - baseline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--runs", type=int, default=500, help="simulated experiments for each design")
    parser.add_argument("--seed", type=int, default=0, help="the first experiment's seed")
    parser.add_argument("--workers", type=int, default=1, help="processes, each of which takes whole designs")
    add = parser.add_argument_group("a custom design").add_argument
    add("--task", choices=["detection", "readout"], help="readout has four choices (default: detection)")
    add("--categories", type=int, help="number of categories (default: 6)")
    add("--cued", type=int, help="number of cued categories (default: all)")
    add("--trials", type=int, help="trials per cued category (default: 60)")
    add("--sources", type=int, help="test items per category (default: 15)")
    add("--items", type=int, help="items per trial (default: 2)")
    add("--networks", type=int, help="seeds per experiment (default: 1)")
    add("--network-sd", type=float, help="SD of the effect between seeds (default: 0)")
    add("--effect", type=float, help="gain at the best β, in SDs of a trial's margin (default: 0.6)")
    add("--betas", type=float, nargs="+", help="the grid, increasing from 0 (default: seven values up to 2)")
    add("--start", type=float, nargs="+", help="the βs of the grid before extension (default: all)")
    add("--shift", type=float, help="conservative bias of detection at β = 0 (default: 0)")
    add("--category-shift", type=float, help="SD of that bias between categories (default: 0)")
    add("--variance-fractions", type=float, nargs=3, help="category, target, distractors (0.1 0.25 0.25)")
    add("--memory", type=float, help="autocorrelation of random effects over one unit of β (default: 0.5)")
    options = vars(parser.parse_args())
    first_seed, worker_count = options.pop("seed"), options.pop("workers")
    seeds = range(first_seed, first_seed + options.pop("runs"))
    designs = {"your design": options} if options else DESIGNS
    jobs = (delayed(estimate_error_rates)(seeds, **design) for design in designs.values())
    rates = Parallel(worker_count)(jobs)
    table = pd.DataFrame(rates, list(designs))
    print((100 * table).to_string(float_format="{:.1f}".format, na_rep=""))


if __name__ == "__main__":
    main()
