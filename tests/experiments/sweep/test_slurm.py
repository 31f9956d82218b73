"""SLURM's options and job states, with its commands replaced by functions."""

import pickle
import sys

import pytest

from bioattn import InputError
from bioattn._core.cache import get_entries_directory

if sys.platform == "win32":
    pytest.skip("submitit needs POSIX signals", allow_module_level=True)

from submitit.core.utils import CommandFunction, JobPaths
from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

from bioattn.experiments.sweep import slurm


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("90", 90),
        ("90:01", 91),
        ("12:00:00", 720),
        ("2-3", 3060),
        ("2-3:04", 3064),
        ("1-00:00:30", 1441),
        ("unlimited", 0),
    ],
)
def test_parse_time_limit_returns_minutes(text, minutes):
    assert slurm.parse_time_limit(text) == minutes


@pytest.mark.parametrize("text", ["", "2h", "1:2:3:4", "-5"])
def test_parse_time_limit_rejects_other_formats(text):
    with pytest.raises(InputError, match=r"time in .* must be minutes"):
        slurm.parse_time_limit(text)


@pytest.fixture
def run_array(empty_cache, monkeypatch):
    """Run two jobs. Job 0 succeeds; job 1 passes through `states`, and succeeds if the last is COMPLETED."""
    monkeypatch.setattr("shutil.which", lambda command: command)
    monkeypatch.setattr(CommandFunction, "__call__", lambda self: "Submitted batch job 7")
    monkeypatch.setattr(SlurmJob, "cancel", lambda *_, **__: pytest.fail("cancelled a job"))
    monkeypatch.setattr(SlurmJob, "_results_timeout_s", 0)
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    def run_jobs(options=(), states=("COMPLETED",)):
        remaining_states = list(states)

        def get_state(self, job_id, mode="standard"):
            is_waiting = job_id == "7_1" and len(remaining_states) > 1
            state = remaining_states.pop(0) if is_waiting else states[-1] if job_id == "7_1" else "COMPLETED"
            if state == "COMPLETED":
                (directory,) = get_entries_directory().glob("slurm/*")
                JobPaths(directory, job_id).result_pickle.write_bytes(pickle.dumps(("success", job_id)))
            return state

        monkeypatch.setattr(SlurmInfoWatcher, "get_state", get_state)
        return slurm.run_job_array(str, 2, options)

    return run_jobs


@pytest.mark.parametrize(
    ("options", "expected", "unexpected"),
    [
        ([], ["--time=720", "--cpus-per-task=4", "--mem=8G"], ["--wckey"]),
        (["time=1-0", "wckey=lab"], ["--time=1440", "--wckey=lab"], []),
        (["cpus-per-gpu=2", "mem-per-gpu=9G"], ["--cpus-per-gpu=2"], ["--cpus-per-task", "--mem="]),
    ],
)
def test_run_job_array_writes_sbatch_options(options, expected, unexpected, run_array):
    run_array(options)
    script = next(get_entries_directory().glob("slurm/*/7_submission.sh")).read_text("utf-8")
    assert [flag for flag in expected + unexpected if flag in script] == expected


def test_run_job_array_submits_requeueable_job_with_time_limit(run_array):
    run_array(["time=2:00:00"])
    submission = pickle.loads(next(get_entries_directory().glob("slurm/*/7_1_submitted.pkl")).read_bytes())
    assert submission._timeout_min == 120
    assert submission._checkpoint_function().result() == "1"


@pytest.mark.parametrize("state", ["SUSPENDED", "CONFIGURING", "PREEMPTED", "REQUEUE_HOLD"])
def test_run_job_array_waits_for_live_state(state, run_array):
    assert run_array(states=[*[state] * 10, "COMPLETED"]) == ["7_0", "7_1"]


@pytest.mark.parametrize("state", ["CANCELLED by 1000", "OUT_OF_MEMORY", "PREEMPTED"])
def test_run_job_array_reports_failure_without_cancelling(state, run_array, monkeypatch):
    monkeypatch.setattr(slurm, "REQUEUE_TIMEOUT_SECONDS", 0)
    with pytest.raises(InputError, match=r"1 of 2 jobs failed; see .*7_1"):
        run_array(states=[state])
