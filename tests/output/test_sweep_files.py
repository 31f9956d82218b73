"""Saving and loading the result of a sweep."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from corpus_variants import VARIANTS, write_corpus
from hypothesis import given, settings
from hypothesis import strategies as st

import bioattn
from bioattn import InputError
from bioattn.output.serialization import serialize_dataset

LEADING_COLUMNS = (
    "task,attention,layer,depth,baseline,accuracy,gain,gain_low,gain_high,auc_baseline,auc,dprime,criterion"
)


@pytest.fixture(scope="module")
def result(sweep):
    return sweep(layers=[2, 3])


def test_save_result_writes_files_readable_by_xarray(result, tmp_path):
    bioattn.save_result(result, tmp_path)
    names = ["config.toml", "detection.nc", "readout.nc", "summary.csv", "sweep.pdf", "sweep.png"]
    assert sorted(file.name for file in tmp_path.glob("[!.]*")) == names
    assert (tmp_path / "summary.csv").read_text("utf-8-sig").startswith(f"{LEADING_COLUMNS},threshold_only,")
    with xr.open_dataset(tmp_path / "detection.nc") as saved:
        assert saved["score"].dims == ("attention", "layer", "beta", "category", "trial")
        assert json.loads(saved.attrs["config"])["layers"] == ["2", "3"]
        bioattn.save_result(result, tmp_path)  # while a notebook has the file open
        xr.testing.assert_identical(saved, result["detection"].to_dataset())
    pd.testing.assert_frame_equal(bioattn.summarize(bioattn.load_result(tmp_path)), bioattn.summarize(result))


@pytest.mark.usefixtures("skip_figures")
def test_load_result_round_trips_saved_result(sweep, tmp_path):
    small = {"layers": 3, "categories": "a", "trials": 4, "betas": 1}
    result = sweep(attention=["tuning", "tuning:shuffled"], set_sizes=[1, 2], seeds=[0, 1], **small)
    bioattn.save_result(result, tmp_path)
    loaded = bioattn.load_result(tmp_path)
    assert [task.attrs["format_version"] for task in loaded.values()] == [2, 2]
    xr.testing.assert_identical(loaded, result)


@pytest.mark.slow
def test_run_sweep_replaces_saved_result_only_with_superset_or_overwrite(sweep, result, tmp_path):
    bioattn.save_result(result, tmp_path)
    saved = (tmp_path / "detection.nc").read_bytes()
    for different in (
        {"seed": 1},
        {"layers": 3},
        {"betas": 0.5},
        {"task": "detection"},
        {"trials": 4},
        {"display": "array"},
    ):
        with pytest.raises(InputError, match="overwrite=True"):
            sweep(**{"layers": [2, 3], "out": tmp_path} | different)
    with pytest.raises(InputError, match="overwrite=True"):
        bioattn.save_result(result.isel(category=[0, 1, 2]), tmp_path)
    assert (tmp_path / "detection.nc").read_bytes() == saved
    sweep(layers="all", out=tmp_path)
    assert bioattn.load_result(tmp_path)["detection"].sizes["layer"] == 3
    sweep(task="detection", seed=1, out=tmp_path, overwrite=True)
    assert list(bioattn.load_result(tmp_path)) == ["detection"]


def test_save_result_rejects_user_file_and_unwritable_path(result, tmp_path):
    (tmp_path / "summary.csv").write_text("user content")
    with pytest.raises(InputError, match="overwrite=True"):
        bioattn.save_result(result, tmp_path)
    with pytest.raises(InputError, match="cannot write"):
        bioattn.save_result(result, tmp_path / "summary.csv" / "below")


def test_load_result_rejects_later_format(result, tmp_path):
    (tmp_path / "detection.nc").write_bytes(
        serialize_dataset(result["detection"].to_dataset().assign_attrs(format_version=99))
    )
    with pytest.raises(InputError, match="upgrade"):
        bioattn.load_result(tmp_path)


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(
    st.lists(
        st.text(st.characters(exclude_categories=["C"]), min_size=1), min_size=5, max_size=5, unique=True
    )
)
@pytest.mark.slow
def test_load_result_round_trips_unicode_labels(result, tmp_path_factory, labels):
    dataset = result["readout"].to_dataset().assign_coords(category=labels)
    dataset["source"] = dataset["source"].copy(data=np.resize(labels, dataset["source"].shape))
    (path := tmp_path_factory.mktemp("saved") / "readout.nc").write_bytes(serialize_dataset(dataset))
    xr.testing.assert_identical(bioattn.load_result(path)["readout"].to_dataset(), dataset)


@pytest.mark.parametrize(("modality", "model"), [("vision", "zoo:residual"), ("audio", "zoo:listener")])
@pytest.mark.slow
def test_run_sweep_summary_is_independent_of_corpus_variant(sweep, tmp_path, modality, model):
    summaries = {}
    for index, variant in enumerate(VARIANTS[modality]):
        data = write_corpus(tmp_path / str(index), modality, variant)
        table = bioattn.summarize(sweep(modality=modality, data=data, model=model, layers=2))
        summaries[variant] = table.drop(columns="data").to_csv()
    assert len(summaries) > 5
    assert [variant for variant, text in summaries.items() if text != summaries["clean"]] == []


@pytest.mark.slow
def test_save_result_compact_keeps_decisions_and_never_replaces_full_scores(sweep, tmp_path):
    result = sweep(attention=["tuning", "learned"], layers=[3, "together"], betas=[], categories=["a", "b"])
    bioattn.save_result(result, tmp_path / "small", compact=True)
    full, small = bioattn.summarize(result), bioattn.summarize(bioattn.load_result(tmp_path / "small"))
    columns = ["baseline", "accuracy", "gain_low", "hits", "accuracy_features"]
    pd.testing.assert_frame_equal(small[columns], full[columns])
    saved = bioattn.load_result(tmp_path / "small")["detection"]["score"]
    xr.testing.assert_allclose(saved, result["detection"]["score"], atol=1 / 16 + 1e-6, rtol=0)
    bioattn.save_result(result, tmp_path / "small")
    with pytest.raises(bioattn.InputError, match="different experiment"):
        bioattn.save_result(result, tmp_path / "small", compact=True)
