"""Discover the tensors of a model that can be sites or features, by tracing forward passes."""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from bioattn.models.sites import Site
from bioattn.models.tracing import dataflow, hooks
from bioattn.models.tracing.graph_hash import CallTrace
from bioattn.models.tracing.output_tensors import format_key_path


@dataclass
class ModelGraph:
    """The candidate sites of a model and the paths between them. It holds no tensors."""

    paths: dataflow.Reachability
    gradient_paths: dataflow.Reachability
    candidates: dict[str, Site] = field(default_factory=dict)
    """By point: every tensor that can be named as a site."""
    default_sites: list[Site] = field(default_factory=list)
    """The block outputs of a transformer, or else the outputs of the rectifiers that act on maps."""
    outputs: list[Site] = field(default_factory=list)  # those that the model returns
    classifier_inputs: list[Site] = field(default_factory=list)
    conv_widths: dict[str, float] = field(default_factory=dict)
    """By point: the output width of the last 2-D convolution before it, or infinity if there is none."""
    constant_points: set[str] = field(default_factory=set)  # independent of the stimulus
    macs: int = 0  # multiply-accumulates per item
    trace_hash: str = ""
    """Detects later changes to the model's layers or calls."""

    def is_constant(self, site: Site, features: Site) -> bool:
        """Return whether `site` ignores the stimulus. The test is inconclusive if `features` does too."""
        return site.point in self.constant_points and features.point not in self.constant_points

    def is_attendable(self, site: Site, features: Site) -> bool:
        """Return whether `site` lies on a path from the stimulus to `features`."""
        return self.paths.has_path(site, features) and not self.is_constant(site, features)


def trace_model_graph(model: nn.Module, inputs: Tensor, larger_inputs: Tensor) -> ModelGraph:
    """Trace `model`'s candidate sites on a batch of two `inputs`. `larger_inputs` reveal the item axis."""
    builder = _GraphBuilder(model, inputs, larger_inputs)
    hooks.trace_forward(model, inputs, builder.add_event)
    graph, map_sites = builder.graph, [site for site in builder.rectifier_sites if math.prod(site.extent) > 1]
    graph.default_sites = builder.block_sites or map_sites
    graph.classifier_inputs = builder.classifiers.classifier_inputs
    graph.trace_hash = builder.trace.hash_with_modules()
    return graph


