"""Rewrite an exported graph to use prepared kernels: conv + batch norm + residual + ReLU becomes one node."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.utils import fuse_conv_bn_weights

from bioattn._core.devices import get_memory_format
from bioattn.models.engine import winograd
from bioattn.models.engine.graph_export import ExportedGraph
from bioattn.models.engine.kernels import Convolution, Dense, WinogradConvolution, can_fuse, pool_max_2x2

aten = torch.ops.aten


def fuse_graph(
    exported: ExportedGraph, device: torch.device, dtype: torch.dtype, float32_macs: float
) -> None:
    """Rewrite `exported` in place with kernels; the first `float32_macs` multiply-accumulates are float32."""
    fuser = _Fuser(exported, device, dtype, float32_macs)
    float32_fuser = _Fuser(exported, device, torch.float32, 0)
    for node in list(exported.graph.nodes):
        if node in exported.constants:
            continue
        if node in exported.float32_nodes:
            if node.target == aten.linear.default:
                float32_fuser.rewrite_linear(node)
            elif node.target == aten.conv1d.default:
                float32_fuser.rewrite_conv1d(node)
            elif node.target == aten.group_norm.default:
                node.target = partial(_call_as_2d, node.target)
            node.target = partial(_call_in_float32, device, node.target)
        elif node.target in (aten.conv2d.default, aten.conv2d.padding):
            fuser.rewrite_conv2d(node)
        elif node.target == aten.linear.default:
            fuser.rewrite_linear(node)
        elif node.target == aten.max_pool2d.default:
            fuser.rewrite_max_pool(node)


def _call_in_float32(device: torch.device, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with autocast disabled and its floating-point `args` converted to float32."""
    args = tuple(x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)
    with torch.autocast(device.type, enabled=False):
        return function(*args, **kwargs)


