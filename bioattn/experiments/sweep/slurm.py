"""Run a function as a SLURM job array, through submitit."""

import math
import re
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import submitit
from submitit.slurm.slurm import SlurmInfoWatcher

from bioattn._core.cache import get_entries_directory
from bioattn._core.errors import InputError, format_option
from bioattn._core.logging import logger, make_progress_bar

DEFAULT_OPTIONS = {"time": "720", "cpus_per_task": "4", "mem": "8G", "job_name": "bioattn"}
CONFLICTING_OPTIONS = {"mem": {"mem_per_cpu", "mem_per_gpu"}, "cpus_per_task": {"cpus_per_gpu"}}
"""For each default, the options that sbatch rejects in combination with it."""
TERMINAL_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE"),
    *("FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT"),
}
REQUEUE_TIMEOUT_SECONDS = 1800
"""How long a job may stay PREEMPTED before it counts as cancelled. submitit polls at least every 600 s."""


def parse_time_limit(text: str) -> int:
    """Convert any of sbatch's formats for `--time` to minutes, rounded up. 0 means no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        formats = "minutes, hours:minutes:seconds or days-hours"
        raise InputError(f"time in {format_option('slurm_options')} must be {formats}; got {text!r}")
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    if days is None and len(fields) < 3:
        fields.insert(0, 0)  # minutes, or minutes:seconds
    hours, minutes, seconds = (*fields, 0, 0)[:3]
    return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


def build_parameters(slurm_options: Sequence[str]) -> dict[str, Any]:
    """Build the keywords of submitit's `update_parameters` from `name=value` options for sbatch."""
    pairs = (option.partition("=") for option in slurm_options)
    requested = {name.replace("-", "_"): value for name, _, value in pairs}
    options = {
        name: value
        for name, value in DEFAULT_OPTIONS.items()
        if not CONFLICTING_OPTIONS.get(name, set()) & requested.keys()
    } | requested
    # submitit needs the time limit itself to tell a preemption from a timeout. Some clusters reject its
    # default wckey.
    return {"time": parse_time_limit(options.pop("time")), "wckey": None, "additional_parameters": options}


class _ResumableTask(submitit.helpers.Checkpointable):
    """A job that submitit requeues on preemption, and up to three times on timeout. The cache resumes it."""

    def __init__(self, function: Callable[[int], Any]) -> None:
        self.function = function

    def __call__(self, index: int) -> Any:
        return self.function(index)


class _StateWatcher(SlurmInfoWatcher):
    """A watcher that, unlike submitit's, treats SUSPENDED, CONFIGURING and similar states as unfinished."""

    def __init__(self) -> None:
        super().__init__(delay_s=600)
        self._preemption_times: dict[str, float] = {}

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        """Return whether the job has ended or its requeue timed out. `mode` is submitit's cache policy."""
        state = self.get_state(job_id, mode=mode).upper().partition(" ")[0]  # as in "CANCELLED by 1000"
        if state != "PREEMPTED":
            self._preemption_times.pop(job_id, None)
            return state in TERMINAL_STATES
        now = time.monotonic()
        return now - self._preemption_times.setdefault(job_id, now) >= REQUEUE_TIMEOUT_SECONDS


def run_job_array[T](function: Callable[[int], T], job_count: int, slurm_options: Sequence[str]) -> list[T]:
    """Return `function(index)` of each of `job_count` SLURM jobs, in order. An interrupt cancels them."""
    log_directory = get_entries_directory() / "slurm" / f"jobs-{uuid.uuid4().hex}"
    executor = submitit.SlurmExecutor(log_directory)
    executor.update_parameters(**build_parameters(slurm_options))
    try:
        jobs = executor.map_array(_ResumableTask(function), range(job_count))
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"SLURM refused the jobs: {' '.join(str(error).split())}") from error
    try:
        array_id = jobs[0].job_id.partition("_")[0]
        logger.info(f"Sent {job_count} jobs to SLURM as {array_id}; their logs are in {log_directory}")
        failed_jobs = _wait_for_jobs(jobs)
    except BaseException:
        for job in jobs:
            job.cancel(check=False)
        raise
    if failed_jobs:
        raise InputError(
            f"{len(failed_jobs)} of {job_count} jobs failed; see {failed_jobs[0].paths.stderr}. "
            "Run the same command again to compute only what is missing"
        )
    return [job.result() for job in jobs]


def _wait_for_jobs(jobs: Sequence[submitit.Job[Any]]) -> list[submitit.Job[Any]]:
    """Wait for every job, since each one's scores are cached, and return those that failed."""
    watcher, failed_jobs = _StateWatcher(), []
    for job in jobs:
        job.watcher = watcher
        watcher.register_job(job.job_id)
    with make_progress_bar("Waiting for SLURM", len(jobs), "job") as bar:
        for job in submitit.helpers.as_completed(jobs, poll_frequency=2):
            if job.exception() is not None:
                logger.info(f"Job {job.job_id} failed; see {job.paths.stderr}")
                failed_jobs.append(job)
            bar.update()
    return failed_jobs
