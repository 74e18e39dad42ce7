"""Cross-layer equalization."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.edit import add_constant, constant_of, value_of
from qfx.ir.origin import name_of
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.passes.base import Pass

_ROUNDS = 8


@dataclasses.dataclass(frozen=True)
class Equalize(Pass):
    """conv(relu(conv(x, w₁, b₁)), w₂)    →    conv(relu(conv(x, w₁ / s, b₁ / s)), w₂ × s)

    `s` gives each channel between two layers the same largest weight on both sides, which helps
    when a weight has one scale for all its channels. The bias counts as a weight, so that a channel
    with tiny weights and a large bias does not come to dominate the activations.
    """

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        pairs = [(node, second) for node in graph.graph.nodes if (second := _next_layer(node))]
        layers = dict.fromkeys(layer for pair in pairs for layer in pair)
        tensors: dict[Node, Any] = {layer: list(map(_copy, layer.args[1:3])) for layer in layers}
        for _ in range(_ROUNDS):
            for first, second in pairs:
                groups: Any = second.args[6] if role_of(second) == "conv" else 1
                weight, bias = tensors[first]
                _balance(weight, bias, tensors[second][0], groups)
        for layer, both in tensors.items():
            for position, name, tensor in zip((1, 2), ("weight", "bias"), both, strict=True):
                if tensor is not None:
                    tensor = tensor.to(value_of(layer).dtype)
                    constant = add_constant(layer, f"{name_of(layer)}.equalized_{name}", tensor)
                    layer.update_arg(position, constant)
        State(graph).notes = {**State(graph).notes, "equalized": True}
        return bool(pairs)


def _copy(node: Any) -> Tensor | None:
    tensor = constant_of(node)
    return None if tensor is None else tensor.float().clone(memory_format=torch.contiguous_format)


def _is_layer(node: Node) -> bool:
    known = all(x is None or constant_of(x) is not None for x in node.args[1:3])
    return role_of(node) in ("conv", "linear") and known and value_of(node.args[1]).ndim > 1


def _next_layer(first: Node) -> Node | None:
    """The only reader of a layer's channels, past ops that commute with a positive factor."""
    if not _is_layer(first):
        return None
    node, passing = first, (torch.ops.aten.relu.default, torch.ops.aten.leaky_relu.default)
    while len(node.users) == 1:
        [node] = node.users
        if node.target not in passing:
            alike = _is_layer(node) and node.target is first.target
            return node if alike else None
    return None


def _balance(first: Tensor, bias: Tensor | None, second: Tensor, groups: int) -> None:
    outgoing = first.view(len(first), -1)
    incoming = second.view(groups, len(second) // groups, second.shape[1], -1)
    before, after = outgoing.abs().amax(1), incoming.abs().amax((1, 3)).flatten()
    if bias is not None:
        before = before.maximum(bias.abs() / outgoing.shape[1] ** 0.5)
    scale = torch.where((before > 0) & (after > 0), (before / after).sqrt(), 1).clamp(1 / 16, 16)
    outgoing /= scale[:, None]
    incoming *= scale.view(groups, 1, -1, 1)
    if bias is not None:
        bias /= scale
