"""Export a backbone as a graph of pure functions, and locate the node of each editable point."""

import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from bioattn._core.precision import use_exportable_flags
from bioattn.models.backbone import Backbone
from bioattn.models.tracing.hooks import use_eval_mode

aten = torch.ops.aten


class ExportedGraph(NamedTuple):
    """A backbone's FX graph. No node mutates its inputs, so cached activations are safe to reuse."""

    graph: Graph
    input: Node
    constants: dict[Node, Any]
    points: dict[str, Node]
    outputs: dict[str, Node]
    float32_nodes: set[Node]


@torch.no_grad()
def export_graph(backbone: Backbone, points: Collection[str]) -> ExportedGraph:
    """Export `backbone` for any batch size, with a node for each of `points`. Export errors propagate."""
    marked = _MarkedModel(backbone, list(points))
    example = backbone.preprocess(backbone.frontend.noise(3))
    with use_eval_mode(marked), use_exportable_flags(), _suppress_output():
        exported = torch.export.export(marked, (example,), dynamic_shapes=({0: Dim.DYNAMIC},), strict=False)
        if any(_is_in_place(node) and _find_pure_variant(node) is None for node in exported.graph.nodes):
            exported = exported.run_decompositions({})  # removes all mutation, but takes seconds
    if exported.graph_signature.buffers_to_mutate:
        raise RuntimeError("the model mutates its buffers in the forward pass")

    graph = exported.graph
    returned, output_count = graph.output_node().args[0], len(backbone.output_names)
    copies = returned[output_count:]
    if any(copy.target != aten.clone.default for copy in copies):
        raise RuntimeError("a site is inside a nested graph")
    markers = {point: copy.args[0] for point, copy in zip(points, copies, strict=True)}
    graph.output_node().args = (tuple(returned[:output_count]),)
    for copy in copies:
        graph.erase_node(copy)

    _simplify_graph(graph, set(markers.values()))
    nodes = {point: _resolve_marker(marker, markers.values()) for point, marker in markers.items()}
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or node in nodes.values())
    outputs = dict(zip(backbone.output_names, graph.output_node().args[0], strict=True))
    input_node, float32_nodes = graph.find_nodes(op="placeholder")[-1], _find_float32_nodes(graph, marked)
    return ExportedGraph(graph, input_node, _fold_constants(exported), nodes, outputs, float32_nodes)


def _find_float32_nodes(graph: Graph, model: nn.Module) -> set[Node]:
    """Return the calls in `graph` that run inside a module of `model` with `needs_float32` set."""
    paths = {path for path, module in model.named_modules() if getattr(module, "needs_float32", False)}
    calls = (node for node in graph.nodes if node.op == "call_function")
    return {n for n in calls if any(path in paths for path, _ in n.meta.get("nn_module_stack", {}).values())}


class _MarkedModel(nn.Module):
    """Inserts a clone as a marker at each point, and returns a clone of each marker to identify its node."""

    def __init__(self, backbone: Backbone, points: list[str]) -> None:
        super().__init__()
        self.model, self.run, self.points = backbone.model, backbone.outputs, points
        self.names = backbone.output_names

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        copies = {}

        def insert_marker(point: str, activity: Tensor) -> Tensor:
            marker = activity.clone()
            copies[point] = marker.clone()
            return marker

        outputs = self.run(inputs, {point: partial(insert_marker, point) for point in self.points})
        return *(outputs[name] for name in self.names), *(copies[point] for point in self.points)


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Silence logging, warnings and stderr, to which a failed export prints entire graphs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def _get_schema(node: Node) -> Any:
    """Return the ATen schema of the operator that `node` calls, or None for other nodes."""
    return getattr(node.target, "_schema", None)


def _is_in_place(node: Node) -> bool:
    return bool((schema := _get_schema(node)) and schema.is_mutable)


def _is_view(node: Node) -> bool:
    """Return whether `node` aliases its input without mutating it. Dropout is not counted."""
    aliases = (schema := _get_schema(node)) and any(value.alias_info for value in schema.returns)
    return bool(aliases) and not _is_in_place(node) and node.target != aten.dropout.default


def _find_pure_variant(node: Node) -> Any:
    """Return the out-of-place variant of an in-place call, or None if the mutated tensor may be aliased."""
    mutated, schema = node.all_input_nodes[0], _get_schema(node)
    if not _get_schema(mutated) or _is_view(mutated) or any(map(_is_view, mutated.users)):
        return None
    overloads = getattr(aten, schema.name.removeprefix("aten::").removesuffix("_"), None)
    variant = getattr(overloads, schema.overload_name or "default", None)
    return None if variant is None or variant._schema.is_mutable else variant


def _simplify_graph(graph: Graph, markers: set[Node]) -> None:
    """Make in-place calls pure, and remove assertions and no-op copies but `markers`, which mark points."""
    for node in graph.nodes:
        if _is_in_place(node):
            node.target = _find_pure_variant(node)
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # `view` can fail on channels-last tensors
        elif node.target == aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node not in markers and (source := _find_no_op_source(node)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _find_no_op_source(node: Node) -> Any:
    """Return the input whose value `node` returns unchanged, or None if `node` is not a no-op."""
    if node.target == aten.clone.default or (node.target == aten.dropout.default and not node.args[2]):
        return node.args[0]
    if node.target == aten.copy.default:
        destination, source = (n.meta["val"] for n in node.args[:2])  # type: ignore[union-attr]
        if (str(destination.shape), destination.dtype) == (str(source.shape), source.dtype):
            return node.args[1]
    return None


def _resolve_marker(marker: Node, markers: Collection[Node]) -> Node:
    """Return the node to edit for a point's clone `marker`: its input, unless shared or in `markers`."""
    source = marker.all_input_nodes[0]
    if len(source.users) > 1 or source in markers or source.op != "call_function":
        marker.target = aten.alias.default
        return marker
    marker.replace_all_uses_with(source)
    return source


def _fold_constants(exported: ExportedProgram) -> dict[Node, Any]:
    """Return {node: value} for the weights and every other node that does not depend on the input."""
    tensors = exported.state_dict | exported.constants
    names = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs if spec.target}
    constants: dict[Node, Any] = {}
    for node in exported.graph.nodes:
        if node.name in names:
            constants[node] = tensors[names[node.name]].detach()
        elif node.op == "get_attr":
            constants[node] = getattr(exported.graph_module, node.target)
        elif node.op == "call_function" and all(source in constants for source in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*args, **kwargs)
    return constants
