"""Distribute a sweep's scoring: in this process, over one process per device, or as a SLURM job array."""

import shutil
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from bioattn._core.devices import find_device
from bioattn._core.errors import InputError, format_option, is_command_line
from bioattn.experiments.config import SweepOptions
from bioattn.experiments.sweep.beta_grids import BetaGrids
from bioattn.experiments.sweep.observer_pool import ObserverPool
from bioattn.experiments.sweep.plan_builder import build_plan
from bioattn.experiments.sweep.scoring import WorkerResult, score_batches
from bioattn.experiments.sweep.sweep_plan import SweepPlan


def check_workers(options: SweepOptions) -> None:
    """Raise an InputError unless the requested devices, or SLURM and its options, are usable."""
    if not options.slurm:
        for name in options.device:
            find_device(name)
        return
    if len(options.device) > 1:
        raise InputError(f"each SLURM job uses one device; give {format_option('device')} one name or none")
    if find_spec("submitit") is None:
        raise InputError(f"{format_option('slurm')} needs submitit: pip install submitit")
    from bioattn.experiments.sweep.slurm import build_parameters

    build_parameters(options.slurm_options)
    if shutil.which("sbatch") is None:
        raise InputError(f"{format_option('slurm')} needs the sbatch command; run it on a login node")


def dispatch_scoring(plan: SweepPlan, pool: ObserverPool) -> list[WorkerResult]:
    """Return the results of scoring all batches on the requested workers. `pool` serves only this process."""
    options, devices = plan.options, plan.options.device
    if not options.slurm and len(devices) <= 1:
        return score_batches(plan, pool)
    worker_options = replace(options, slurm=None, slurm_options=()) if options.slurm else options
    run_worker = partial(
        _run_worker, worker_options, plan.compute_code_key(), plan.grids, uses_flags=is_command_line.get()
    )
    if options.slurm:
        from bioattn.experiments.sweep.slurm import run_job_array  # imports submitit, an optional dependency

        job_count = min(options.slurm, len(plan.batches))
        run_job = partial(run_worker, worker_count=job_count)
        outcomes = run_job_array(run_job, job_count, options.slurm_options)
    else:
        # Unlike multiprocessing's, joblib's workers also start from a notebook or an unguarded script.
        from joblib import Parallel, delayed

        jobs = (delayed(run_worker)(index, len(devices), device) for index, device in enumerate(devices))
        outcomes = Parallel(len(devices), max_nbytes=None)(jobs)
    results = []
    for outcome in outcomes:
        if isinstance(outcome, InputError):
            raise outcome
        results += outcome
    return results


def _run_worker(
    options: SweepOptions,
    expected_code_key: str,
    grids: BetaGrids,
    worker_index: int,
    worker_count: int,
    device: str | None = None,
    uses_flags: bool = False,
) -> list[WorkerResult] | InputError:
    """Rebuild the plan with `grids`; return the scores of shard `worker_index`, or the InputError raised.

    `expected_code_key` and `uses_flags` are the parent's `compute_code_key()` and `is_command_line`. The
    first worker to need a network, tuning or a readout computes it, and the others load it from the cache.
    """
    try:
        with is_command_line.set(uses_flags), options.activate_context():
            plan = replace(build_plan(options), grids=grids)
            if (code_key := plan.compute_code_key()) != expected_code_key:
                raise InputError(
                    f"code hash mismatch: a worker has {code_key}, the main process has {expected_code_key}; "
                    "bioattn, a library or your own code has changed, so restart Python or the command"
                )
            return score_batches(plan, ObserverPool(plan, device), worker_index, worker_count)
    except InputError as error:
        return error
