"""Run an exported backbone one node at a time, so that the activations up to a site are computed once."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from bioattn.models.backbone import Backbone, Outputs
from bioattn.models.engine.eager_executor import EagerExecutor, PassState
from bioattn.models.engine.fusion import fuse_graph
from bioattn.models.engine.graph_export import export_graph
from bioattn.models.engine.kernels import Convolution, Dense, pool_max_2x2
from bioattn.models.tracing.hooks import Edit

POOLING_FUNCTIONS = (pool_max_2x2, torch.ops.aten.max_pool2d.default, torch.ops.aten.avg_pool2d.default)


class Step(NamedTuple):
    """One call of the graph, with its constant arguments resolved."""

    node: Node
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    freed_nodes: tuple[Node, ...]
    """The inputs that no later step reads."""


class NextConvolution:
    """The convolution that is a site's only consumer, computed for a per-channel gain at any β in two calls.

        conv((1 + βf) · x) = conv(x) + β · conv(f · x)

    Such a gain commutes with pooling. Channels whose gain is clamped at 0 are not linear in β, and are
    corrected by a convolution over only those channels.
    """

    def __init__(self, kernel: Convolution, step: Step, state: PassState) -> None:
        """`state` is the unattended pass, paused before the `step` that calls `kernel`."""
        self._kernel, self._step, self._state = kernel, step, state
        self._x, *residual = (state.values[node] for node in step.args)
        self._residual = next(iter(residual), None)
        self._baseline = kernel.compute_preactivation(self._x, self._residual)

    def apply_no_gain(self) -> PassState:
        """Return the unattended pass, paused after the convolution."""
        return self._build_state(self._baseline.clone(), self._kernel.rectify)

    def apply_gain(
        self, gain: Callable[[Tensor, float], Tensor], f: Tensor, betas: Sequence[float]
    ) -> Iterator[PassState]:
        """Yield, for each of `betas`, the pass paused after convolving `gain(x, β)` = max(0, 1 + βf) · x."""
        kernel, x, derivative = self._kernel, self._x, None  # `f` is (trial, channel, 1, 1)
        corrections = torch.stack([(-1 - beta * f).clamp(min=0) for beta in betas])
        clamped_counts = corrections.amax(1).flatten(1).count_nonzero(1).tolist()
        for beta, correction, clamped_count in zip(betas, corrections, clamped_counts, strict=True):
            if clamped_count > x.shape[1] // 2:  # correcting would cost more than it saves
                yield self._build_state(kernel(gain(x, beta), self._residual), rectify=False)
                continue
            if derivative is None:
                derivative = kernel.convolve(x * f.to(x))
            preactivation = torch.add(self._baseline, derivative, alpha=beta)
            if clamped_count:
                # Round up to a multiple of 16 channels, since the backend builds a kernel for each new shape.
                width = min(math.ceil(clamped_count / 16) * 16, x.shape[1])
                channels = correction.amax(0).flatten().topk(width).indices
                preactivation += kernel.convolve(x[:, channels] * correction[:, channels].to(x), channels)
            yield self._build_state(preactivation, kernel.rectify)

    def _build_state(self, output: Tensor, rectify: bool) -> PassState:
        """Return the pass paused after the convolution gave `output`. `rectify` applies a ReLU in place."""
        live = {node: x for node, x in self._state.values.items() if node not in self._step.freed_nodes}
        live[self._step.node] = output.relu_() if rectify else output
        return PassState(self._state.position + 1, live)


class GraphExecutor(EagerExecutor):
    """Runs an exported and fused graph, which can be paused and edited only at `points`.

    The first `float32_fraction` of the multiply-accumulates are in float32 regardless of `dtype`. All weights
    are copied, so later changes to the model have no effect.
    """

    def __init__(
        self,
        backbone: Backbone,
        device: torch.device,
        dtype: torch.dtype,
        points: Collection[str],
        float32_fraction: float = 0.0,
    ) -> None:
        super().__init__(backbone, device, dtype)
        exported = export_graph(backbone, points)
        fuse_graph(exported, device, dtype, float32_fraction * backbone.macs)
        if exported.float32_nodes:
            # wav2vec2's first layer is so wide that its blocks would get too few frames per batch.
            self.batch_size = max(self.batch_size, 4)
        graph, constants = exported.graph, exported.constants
        kernels = [node.target for node in graph.nodes if isinstance(node.target, Convolution)]
        self.kernel_settings = [float32_fraction, sorted({(type(k).__name__, k.fused) for k in kernels})]
        self._input, self._points, self._outputs = exported.input, exported.points, exported.outputs

        calls = [node for node in graph.nodes if node.op == "call_function" and node not in constants]
        last_user = {source: node for node in graph.nodes for source in node.all_input_nodes}
        self._steps = []
        for node in calls:
            freed_nodes = [n for n in node.all_input_nodes if last_user[n] is node and n not in constants]
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: _clone_tensor(constants.get(n, n)))
            self._steps.append(Step(node, node.target, args, kwargs, tuple(freed_nodes)))
        self._position_after = {node: position for position, node in enumerate(calls, 1)}
        self._dense_position = self._find_dense_position()

    def start(self, stimuli: Any) -> PassState:
        """Apply the front end to a batch of `stimuli`, and return the pass paused before the first step."""
        return PassState(0, {self._input: super().start(stimuli).values["inputs"]})

    def advance(self, state: PassState, point: str) -> PassState:
        """Continue the unattended pass `state`, and return it paused just after it computes `point`."""
        return self._run_steps(state, self._position_after[self._points[point]], {})

    def resume(self, state: PassState, edits: Mapping[str, Edit]) -> PassState:
        """Continue `state` with `edits`, keyed by point; return it paused before the final dense layers."""
        node_edits = {self._points[point]: edit for point, edit in edits.items()}
        return self._run_steps(state, self._dense_position, node_edits)

    def finish(self, states: Sequence[PassState]) -> Outputs:
        """Concatenate `states` along the item axis, run the final dense layers, and return the outputs."""
        state = PassState(self._dense_position, super().finish(states))
        values = self._run_steps(state, len(self._steps), {}).values
        return {name: values[node] for name, node in self._outputs.items()}

    def find_next_convolution(self, state: PassState) -> NextConvolution | None:
        """Return the convolution that alone reads the site where `state` is paused, or else None."""
        for position in range(state.position, min(state.position + 2, self._dense_position)):
            step, source = self._steps[position], self._steps[position - 1].node
            if list(source.users) != [step.node] or step.args[0] is not source:
                break
            if isinstance(kernel := step.function, Convolution):
                if kernel.groups > 1 or kernel.weight[0].numel() < 256:  # `apply_gain` would save no time
                    break
                return NextConvolution(kernel, step, self._run_steps(state, position, {}))
            # One pooling may lie between the site and the convolution.
            if step.function not in POOLING_FUNCTIONS or step.node in self._points.values():
                break
        return None

    def _run_steps(self, state: PassState, stop: int, edits: Mapping[Node, Edit]) -> PassState:
        """Return `state` run up to step `stop`. `edits` are by node, and may include the paused node."""
        values = dict(state.values)
        with self.use_precision():
            if state.position and (paused_node := self._steps[state.position - 1].node) in edits:
                values[paused_node] = edits[paused_node](values[paused_node])
            for step in self._steps[state.position : stop]:
                args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
                value = step.function(*args, **kwargs)
                values[step.node] = edits[step.node](value) if step.node in edits else value
                for node in step.freed_nodes:
                    del values[node]
        return PassState(max(stop, state.position), values)

    def _find_dense_position(self) -> int:
        """Return the step index for joining passes: a large dense layer after all points, or the end."""
        # VGG16's fc6 takes as long for one item as for twenty.
        start = max(self._position_after[node] for node in self._points.values())
        batch_dim = str(self._input.meta["val"].shape[0])  # as text, since the size is symbolic
        for position, step in enumerate(self._steps[start:], start):
            kernel = step.function
            if not isinstance(kernel, Convolution | Dense) or kernel.weight.numel() < 2**20:
                continue
            live = {self._input, *(earlier.node for earlier in self._steps[:position])}
            live -= {node for earlier in self._steps[:position] for node in earlier.freed_nodes}
            examples = [node.meta.get("val") for node in live]
            can_concatenate = all(isinstance(x, Tensor) and str(x.shape[0]) == batch_dim for x in examples)
            if can_concatenate and math.prod(step.node.meta["val"].shape[1:]) == len(kernel.weight):
                return position
        return len(self._steps)


def _clone_tensor(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
