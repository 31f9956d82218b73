"""Dataflow analyses, each of which propagates one property of tensors through the calls of a forward pass."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bioattn.models.sites import Site
from bioattn.models.tracing.hooks import RECTIFIERS, WEIGHTED_FUNCTIONS, FunctionCall
from bioattn.models.tracing.output_tensors import find_tensors

CONVERSIONS_FROM_TENSOR = {"numpy", "tolist", "item", "__array", "__float", "__int"}
GRADIENT_STOPS = {"detach", "data"}

CONVOLUTIONS = [f"{kind}{ndim}d" for kind in ("conv", "conv_transpose") for ndim in (1, 2, 3)]
DENSE_LAYERS = ["linear", "lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"]
LAYER_CHANNEL_AXES = dict.fromkeys(CONVOLUTIONS, 1) | dict.fromkeys(DENSE_LAYERS, -1)
NORM_CHANNEL_AXES = {"batch_norm": 1, "group_norm": 1, "instance_norm": 1, "layer_norm": -1, "rms_norm": -1}
MATRIX_PRODUCTS = {"matmul", "__matmul", "bmm", "baddbmm", "einsum"}
"""The axes of their outputs are unrelated to those of their inputs."""

THRESHOLD_FUNCTIONS = RECTIFIERS | {
    *("threshold", "_threshold", "clamp", "clamp_min", "clip", "maximum", "softshrink", "hardshrink"),
    *("gt", "ge", "lt", "le", "__gt", "__ge", "__lt", "__le", "heaviside", "sign", "round", "floor"),
}
ROUNDING_TOLERANCE = 1e-6

HIDDEN_LAYER_CONSUMERS = RECTIFIERS | WEIGHTED_FUNCTIONS | {"batch_norm", "layer_norm", "rms_norm"}


class Reachability:
    """Tracks which sites each tensor is computed from, as a bit mask indexed by `Site.order`."""

    def __init__(self, *, for_gradients: bool = False) -> None:
        """Start with no sites. With `for_gradients`, only differentiable paths count."""
        self._for_gradients = for_gradients
        self._tensor_masks = WeakIdKeyDictionary()
        self._site_masks: dict[int, int] = {}
        self._converted_mask = 0  # values converted to NumPy or Python may re-enter in any later tensor

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_tensor_masks": None}  # needed only during the pass

    def has_path(self, source: Site, target: Site) -> bool:
        """Return whether `target` is `source` or is computed from it."""
        return bool(self._site_masks[target.order] >> source.order & 1)

    def add_site(self, site: Site, activity: Tensor) -> None:
        """Register the tensor `activity` as `site`, and record which sites it is computed from."""
        self._tensor_masks[activity] = self._get_mask(activity) | 1 << site.order
        self._site_masks[site.order] = self._tensor_masks[activity] | self._converted_mask

    def add_call(self, call: FunctionCall) -> None:
        """Mark the tensors that `call` returns or writes to as computed from its inputs' source sites."""
        if self._for_gradients and call.name in GRADIENT_STOPS:
            return
        mask = 0
        for tensor in _list_tensors(call.args):
            mask |= self._get_mask(tensor)
        if call.name in CONVERSIONS_FROM_TENSOR and not self._for_gradients:
            self._converted_mask |= mask
        for output in _list_tensors(call.args[0] if call.name == "__setitem" else call.output):
            self._tensor_masks[output] = mask
            if output._base is not None and any(output is argument for argument in call.args):
                self._tensor_masks[output._base] = mask  # modified in place, through a view

    def _get_mask(self, tensor: Tensor) -> int:
        """Return the bit mask of the sites that `tensor`, or its base if it is a view, is computed from."""
        mask: int = self._tensor_masks.get(tensor, 0)
        return mask if tensor._base is None else mask | self._tensor_masks.get(tensor._base, 0)


