"""Metrics of tuning quality, and of how attention changes recorded responses."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bioattn._core.errors import InputError
from bioattn._core.validation import validate_integer
from bioattn.analysis.results import Layer, find_layer
from bioattn.attention.physiology.layer_dataset import to_layer_dataset
from bioattn.attention.tuning import tuning_values

SHUFFLE_COUNT = 20
_PRODUCERS = {"category": "compute_tuning", "item": "measure_responses"}


def assess_tuning(responses: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Test whether each layer's tuning exceeds that under shuffled labels.

    Args:
        responses: The result of `measure_responses`.
        seed: For the shuffles and the halves; 0 by default.

    Returns:
        By layer: `quality`, the mean over maps of the largest |f|; `quality_shuffled`, the same under
        shuffled labels; `tuned`, the fraction of maps above the 95th percentile of the shuffles;
        `reliability`, the correlation between the f of two random halves of each category's items; and
        `dead`, the fraction of maps that are constant, which the other metrics exclude.
    """
    _validate_datasets("item", responses=responses)
    rng, labels = np.random.default_rng(validate_integer("seed", seed, 0)), responses["category"].values
    if np.unique(labels, return_counts=True)[1].min() < 2:
        raise InputError("responses must have at least 2 items of every category")
    shuffles = [rng.permutation(labels) for _ in range(SHUFFLE_COUNT)]
    in_first_half = pd.Series(rng.random(len(labels))).groupby(labels).rank().to_numpy() % 2 == 1

    def assess_layer(name: str) -> dict[str, float]:
        is_varying = np.ptp(responses[name].values, axis=0) > 0
        means = responses[name].values[:, is_varying]
        quality = tuning_values(means, labels).abs().max()
        null_quality = np.concatenate([tuning_values(means, shuffle).abs().max() for shuffle in shuffles])
        halves = [tuning_values(means[mask], labels[mask]) for mask in (in_first_half, ~in_first_half)]
        return {
            "quality": quality.mean(),
            "quality_shuffled": null_quality.mean(),
            "tuned": (quality > np.quantile(null_quality, 0.95)).mean(),
            "reliability": np.corrcoef([np.ravel(half) for half in halves])[0, 1],
            "dead": 1 - is_varying.mean(),
        }

    return _map_layers(assess_layer, responses)


def correlate_tuning(first: xr.Dataset, second: xr.Dataset) -> xr.DataArray:
    """Correlate the f of two sources over channels, such as tuning and gradient values.

    Args:
        first: A result of `compute_tuning`.
        second: Another result of `compute_tuning`, for the same network.

    Returns:
        (layer, category) correlations, for the layers and categories that both have.
    """
    _validate_datasets("category", first=first, second=second)
    first, second = to_layer_dataset(first), to_layer_dataset(second)
    shared = first[[name for name in first if name in second]]
    if not shared or any(first[name].dims != second[name].dims for name in shared):
        raise InputError("first and second need a layer in common, and the same axes: channel, freq or time")

    def correlate_layer(name: str) -> dict[str, Any]:
        return {"correlation": xr.corr(first[name], second[name], dim=first[name].dims[1:])}

    return _map_layers(correlate_layer, shared)["correlation"]


def fit_feature_similarity(tuning: xr.Dataset, unattended: xr.Dataset, attended: xr.Dataset) -> xr.Dataset:
    """Fit the feature-similarity model, which predicts a slope below 0 and an intercept above 1.

    For each map, a line is fitted to attended ÷ unattended activity against the rank of the category, from 0
    for its most preferred. Categories that leave a map silent have no ratio.

    Args:
        tuning: The result of `compute_tuning`, with the attended layer and all later ones.
        unattended: The result of `measure_responses` with no `layer`.
        attended: The same with a `layer`, and each item cued with its own category.

    Returns:
        (layer, channel) `slope` and `intercept` from the attended layer on; NaN as padding or under 3 ratios.
    """
    _validate_datasets("category", tuning=tuning)

    def fit_layer(name: str) -> dict[str, Any]:
        if name not in tuning:
            raise InputError(f"tuning lacks {name}; it must have the attended layer and all later ones")
        unattended_means, attended_means = (
            pd.DataFrame(responses[name].values).groupby(responses["category"].values).mean()
            for responses in (unattended, attended)
        )
        ratio = attended_means / unattended_means.where(unattended_means > 0)
        preference = pd.DataFrame(tuning[name].sel(category=list(ratio.index)).values, index=ratio.index)
        rank = (preference.rank(ascending=False) - 1).where(ratio.notna())
        covariance = ((rank - rank.mean()) * (ratio - ratio.mean())).mean()
        slope = covariance / rank.var(ddof=0).where(rank.count() > 2)
        coefficients = {"slope": slope, "intercept": ratio.mean() - slope * rank.mean()}
        return {key: xr.DataArray(values.rename_axis("channel")) for key, values in coefficients.items()}

    return _map_layers(fit_layer, _select_affected_layers(unattended, attended))


