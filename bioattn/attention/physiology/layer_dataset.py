"""An xarray dataset with one variable per layer, which hides the layer prefix of dimension names."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

LAYER_DIMENSIONS = ("channel", "row", "column", "freq", "time", "token", "axis0", "axis1", "axis2")
"""The dimensions whose sizes differ between layers."""


class _LayerView(xr.Variable):
    """A layer with unprefixed dimensions. Assigning its data or attributes also updates its `source`."""

    __slots__ = ("source",)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("data", "attrs") and hasattr(self, "source"):  # copies and derived values have no source
            setattr(self.source, name, value)


class LayerDataset(xr.Dataset):
    """A dataset whose layers differ in size, and so have prefixed dimensions such as `conv6_row`."""

    __slots__ = ()

    def __init__(self, data_vars: Any = None, coords: Any = None, attrs: Any = None) -> None:
        super().__init__(_prefix_dimensions(data_vars or {}), coords, attrs)

    def __getitem__(self, key: Any) -> Any:
        """Select layers by name or depth. A single layer has unprefixed dimensions, such as `row`."""
        names_by_depth = {layer.attrs.get("depth"): name for name, layer in self.variables.items()}
        if isinstance(key, int | np.integer):
            key = names_by_depth.get(key, key)
        elif isinstance(key, list):
            key = [names_by_depth.get(layer, layer) for layer in key]
        stored = super().__getitem__(key)
        if not isinstance(stored, xr.DataArray):
            return stored
        renames = {f"{key}_{dim}": dim for dim in LAYER_DIMENSIONS if f"{key}_{dim}" in stored.dims}
        layer = stored.rename(renames)
        if renames:
            layer._variable = view = _LayerView(layer.dims, layer.data, layer.attrs, layer.encoding)
            view.source = stored.variable
        return layer

    def update(self, other: Any) -> Any:
        """Add the layers in `other`, with prefixed dimensions. xarray routes every assignment here."""
        return super().update(other if isinstance(other, xr.Dataset) else _prefix_dimensions(other))


def to_layer_dataset(dataset: xr.Dataset) -> LayerDataset:
    """Convert a dataset of layers, such as one from a file or an xarray function, to a `LayerDataset`."""
    return LayerDataset({name: dataset.variables[name] for name in dataset}, dataset.coords, dataset.attrs)


def _prefix_dimensions(layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return `layers` with any of `LAYER_DIMENSIONS` renamed, as from `row` to `conv6_row`."""
    prefixed = dict(layers)
    for name, layer in layers.items():
        if renames := {dim: f"{name}_{dim}" for dim in getattr(layer, "dims", ()) if dim in LAYER_DIMENSIONS}:
            prefixed[name] = xr.DataArray(layer).rename(renames)
    return prefixed


def _wrap_dataset_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `xr.Dataset` so that any dataset it returns is a `LayerDataset`."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        return to_layer_dataset(result) if isinstance(result, xr.Dataset) else result

    return wrapper


# These return a base Dataset, whose prefixed dimensions would broadcast against unprefixed ones, not align.
_ARITHMETIC = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")]
_LOGIC = [f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "and", "or")]
_ELEMENTWISE = ["__array_ufunc__", "where", "clip", "fillna", "astype", "isnull", "notnull"]
for _name in _ARITHMETIC + _LOGIC + _ELEMENTWISE:
    setattr(LayerDataset, _name, _wrap_dataset_method(getattr(xr.Dataset, _name)))