class ChannelAxisTracker:
    """Tracks which axis of each tensor holds the channels of the layer that produced it."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._axes = WeakIdKeyDictionary()  # a last axis is stored as -1, to survive reshapes of the others
        self._last_layer_axis = 1

    def is_tracked(self, activity: Tensor) -> bool:
        """Return whether the channel axis of the tensor `activity` is known."""
        return activity in self._axes

    def get_axis(self, activity: Tensor) -> int:
        """Return the channel axis of `activity` or, if it is not tracked, that of the most recent layer."""
        return self._axes.get(activity, self._last_layer_axis) % activity.ndim

    def add_call(self, call: FunctionCall) -> None:
        """Derive the channel axis of each output from the type of layer, or else from the largest input."""
        tracked_inputs = list(filter(self.is_tracked, _list_tensors(call.args)))
        for output in _list_tensors(call.output):
            if call.name in LAYER_CHANNEL_AXES:
                axis = LAYER_CHANNEL_AXES[call.name]
            elif tracked_inputs and call.name not in MATRIX_PRODUCTS:
                source = max(tracked_inputs, key=Tensor.numel)
                axis = _map_axis(source, self._axes[source], output)
            elif call.name in NORM_CHANNEL_AXES:  # only a convention, so earlier layers take precedence
                axis = NORM_CHANNEL_AXES[call.name]
            else:
                continue
            # Only maps are tracked, and not vectors that have one value per channel.
            if output.ndim > max(axis, 1) and output.numel() > self._batch_size * output.shape[axis]:
                self._axes[output] = -1 if axis == output.ndim - 1 else axis
                if call.name in LAYER_CHANNEL_AXES:
                    self._last_layer_axis = axis


class StimulusDependence:
    """Tracks which tensors depend on the stimulus, by comparing the two items of a probe batch.

    The call graph would link `0 * x` and `zeros_like(x)` to the stimulus. A threshold that both probes stay
    below counts as dependent, with all that is computed from it, since another stimulus may exceed it.
    """

    def __init__(self) -> None:
        self._subthreshold = WeakIdKeyDictionary()
        # Stored when a tensor is created, since an in-place rectifier overwrites its input.
        self._items_differ = WeakIdKeyDictionary()

    def is_dependent(self, activity: Tensor, item_axis: int) -> bool:
        """Return whether the two items on `item_axis` of `activity` differ, or could above a threshold."""
        return activity in self._subthreshold or _is_different_along(activity, item_axis)

    def add_call(self, call: FunctionCall) -> None:
        """Record whether the items of each output differ, or are equal only because of a threshold."""
        inputs = _list_tensors(call.args)
        has_subthreshold_input = any(tensor in self._subthreshold for tensor in inputs)
        is_threshold = call.name in THRESHOLD_FUNCTIONS and any(map(self._items_differ.get, inputs))
        for output in _list_tensors(call.output):
            # The item axis of an arbitrary tensor is unknown, so every axis of length 2 is compared.
            axes = [axis for axis, size in enumerate(output.shape) if size == 2]
            self._items_differ[output] = bool(axes) and all(_is_different_along(output, a) for a in axes)
            if has_subthreshold_input or (is_threshold and axes and not self._items_differ[output]):
                self._subthreshold[output] = True


class ClassifierTracker:
    """Finds classifiers: dense layers on a flat input whose output reaches no further layer."""

    def __init__(self) -> None:
        self.classifier_inputs: list[Site] = []
        # For each tensor: the input site and the output size of each candidate that it is computed from.
        self._candidates = WeakIdKeyDictionary()

    def add_candidate(self, input_site: Site, output: Tensor) -> None:
        """Treat the layer from `input_site` to `output` as a classifier until a later call rules it out."""
        self.classifier_inputs.append(input_site)
        self._candidates[output] = {input_site: output.numel()}

    def add_call(self, call: FunctionCall) -> None:
        """Discard candidate classifiers whose output `call` feeds to a layer, or uses to scale a map."""
        output_sizes: dict[Site, int] = {}
        for tensor in _list_tensors(call.args):
            output_sizes |= self._candidates.get(tensor, {})
        for output in _list_tensors(call.output):
            for site, size in list(output_sizes.items()):
                # Squeeze-and-excitation is an example of a dense layer that scales a map.
                if call.name in HIDDEN_LAYER_CONSUMERS or (output.ndim > 2 and output.numel() > size):
                    del output_sizes[site]
                    self.classifier_inputs = [other for other in self.classifier_inputs if other != site]
            self._candidates[output] = output_sizes


def _list_tensors(container: Any) -> list[Tensor]:
    return list(find_tensors(container).values())


def _map_axis(source: Tensor, axis: int, output: Tensor) -> int:
    """Return the axis of `output` that corresponds to `axis` of `source`, from which it was computed."""
    old_layout, new_layout = (list(zip(x.shape, x.stride(), strict=True)) for x in (source, output))
    if output._base is not None and old_layout != new_layout and sorted(old_layout) == sorted(new_layout):
        return new_layout.index(old_layout[axis])  # a permuted view
    matches = [index for index, size in enumerate(output.shape) if index > 0 and size == source.shape[axis]]
    return matches[0] if output.ndim != source.ndim and len(matches) == 1 else axis


def _is_different_along(tensor: Tensor, axis: int) -> bool:
    """Return whether `tensor`'s two slices along `axis`, of length 2, differ by more than rounding error."""
    first, second = (tensor if tensor.is_complex() else tensor.float()).unbind(axis)
    difference = (first - second).abs().sum()
    return not bool(difference.isfinite() & (difference <= ROUNDING_TOLERANCE * first.abs().sum()))
