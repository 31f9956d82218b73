import pickle

import numpy as np
import pytest
import xarray as xr

from bioattn.attention.physiology.layer_dataset import LayerDataset, to_layer_dataset

AXES = ("stimulus", "channel", "row", "column")


@pytest.fixture
def recording():
    """The first layer's name is a prefix of the second's, and is also the name of a dimension."""
    rng = np.random.default_rng(0)
    layers = {
        name: xr.DataArray(rng.random((4, depth + 1, 2, 3)), dims=AXES, attrs={"depth": depth})
        for depth, name in enumerate(["row", "row_2"], 1)
    }
    return LayerDataset(layers, {"cue": ("stimulus", list("abab"))})


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x - 2 * x.mean() / x,
        lambda x: abs(-x) ** 2 > 0.5,
        lambda x: np.sqrt(x).clip(0.2, 0.8).astype("float32"),
        lambda x: x.where(x > 0.5).fillna(0),
        lambda x: x.where(x["cue"] == "a", drop=True),
        lambda x: x.isel(stimulus=[1, 2]).set_xindex("cue").sel(cue="a"),
        lambda x: x.groupby("cue").mean(),
        lambda x: xr.concat([x, x + 1], "beta"),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_layer_dataset_operation_commutes_with_layer_selection(recording, operation):
    xr.testing.assert_allclose(operation(recording)["row_2"], operation(recording["row_2"]))


def test_layer_dataset_returns_unprefixed_dimensions_from_every_accessor(recording):
    for layer in (recording["row"], recording[2], recording.row_2, *recording.values()):
        assert layer.dims == AXES
    means = recording.map(lambda layer: layer.mean(("row", "column")))
    np.testing.assert_array_equal(means["row_2"], recording[2].values.mean((2, 3)))
    assert "row_2_channel" in recording._repr_html_()


def test_layer_dataset_accepts_assignment_of_selected_layer(recording):
    doubled = 2 * recording
    for name in recording:
        recording[name] = 2 * recording[name]
    xr.testing.assert_equal(recording, doubled)


def test_layer_view_writes_to_dataset_but_its_copies_do_not(recording):
    recording["row"].values = np.ones(recording["row"].shape)
    for derived in (recording["row"].copy(), recording["row"].copy(deep=False), recording["row"] + 1):
        derived.values = np.zeros(derived.shape)
    assert (recording["row"] == 1).all()


def test_layer_dataset_round_trips_through_netcdf(recording, tmp_path):
    recording.to_netcdf(tmp_path / "recording.nc")
    xr.testing.assert_identical(to_layer_dataset(xr.load_dataset(tmp_path / "recording.nc")), recording)
