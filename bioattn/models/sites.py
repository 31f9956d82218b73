"""`Site`: a tensor that attention can modulate. A *pattern* broadcasts to its (item, channel, *grid)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from bioattn._core.errors import InputError
from bioattn.models.tracing.hooks import Edit

AXIS_LABELS = {"freq": "frequency", "time": "time"}
"""The axes that a pattern can vary over, by the suffix of a mechanism's name."""


@dataclass(frozen=True)
class Site:
    """A tensor in the forward pass. Edits and methods always receive it with the item axis first."""

    name: str
    point: str
    """The call that produces the tensor, in the notation of `tracing.hooks`."""
    shape: tuple[int, ...]  # without the item axis
    channel_axis: int  # counted with the item axis first
    order: int = field(repr=False)
    """The index among all candidate sites, in execution order."""
    macs_before: int = field(repr=False)
    """Multiply-accumulates per item up to this site."""
    is_rectifier_output: bool = False
    item_axis: int = 0  # in the model's own layout: 1 in time-first blocks
    is_sequence: bool = False
    """Whether the tensor is known to hold a layer's channels for each of several frames or tokens."""
    patches: tuple[int, ...] = ()
    """(rows, columns), if the last tokens form a grid. Special tokens precede them."""
    axes: tuple[str, ...] = ()
    """The names of the grid axes, if known: (row, column), (freq, time) or (time,)."""
    patches_reach_features: bool = field(default=True, repr=False)
    """False if the features depend only on the special tokens, as at the last block of a ViT."""

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis - 1]

    @property
    def extent(self) -> tuple[int, ...]:
        """The tensor's shape without the item and channel axes."""
        return tuple(size for axis, size in enumerate(self.shape, 1) if axis != self.channel_axis)

    @property
    def grid(self) -> tuple[int, ...]:
        """The (rows, columns) of patches if the tokens form a grid, and otherwise `extent`."""
        return self.patches or self.extent

    @property
    def map_shape(self) -> tuple[int, int, int]:
        """The (channel, row, column) shape that an attention module receives. A sequence has one row."""
        *rows, columns = self.extent or (1,)
        return self.channels, math.prod(rows), columns

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The dimension names of the extent in recordings."""
        if len(self.extent) == 1:
            return self.axes if self.axes == ("time",) else ("token",)
        if len(self.extent) == 2:
            return ("row", "column")
        return tuple(f"axis{index}" for index in range(len(self.extent)))

    def with_channel_axis(self, axis: int) -> "Site":
        """Return a copy whose channels are on `axis`, which is counted in the model's own layout."""
        ndim = len(self.shape) + 1
        if not -ndim <= axis < ndim or axis % ndim == self.item_axis:
            raise InputError(f"channel_axis must be a non-item axis of {self.name} ({ndim} axes); got {axis}")
        other_axes = [other for other in range(ndim) if other != self.item_axis]
        return replace(self, channel_axis=1 + other_axes.index(axis % ndim))

    def adapt_edit(self, edit: Edit) -> Edit:
        """Wrap an edit that expects the item axis first, so that it applies to the model's own layout."""
        if self.item_axis == 0:
            return edit
        return lambda x: edit(x.movedim(self.item_axis, 0)).movedim(0, self.item_axis).contiguous()

    def get_pattern_grid(self, axes: str | None) -> tuple[int, ...]:
        """Return `grid` with length 1 on every axis but the one named `axes`: "freq", "time" or None."""
        return tuple(size if index == self._find_axis(axes) else 1 for index, size in enumerate(self.grid))

    def count_units(self, axes: str | None) -> int:
        """Return channels × the length of the grid axis `axes` ("freq" or "time"), or × 1 for None."""
        return self.channels * math.prod(self.get_pattern_grid(axes))

    def mean(self, activity: Tensor, axes: str | None = None) -> Tensor:
        """Average over all grid axes but `axes` ("freq", "time" or None), giving float32 (item, unit)."""
        retained = self._find_axis(axes)
        if self.patches and retained is not None:
            tokens = activity.movedim(self.channel_axis, -1)[:, -math.prod(self.patches) :]
            patches = tokens.unflatten(1, self.patches)  # (item, row, column, channel)
            return patches.mean(2 if retained == 0 else 1, dtype=torch.float32).flatten(1)
        extent_axes = [axis for axis in range(1, len(self.shape) + 1) if axis != self.channel_axis]
        reduced = [axis for index, axis in enumerate(extent_axes) if index != retained]
        means = activity.mean(reduced, keepdim=True, dtype=torch.float32) if reduced else activity.float()
        return means.movedim(self.channel_axis, -1).flatten(1)

    def average_within_box(self, activity: Tensor, box: Sequence[float]) -> Tensor:
        """Return (item, channel) means of the units overlapping `box`: (top, bottom, left, right), 0 to 1."""
        if not self.axes or tuple(box) == (0, 1, 0, 1):  # without named axes, every unit is averaged
            return self.mean(activity)
        maps = activity.movedim(self.channel_axis, 1)
        if self.patches:
            maps = maps[..., -math.prod(self.patches) :].unflatten(2, self.patches)
        maps = maps.unsqueeze(2) if maps.ndim == 3 else maps
        (top, bottom, left, right), (height, width) = box, maps.shape[2:]
        rows = slice(math.floor(top * height), math.ceil(bottom * height))
        columns = slice(math.floor(left * width), math.ceil(right * width))
        return maps[:, :, rows, columns].mean((2, 3), dtype=torch.float32)

    def reshape_to_pattern(self, values: Tensor, axes: str | None = None) -> Tensor:
        """View (item, unit) `values` as (item, channel, *grid), with length 1 on grid axes but `axes`."""
        # Channels-last, like activity: multiplying mismatched layouts is several times slower.
        return values.reshape(len(values), *self.get_pattern_grid(axes), self.channels).movedim(-1, 1)

    def expand_to_extent(self, pattern: Tensor) -> Tensor:
        """Map (item, channel, *grid) to (item, channel, *extent). Special tokens get 0 if patches vary."""
        if not self.patches:
            return pattern
        if pattern.shape[2:] == (1, 1):
            return pattern[..., 0]
        tokens = pattern.expand(-1, -1, *self.patches).movedim(1, -1).flatten(1, 2)
        return functional.pad(tokens, (0, 0, self.extent[0] - tokens.shape[1], 0)).movedim(-1, 1)

    def broadcast_to_activity(self, values: Tensor, axes: str | None = None) -> Tensor:
        """Reshape (item, unit) `values`, as `mean(activity, axes)` returns, to broadcast with activity."""
        return self.expand_to_extent(self.reshape_to_pattern(values, axes)).movedim(1, self.channel_axis)

    def _find_axis(self, name: str | None) -> int | None:
        """Return the index of the grid axis called `name`, or None if there is no such axis."""
        return self.axes.index(name) if name in self.axes else None
