"""Sweeps resume from cached scores, and workers give the same result as one process."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import zoo
from PIL import Image

import bioattn
from bioattn import InputError
from bioattn._core.cache import get_entries_directory
from bioattn._core.errors import format_option
from bioattn.experiments.config import SweepOptions
from bioattn.experiments.sweep import scoring, workers
from bioattn.experiments.sweep.observer_pool import ObserverPool
from bioattn.experiments.sweep.plan_builder import build_plan
from bioattn.experiments.sweep.result_builder import assemble_result

TESTS_DIRECTORY = Path(__file__).parents[2]


@pytest.fixture
def computed_passes(monkeypatch):
    """Record the (site, β) of every pass that the engine runs, once per batch."""
    passes, score_branches = [], scoring.score_branches

    def record_passes(network, stimuli, branches, read):
        for branch in branches:
            site = branch.modulations[0].site.name if branch.modulations else ""
            passes.extend((site, beta) for beta in branch.betas)
        return score_branches(network, stimuli, branches, read)

    monkeypatch.setattr(scoring, "score_branches", record_passes)
    return passes


def assert_same_scores(first, second, **tolerance):
    assert_same = xr.testing.assert_allclose if tolerance else xr.testing.assert_equal
    for task in first:
        assert_same(first[task].to_dataset(), second[task].to_dataset(), **tolerance)


def test_sweep_computes_only_new_layers_and_betas(sweep, empty_cache, computed_passes, monkeypatch, tmp_path):
    sweep(layers=[1, 3], betas=[0.5])
    computed_passes.clear()
    sweep(layers=[3], betas=[0.5])
    assert not computed_passes
    extended = sweep(layers=[1, 2, 3], betas=[0.5, 2])
    assert set(computed_passes) == {("relu1", 2), ("relu7", 2), ("relu4", 0.5), ("relu4", 2)}
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "fresh"))
    assert_same_scores(extended, sweep(layers=[1, 2, 3], betas=[0.5, 2]), atol=1e-4)


@pytest.mark.parametrize("change", ["weights", "seed", "fit_items", "fit file", "test file", "removed file"])
def test_sweep_ignores_stale_cache_entries(sweep, pictures, empty_cache, monkeypatch, tmp_path, change):
    directory, backbone = shutil.copytree(pictures, tmp_path / "pictures"), zoo.chain()
    options = {"data": directory, "model": backbone, "task": "detection", "layers": 3, "categories": "a"}
    before = sweep(**options)
    file_names = {
        "fit": bioattn.load_corpus(directory).fit_items()["id"].iloc[0],
        "test": before["detection"]["source"].item(0),
    }
    if change == "weights":
        with torch.no_grad():
            backbone.model[6].weight[0] *= 2
    elif change == "removed file":
        (directory / file_names["fit"]).unlink()
    elif change.endswith("file"):
        Image.fromarray(np.full((32, 32, 3), 200, np.uint8)).save(directory / file_names[change.split()[0]])
    else:
        options[change] = 5
    after = sweep(**options)
    assert not after["detection"]["score"].equals(before["detection"]["score"])
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "fresh"))
    assert_same_scores(after, sweep(**options))


def test_sweep_rebuilds_corrupt_cache_entries(sweep, empty_cache):
    expected = sweep()
    files = sorted(get_entries_directory().rglob("*.safetensors"))
    assert {"responses", "readouts", "scores"} <= {
        file.relative_to(get_entries_directory()).parts[0] for file in files
    }
    for number, file in enumerate(files):
        data = file.read_bytes()
        file.write_bytes([data[:-4] + b"oops", data[: len(data) // 2], b""][number % 3])
    assert_same_scores(expected, sweep())


@pytest.mark.slow
def test_sweep_resumes_after_sigkill_and_shares_cache_with_concurrent_run(
    pictures, empty_cache, tmp_path, monkeypatch
):
    options = ["--modality", "vision", "--data", str(pictures), "--model", "zoo:chain", "--trials", "150"]
    command = [sys.executable, "-m", "bioattn.sweep", *options, "--task", "detection", "--betas", "0.5", "1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}

    def start_sweep(out, cache):
        variables = environment | {"BIOATTN_CACHE": str(cache)}
        return subprocess.Popen(
            [*command, "--out", tmp_path / out], cwd=TESTS_DIRECTORY, env=variables, stdout=subprocess.DEVNULL
        )

    with start_sweep("reference", tmp_path / "other") as reference:
        with start_sweep("first", empty_cache) as interrupted:
            while interrupted.poll() is None and not any(
                get_entries_directory().glob("scores/*/*.safetensors")
            ):
                time.sleep(0.01)
            interrupted.kill()
        saved = {
            file: file.stat().st_mtime_ns for file in get_entries_directory().glob("scores/*/*.safetensors")
        }
    with start_sweep("first", empty_cache) as first, start_sweep("second", empty_cache) as second:
        pass
    assert (reference.returncode, first.returncode, second.returncode) == (0, 0, 0)
    assert 0 < len(saved) < len(list(get_entries_directory().glob("scores/*/*.safetensors")))
    assert all(file.stat().st_mtime_ns == modification_time for file, modification_time in saved.items())
    for out in ("first", "second"):
        assert_same_scores(bioattn.load_result(tmp_path / "reference"), bioattn.load_result(tmp_path / out))


@pytest.mark.slow
def test_device_workers_match_single_process(sweep, empty_cache, monkeypatch, tmp_path):
    options = {
        "task": "detection",
        "display": "array",
        "attention": "spatial",
        "layers": "together",
        "betas": None,
    }
    shared = sweep(**options, device=["cpu", "cpu"], model=zoo.chain())
    assert "added" in shared["detection"]
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "fresh"))
    assert_same_scores(shared, sweep(**options), atol=1e-3)


def test_assemble_result_rejects_workers_with_different_weights(pictures):
    plans = [
        build_plan(SweepOptions("vision", data=pictures, model="zoo:chain", layers=3, untrained=untrained))
        for untrained in (False, True)
    ]
    results = [
        scoring.score_batches(plan, ObserverPool(plan), index, 2)[0] for index, plan in enumerate(plans)
    ]
    with pytest.raises(InputError, match="weights_digest"):
        assemble_result(plans[0], results)


def test_assemble_result_rejects_worker_whose_data_changed(pictures, tmp_path):
    directory = shutil.copytree(pictures, tmp_path / "pictures")
    plan = build_plan(options := SweepOptions("vision", data=directory, model="zoo:chain", layers=3))
    (directory / "e").rename(directory / "0e")
    worker_plan = build_plan(options)
    with pytest.raises(InputError, match="experiment"):
        assemble_result(plan, scoring.score_batches(worker_plan, ObserverPool(worker_plan)))


def test_run_worker_rejects_different_code(pictures):
    options = SweepOptions("vision", data=pictures, model="zoo:chain")
    error = workers._run_worker(options, "other", build_plan(options).grids, 0, 1)
    assert isinstance(error, InputError)
    assert "code hash mismatch" in str(error)


@pytest.mark.parametrize(("uses_flags", "expected"), [(True, "--fit-items"), (False, "fit_items=")])
def test_run_worker_formats_options_like_its_parent(monkeypatch, uses_flags, expected):
    def reject_options(options):
        raise InputError(format_option("fit_items"))

    monkeypatch.setattr(workers, "build_plan", reject_options)
    assert str(workers._run_worker(SweepOptions("vision"), "", None, 0, 1, uses_flags=uses_flags)) == expected


@pytest.mark.skipif(
    "BIOATTN_TEST_SLURM" not in os.environ, reason="set BIOATTN_TEST_SLURM=1 where sbatch works"
)
def test_slurm_array_matches_single_process(sweep, empty_cache, monkeypatch, tmp_path):
    monkeypatch.chdir(TESTS_DIRECTORY)
    merged = sweep(slurm=3, slurm_options=["cpus-per-task=1", "mem=2G", "time=10"])
    assert len(list(get_entries_directory().glob("slurm/*/*_result.pkl"))) == 3
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "fresh"))
    assert_same_scores(merged, sweep(), atol=1e-3)
    with pytest.raises(InputError, match="SLURM refused"):
        sweep(slurm=2, slurm_options=["partition=nowhere"])