def _call_as_2d(function: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """Call `function` on (item, channel, time) `x` as a one-row map, since only 4-D stays channels-last."""
    return function(x.unsqueeze(2), *args).squeeze(2)


def _bind_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of an ATen call by name, including defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    positional = {argument.name: value for argument, value in zip(schema, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | positional | dict(node.kwargs)


def _expand_to_pair(value: list[int]) -> list[int]:
    """Return a stride, padding or similar `value` of length 1 or 2 as [rows, columns]."""
    return list(value) * (2 // len(value))


@dataclass
class _Fuser:
    """Rewrites nodes in execution order. A node whose weights are not constant is left unchanged."""

    exported: ExportedGraph
    device: torch.device
    target_dtype: torch.dtype
    float32_budget: float
    """The number of multiply-accumulates that remain to be kept in float32."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the next kernel."""
        return torch.float32 if self.float32_budget > 0 else self.target_dtype

    @property
    def fused(self) -> bool:
        """Whether the next kernel can use oneDNN's fused operators."""
        return can_fuse(self.device, self.dtype)

    def rewrite_conv2d(self, node: Node) -> None:
        """Fuse a conv2d with the batch norm, residual sum and ReLU that follow it, each if present."""
        args = _bind_arguments(node)
        weights = self.get_constants(args["weight"], args["bias"])
        if weights is None or node.meta["val"].ndim != 4:
            return
        weight, bias = weights
        stride, dilation = _expand_to_pair(args["stride"]), _expand_to_pair(args["dilation"])
        if isinstance(padding := args["padding"], str):
            spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
            if any(span % 2 for span in spans):  # "same" would pad asymmetrically
                return
            padding = [span // 2 if padding == "same" else 0 for span in spans]
        chain, inputs = [node], [args["input"]]

        if norm := self.find_sole_user(node, aten.batch_norm.default):
            norm_args = _bind_arguments(norm)
            names = ("running_mean", "running_var", "weight", "bias")
            if (constants := self.get_constants(*map(norm_args.get, names))) and not norm_args["training"]:
                (mean, variance, scale, shift), eps = constants, norm_args["eps"]
                weight, bias = fuse_conv_bn_weights(weight, bias, mean, variance, eps, scale, shift)
                chain.append(norm)
        if (addition := self.find_sole_user(chain[-1], aten.add.Tensor)) and self.is_residual_sum(addition):
            inputs += [other for other in addition.all_input_nodes if other is not chain[-1]]
            chain.append(addition)
        if relu := self.find_sole_user(chain[-1], aten.relu.default):
            chain.append(relu)

        geometry = stride, _expand_to_pair(padding), dilation, args["groups"]
        prepared, bias = self.copy_weight(weight), self.copy_weight(bias)
        is_standard_3x3 = weight.shape[2:] == (3, 3) and geometry == ([1, 1], [1, 1], [1, 1], 1)
        kernel: Convolution
        if self.fused and is_standard_3x3 and winograd.is_faster(prepared, node.meta["val"].shape[2]):
            weight = weight.detach().to(self.device, torch.float32, copy=True)
            kernel = WinogradConvolution(weight, bias, bool(relu), self.dtype)
        else:
            prepared = prepared.contiguous(memory_format=get_memory_format(self.device))
            kernel = Convolution(prepared, bias, *geometry, bool(relu), self.fused)
        self.replace_chain(chain, kernel, inputs)

    def rewrite_conv1d(self, node: Node) -> None:
        """Replace a conv1d with a `Convolution` over a map of one row."""
        args = _bind_arguments(node)
        if weights := self.get_constants(args["weight"], args["bias"]):
            weight, bias = map(self.copy_weight, weights)
            weight = weight[:, :, None].contiguous(memory_format=get_memory_format(self.device))
            geometry = [1, *args["stride"]], [0, *args["padding"]], [1, *args["dilation"]], args["groups"]
            kernel = Convolution(weight, bias, *geometry, False, self.fused)
            self.replace_chain([node], partial(_call_as_2d, kernel), [args["input"]])

    def rewrite_linear(self, node: Node) -> None:
        """Fuse a linear layer with the ReLU that follows it, if present."""
        args = _bind_arguments(node)
        if weights := self.get_constants(args["weight"], args["bias"]):
            weight, bias = map(self.copy_weight, weights)
            relu = self.find_sole_user(node, aten.relu.default)
            kernel = Dense(weight, bias, bool(relu), self.fused)
            self.replace_chain([node, relu] if relu else [node], kernel, [args["input"]])

    def rewrite_max_pool(self, node: Node) -> None:
        """Replace non-overlapping 2 × 2 max pooling of a map with even sides by `pool_max_2x2`."""
        args = _bind_arguments(node)
        args["stride"] = args["stride"] or args["kernel_size"]
        geometry = [_expand_to_pair(args[name]) for name in ("kernel_size", "stride", "padding", "dilation")]
        shape = args["self"].meta["val"].shape
        is_2x2 = geometry == [[2, 2], [2, 2], [0, 0], [1, 1]]
        if is_2x2 and len(shape) == 4 and shape[2] % 2 == shape[3] % 2 == 0:
            self.replace_chain([node], pool_max_2x2, [args["self"]])

    def find_sole_user(self, node: Node, target: Any) -> Node | None:
        """Return the only consumer of `node` if it calls `target` and `node` is not editable, else None."""
        if len(node.users) != 1 or node in self.exported.points.values():
            return None
        return next((user for user in node.users if user.target == target), None)

    def is_residual_sum(self, addition: Node) -> bool:
        """Return whether `addition` is an unscaled sum of two non-constant tensors of one shape."""
        terms = [term for term in addition.all_input_nodes if term not in self.exported.constants]
        shapes = {str(getattr(term.meta["val"], "shape", None)) for term in terms}
        return len(terms) == 2 and len(shapes) == 1 and _bind_arguments(addition)["alpha"] == 1

    def get_constants(self, *nodes: Node | None) -> list[Any] | None:
        """Return the values of `nodes`, passing None through, or None if any node is not constant."""
        if any(node is not None and node not in self.exported.constants for node in nodes):
            return None
        return [None if node is None else self.exported.constants[node] for node in nodes]

    def copy_weight(self, weight: Tensor | None) -> Any:
        """Copy `weight` to the device and dtype of the next kernel, passing None through."""
        return None if weight is None else weight.detach().to(self.device, self.dtype, copy=True)

    def replace_chain(self, chain: list[Node], kernel: Any, inputs: list[Node]) -> None:
        """Replace the consecutive nodes `chain` with `kernel(*inputs)`, and update the float32 budget."""
        if isinstance(kernel, Convolution | Dense) and self.dtype != self.target_dtype:
            # The first axis of the output may not be the item axis.
            output_count = int(chain[0].meta["val"].numel()) // int(self.exported.input.meta["val"].shape[0])
            self.float32_budget -= output_count * math.prod(kernel.weight.shape[1:])
            kernel = torch.autocast(self.device.type, enabled=False)(kernel.__call__)
        last = chain[-1]
        last.target, last.args, last.kwargs = kernel, tuple(inputs), {}
        for node in reversed(chain[:-1]):
            self.exported.graph.erase_node(node)