class _GraphBuilder:
    """Builds a `ModelGraph` from the events of one forward pass."""

    def __init__(self, model: nn.Module, inputs: Tensor, larger_inputs: Tensor) -> None:
        """Prepare for a pass on `inputs`. Run `larger_inputs`, a larger batch, to reveal each item axis."""
        self.model = model
        self.graph = ModelGraph(dataflow.Reachability(), dataflow.Reachability(for_gradients=True))
        self.batch_size, self.larger_batch_size = len(inputs), len(larger_inputs)
        self.larger_shapes = _record_shapes(model, larger_inputs)
        self.trace = CallTrace(model, inputs)
        self.channel_axes = dataflow.ChannelAxisTracker(self.batch_size)
        self.dependence, self.classifiers = dataflow.StimulusDependence(), dataflow.ClassifierTracker()
        self.rectifier_sites: list[Site] = []
        self.block_sites: list[Site] = []
        self.last_rectifier_output: Tensor | None = None
        self.conv_width = math.inf

    def add_event(self, event: hooks.Event) -> None:
        """Update the dataflow analyses, and add any candidate site that `event` produces."""
        self.trace.add(event)
        if isinstance(event, hooks.ModuleOutput):
            self._add_module_output(event)
            return
        reachabilities = (self.graph.paths, self.graph.gradient_paths)
        for tracker in (self.channel_axes, self.dependence, self.classifiers, *reachabilities):
            tracker.add_call(event)
        if event.point and event.name in hooks.WEIGHTED_FUNCTIONS:
            self._add_weighted_call(event.point, event)
        elif event.point and (site := self._add_candidate(event.point, event.output, is_rectifier=True)):
            self.rectifier_sites.append(site)
            self.last_rectifier_output = event.output

    def _add_weighted_call(self, point: str, call: hooks.FunctionCall) -> None:
        """Count the MACs of a conv or dense `call` at `point`. Flat input makes it a classifier candidate."""
        inputs, fan_in = call.args[0], call.args[1][0].numel()
        is_flat = inputs.numel() == self.batch_size * fan_in
        if is_flat and (site := self._add_candidate(hooks.get_input_point(point), inputs)):
            self.classifiers.add_candidate(site, call.output)
        if call.name == "conv2d" and call.output.shape[-2] > 1:
            self.conv_width = call.output.shape[-1]
        self.graph.macs += call.output.numel() * fan_in // self.batch_size

    def _add_module_output(self, event: hooks.ModuleOutput) -> None:
        """Add the tensor of `event` as a candidate site, named after the module that returned it."""
        point, module, key_path, activity = event
        name = point
        if module is self.model:
            name = f"output{format_key_path(key_path)}"
        elif point.partition("#")[0].isdigit():  # an index in a Sequential would be parsed as a depth
            name = type(module).__name__.lower() + point

        if activity is self.last_rectifier_output and module is not self.model and not any(module.children()):
            # A rectifier module, such as nn.ReLU: its function call is already a site, which takes its name.
            self.rectifier_sites[-1] = replace(self.rectifier_sites[-1], name=name)
            self.graph.candidates[point], self.last_rectifier_output = self.rectifier_sites[-1], None
        elif site := self._add_candidate(point, activity):
            site = self.graph.candidates[point] = replace(site, name=name)
            if module is self.model:
                self.graph.outputs.append(site)
            if is_transformer_block(module) and not point.endswith("]"):
                self.block_sites.append(site)

    def _add_candidate(self, point: str, activity: Tensor, is_rectifier: bool = False) -> Site | None:
        """Add and return the site at `point`, or return None unless `activity` is a batch of float arrays."""
        graph, item_axis = self.graph, self._find_item_axis(point, activity)
        if item_axis is None or activity.ndim < 2 or not activity.is_floating_point():
            return None
        other_axes = [axis for axis in range(activity.ndim) if axis != item_axis]
        shape = tuple(activity.shape[axis] for axis in other_axes)
        channel_axis = self.channel_axes.get_axis(activity)
        has_channels = self.channel_axes.is_tracked(activity) and channel_axis != item_axis
        site = graph.candidates[point] = Site(
            name=point.removeprefix(":").replace(":", "."),
            point=point,
            shape=shape,
            channel_axis=len(shape) if channel_axis == item_axis else 1 + other_axes.index(channel_axis),
            order=len(graph.candidates),
            macs_before=graph.macs,
            is_rectifier_output=is_rectifier,
            item_axis=item_axis,
            is_sequence=has_channels and len(shape) == 2 and activity.shape[channel_axis] > 1,
        )
        graph.conv_widths[point] = self.conv_width
        if not self.dependence.is_dependent(activity, item_axis):
            graph.constant_points.add(point)
        graph.paths.add_site(site, activity)
        graph.gradient_paths.add_site(site, activity)
        return site

    def _find_item_axis(self, point: str, activity: Tensor) -> int | None:
        """Return the axis of `activity`, at `point`, whose length tracks the batch size exactly, or None."""
        for axis, size in enumerate(activity.shape):
            expected_shape = (*activity.shape[:axis], self.larger_batch_size, *activity.shape[axis + 1 :])
            if size == self.batch_size and self.larger_shapes.get(point) == expected_shape:
                return axis
        return None


def _record_shapes(model: nn.Module, inputs: Tensor) -> dict[str, tuple[int, ...]]:
    """Run `model` on `inputs`, and return the shape of the tensor at each point."""
    shapes: dict[str, tuple[int, ...]] = {}

    def record_shape(event: hooks.Event) -> None:
        if event.point is not None:
            shapes[event.point] = tuple(event.output.shape)
            if isinstance(event, hooks.FunctionCall):
                shapes[hooks.get_input_point(event.point)] = tuple(event.args[0].shape)

    hooks.trace_forward(model, inputs, record_shape)
    return shapes


def is_transformer_block(module: nn.Module) -> bool:
    """Return whether `module` has an attention layer and a norm as children, and no descendant does."""
    descendants = (descendant for child in module.children() for descendant in child.modules())
    return _has_attention_and_norm(module) and not any(map(_has_attention_and_norm, descendants))


def _has_attention_and_norm(module: nn.Module) -> bool:
    """Return whether, judging by class names, `module` combines attention and a norm but is not attention."""
    class_names = [type(child).__name__ for child in module.children()]
    has_attention = any("Attention" in name and "Block" not in name for name in class_names)
    has_norm = any("LayerNorm" in name or "RMSNorm" in name for name in class_names)
    is_attention = "Attention" in type(module).__name__.removesuffix("AttentionBlock")
    return has_attention and has_norm and not is_attention
