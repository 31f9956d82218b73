"""Search over β by scoring whole grids, and extending each at an end past which the best β may lie."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import xarray as xr

from bioattn._core.errors import ActivityOverflowError
from bioattn._core.logging import logger
from bioattn.analysis.grid_boundaries import find_grid_extensions
from bioattn.analysis.grid_growth import MAX_EXTENSIONS
from bioattn.analysis.results import find_task
from bioattn.experiments.sweep.beta_grids import BetaGrids, BetaRequest, CellKey, GridKey
from bioattn.experiments.sweep.observer_pool import ObserverPool
from bioattn.experiments.sweep.result_builder import assemble_result
from bioattn.experiments.sweep.scoring import WorkerResult
from bioattn.experiments.sweep.sweep_plan import MAX_SCORES, SweepPlan
from bioattn.experiments.sweep.workers import dispatch_scoring


class _ScoredPlan(NamedTuple):
    plan: SweepPlan
    worker_results: list[WorkerResult]


def score_and_extend_grids(plan: SweepPlan, pool: ObserverPool) -> xr.DataTree:
    """Score `plan`, extend its β grids for up to `MAX_EXTENSIONS` rounds, and return the result."""
    scored, attempted = _ScoredPlan(plan, dispatch_scoring(plan, pool)), set[BetaRequest]()
    for _ in range(MAX_EXTENSIONS):
        result = assemble_result(*scored)
        requests = [request for request in _iter_requests(plan.grids, result) if request not in attempted]
        if not requests:
            return result
        del result  # it may be as large as the next round's scores
        attempted.update(requests)
        logger.info("Extending the grids whose best β may lie past one of their ends")
        scored = _score_requests(scored, requests, pool)  # computes only the added β; the rest is cached
    return assemble_result(*scored)


def _iter_requests(grids: BetaGrids, result: xr.DataTree) -> Iterator[BetaRequest]:
    """Yield the β values that `result` requests for the extendable grids, within their upper limits."""
    for task in dict.fromkeys(key.task for key in grids.max_betas):
        for attention, layer, beta, half in sorted(find_grid_extensions(find_task(result, task))):
            key = GridKey(task, CellKey(attention, layer))
            if beta <= grids.max_betas[key]:
                yield BetaRequest(key, beta, half)


def _score_requests(scored: _ScoredPlan, requests: Sequence[BetaRequest], pool: ObserverPool) -> _ScoredPlan:
    """Return `scored` rescored with grids extended by `requests`. A cue control follows its reference."""
    plan = scored.plan
    control_requests = [
        BetaRequest(GridKey(task, CellKey(control, cell.layer)), beta, half)
        for (task, cell), beta, half in requests
        for control, reference in plan.references.items()
        if reference == cell.attention
    ]
    extended = replace(plan, grids=plan.grids.extend([*requests, *control_requests]))
    scores_per_trial = extended.grids.count_scores_per_trial(plan.paradigms)
    if scores_per_trial * len(plan.seeds) * plan.total_trial_count > MAX_SCORES:
        note = f"The β grids were not extended further, to stay within {MAX_SCORES:,} scores."
    else:
        with suppress(ActivityOverflowError):
            return _ScoredPlan(extended, dispatch_scoring(extended, pool))
        # The user did not request these β values, so bisect to the one that overflows; skip it with a note.
        if midpoint := len(requests) // 2:
            scored = _score_requests(scored, requests[:midpoint], pool)
            return _score_requests(scored, requests[midpoint:], pool)
        (_, (attention, layer)), beta, _ = requests[0]
        note = f"The grid of {attention} at {layer} stops short of β = {beta:g}: activity overflows."
    if note in plan.notes:
        return scored
    logger.info(note)
    return scored._replace(plan=replace(plan, notes=(*plan.notes, note)))
