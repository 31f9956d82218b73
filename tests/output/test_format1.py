"""Results in format 1 load with all of their contents.

bioattn 0.1.0 wrote the files in format1/, and contents.json is what it read back from them.
"""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bioattn
from bioattn.output.poster.render import BUNDLED_RESULTS
from bioattn.output.serialization import read_dataset

FORMAT1 = Path(__file__).parent / "format1"
CONTENTS = json.loads((FORMAT1 / "contents.json").read_text("utf-8"))


def load_dataset(file):
    if file.stem in ("detection", "readout"):
        return bioattn.load_result(file)[file.stem].to_dataset()
    return read_dataset(file)


@pytest.mark.parametrize("name", CONTENTS)
def test_format1_file_loads_with_saved_contents(name):
    xr.testing.assert_identical(load_dataset(FORMAT1 / name), xr.Dataset.from_dict(CONTENTS[name]))


def test_format1_results_summarize_to_saved_tables():
    table = bioattn.summarize(bioattn.load_result(FORMAT1 / "sweep"))
    saved = pd.read_csv(FORMAT1 / "sweep" / "summary.csv", dtype={"layer": str})
    columns = ["task", "layer", "baseline", "auc_baseline", "n_trials"]
    pd.testing.assert_frame_equal(table[columns], saved[columns], check_dtype=False)
    table = bioattn.summarize_training(read_dataset(FORMAT1 / "training" / "training.nc"))
    np.testing.assert_allclose(table["accuracy"], pd.read_csv(FORMAT1 / "training/training.csv")["accuracy"])


@pytest.mark.slow
def test_bundled_results_load_completely():
    files = sorted(BUNDLED_RESULTS.glob("**/*.nc"))
    assert len(files) > 40
    for file in files:
        dataset = load_dataset(file)
        with h5py.File(file) as raw:
            # netCDF keeps an axis with no coordinates as an array too.
            stored = {
                name for name in raw if b"not a netCDF variable" not in raw[name].attrs.get("NAME", b"")
            }
            assert stored <= set(dataset.variables), file
            assert set(raw.attrs) - {"_NCProperties", "coordinates"} <= set(dataset.attrs), file
        if "swept" in dataset:
            scored = dataset["score"].notnull().any(set(dataset["score"].dims) - set(dataset["swept"].dims))
            assert (scored >= dataset["swept"]).all(), file
    for directory in {file.parent for file in files if file.name == "readout.nc"}:
        assert "readout" in bioattn.load_result(directory)
