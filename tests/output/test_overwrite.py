"""Only files in the manifest are replaced, and without `overwrite` only by the same numbers."""

import shutil
import sys
from pathlib import Path

import pytest
import xarray as xr

import bioattn
from bioattn import InputError
from bioattn._core.output_manifest import MANIFEST_NAME
from bioattn.output.comparison import get_dataset_directory
from bioattn.output.serialization import read_dataset, serialize_dataset

FORMAT1 = Path(__file__).parent / "format1"
SMALL = {"task": "detection", "layers": 3, "betas": 1, "trials": 4, "categories": "a", "display": "array"}


pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture(scope="module")
def task(sweep):
    return sweep(**SMALL, refit=True)["detection"].to_dataset()


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.glob("[!.]*")}


@pytest.mark.parametrize("manifest", [None, "not JSON"])
def test_save_result_replaces_nothing_without_manifest(task, tmp_path, manifest):
    bioattn.save_result(task, tmp_path)
    (tmp_path / MANIFEST_NAME).unlink()
    if manifest:
        (tmp_path / MANIFEST_NAME).write_text(manifest)
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match=r"detection\.nc would be replaced.*checksum"):
        bioattn.save_result(task, tmp_path, overwrite=True)
    assert read_files(tmp_path) == expected
    xr.testing.assert_equal(bioattn.load_result(tmp_path)["detection"].to_dataset(), task)


def test_save_result_refuses_to_join_unlisted_task_file(task, tmp_path):
    shutil.copy(FORMAT1 / "sweep" / "readout.nc", tmp_path)
    with pytest.raises(InputError, match=r"readout\.nc would be replaced"):
        bioattn.save_result(task, tmp_path, overwrite=True)


@pytest.mark.parametrize("name", ["score", "score_refit"])
def test_save_result_refuses_different_scores_under_same_hashes(task, tmp_path, name):
    bioattn.save_result(task, tmp_path)
    changed = task.copy(deep=True)
    changed[name].values.flat[-1] += 0.05
    with pytest.raises(InputError, match="does not reproduce"):
        bioattn.save_result(changed, tmp_path)
    bioattn.save_result(changed, tmp_path, overwrite=True)
    xr.testing.assert_equal(bioattn.load_result(tmp_path)["detection"][name], changed[name])


def test_run_sweep_replaces_same_scores_under_different_hashes(sweep, task, tmp_path):
    older = task.assign(score=task["score"] + 1e-4).assign_attrs(experiment="older", code_digest="older")
    bioattn.save_result(older, tmp_path)
    sweep(**SMALL, refit=True, out=tmp_path)
    assert bioattn.load_result(tmp_path)["detection"].attrs["experiment"] == task.attrs["experiment"]


def test_run_sweep_extends_categories_conditions_and_seeds(sweep, tmp_path):
    sweep(**SMALL, set_sizes=2, out=tmp_path)
    sweep(**SMALL | {"categories": ["b", "a"]}, set_sizes=[2, 3], seeds=[0, 1], out=tmp_path)
    sizes = bioattn.load_result(tmp_path)["detection"].sizes
    assert (sizes["category"], sizes["trial"], sizes["seed"]) == (2, 8, 2)


@pytest.mark.parametrize("options", [{"seed": 1}, {"seeds": 1}, {"fit_items": 5}, {"trials": 8}])
def test_run_sweep_refuses_other_settings_before_scoring(sweep, task, tmp_path, monkeypatch, options):
    bioattn.save_result(task, tmp_path)
    monkeypatch.setattr("bioattn.api.score_and_extend_grids", None)
    with pytest.raises(InputError, match="different experiment"):
        sweep(**SMALL | options, refit=True, out=tmp_path)


@pytest.mark.parametrize(("name", "command"), [("tuning", "tuning"), ("training", "train")])
def test_dataset_directory_accepts_only_same_numbers(name, command, tmp_path):
    saved = read_dataset(FORMAT1 / name / f"{name}.nc")
    get_dataset_directory(tmp_path, command, saved, False).write({f"{name}.nc": serialize_dataset(saved)})
    rerun = saved.assign_attrs(experiment="another version's hash")
    skeleton = rerun.drop_vars(rerun.data_vars)
    for same in (skeleton, rerun):
        get_dataset_directory(tmp_path, command, same, False).check()
    for different in (skeleton.assign_attrs(model="other"), (saved + 0.1).assign_attrs(saved.attrs)):
        with pytest.raises(InputError, match="different experiment"):
            get_dataset_directory(tmp_path, command, different, False).check()


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_load_result_reads_file_that_cannot_be_locked(tmp_path):
    import fcntl

    with Path(shutil.copy(FORMAT1 / "sweep" / "detection.nc", tmp_path)).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert list(bioattn.load_result(tmp_path)) == ["detection"]


def test_load_result_reports_truncated_task_without_manifest(tmp_path):
    directory = shutil.copytree(FORMAT1 / "sweep", tmp_path / "sweep")
    (directory / "readout.nc").write_bytes((FORMAT1 / "sweep" / "readout.nc").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"readout\.nc is damaged"):
        bioattn.load_result(directory)