def measure_modulation(unattended: xr.Dataset, attended: xr.Dataset) -> xr.Dataset:
    """Measure how much attention changed the responses of each layer.

    Args:
        unattended: The result of `measure_responses` with no `layer`.
        attended: The same with a `layer`.

    Returns:
        By layer, from the attended one on: `change`, the mean absolute change in a map's response divided by
        the mean response; `ratio`, the attended mean divided by the unattended mean; and `silenced`, the
        fraction of active maps that attention set to 0.
    """

    def measure_layer(name: str) -> dict[str, float]:
        baseline, modulated = unattended[name].values.astype(float), attended[name].values
        return {
            "change": np.abs(modulated - baseline).mean() / np.abs(baseline).mean(),
            "ratio": np.abs(modulated).mean() / np.abs(baseline).mean(),
            "silenced": (modulated[baseline != 0] == 0).mean(),
        }

    return _map_layers(measure_layer, _select_affected_layers(unattended, attended))


def preferred_items(responses: xr.Dataset, layer: Layer, channel: int, count: int = 8) -> xr.DataArray:
    """Find the items that evoke the largest responses in one feature map.

    Args:
        responses: The result of `measure_responses`.
        layer: A depth from 1, or a name.
        channel: The index of the map, from 0.
        count: The number of items; 8 by default.

    Returns:
        The responses in descending order, with their `category`, and `item` ids that `make_stimuli` takes.
    """
    _validate_datasets("item", responses=responses)
    name = find_layer({str(name): maps.attrs["depth"] for name, maps in responses.data_vars.items()}, layer)
    if validate_integer("channel", channel, 0) >= responses[name].shape[1]:
        raise InputError(f"channel must be from 0 to {responses[name].shape[1] - 1} at {name}; got {channel}")
    map_responses = responses[name][:, channel]
    return map_responses.sortby(map_responses, ascending=False)[: validate_integer("count", count, 1)]


def _validate_datasets(row_dim: str, **arguments: Any) -> None:
    """Raise an `InputError` unless each of `arguments` is a dataset with `row_dim`: `category` or `item`."""
    for name, dataset in arguments.items():
        if not isinstance(dataset, xr.Dataset) or row_dim not in dataset.dims:
            raise InputError(f"{name} must be the dataset that {_PRODUCERS[row_dim]} returns")


def _select_affected_layers(unattended: xr.Dataset, attended: xr.Dataset) -> xr.Dataset:
    """Check that the responses differ only in attention; return `attended` from its attended layer on."""
    _validate_datasets("item", unattended=unattended, attended=attended)
    is_same_network = unattended.attrs["weights_digest"] == attended.attrs["weights_digest"]
    if not (is_same_network and np.array_equal(unattended["item"], attended["item"])):
        raise InputError("unattended and attended must be recordings of the same items in the same network")
    if "attended_layer" in unattended.attrs or "attended_layer" not in attended.attrs:
        raise InputError("pass the unattended recording first, and then one measured with layer= set")
    first_layer = attended.attrs["attended_layer"].partition("+")[0]  # of a set such as `conv3+conv4`
    names = list(attended.data_vars)
    return attended[names[names.index(first_layer) :]]


def _map_layers(function: Callable[[str], dict[str, Any]], dataset: xr.Dataset) -> xr.Dataset:
    """Call `function` with each layer's name, and concatenate the variables it returns along `layer`."""
    names = [str(name) for name in dataset.data_vars]
    results = [xr.Dataset(function(name)) for name in names]
    stacked = xr.concat(results, "layer", data_vars="all", coords="minimal", compat="override", join="outer")
    depths = [dataset[name].attrs["depth"] for name in names]
    return stacked.assign_coords(layer=names, depth=("layer", depths)).assign_attrs(dataset.attrs)
