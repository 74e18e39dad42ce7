"""Cross-layer equalization."""

import dataclasses

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import literal, value_of
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.passes.base import Pass
from qfx.passes.weights import constant_parameters, set_parameters

_ROUNDS = 8


@dataclasses.dataclass(frozen=True)
class Equalize(Pass):
    """conv(relu(conv(x, w₁, b₁)), w₂)    →    conv(relu(conv(x, w₁ / s, b₁ / s)), w₂ × s)

    `s` gives each channel between two layers the same largest weight on both sides, which helps
    when a weight has one scale for all its channels. The bias counts as a weight, so that a channel
    with tiny weights and a large bias does not come to dominate the activations. Two layers stay as
    they are unless the second is the first's only user, directly or past a ReLU or leaky ReLU.
    """

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        found = {node: both for node in graph.graph.nodes if (both := _parameters(node))}
        pairs = [(node, second) for node in found if (second := _next_layer(node))]
        tensors = {layer: _copies(*found[layer]) for pair in pairs for layer in pair}
        for _ in range(_ROUNDS):
            for first, second in pairs:
                groups = literal(second, 6) if role_of(second) == "conv" else 1
                _balance(*tensors[first], tensors[second][0], groups)
        for layer, (weight, bias) in tensors.items():
            dtype = value_of(layer).dtype
            bias = None if bias is None else bias.to(dtype)
            set_parameters(layer, f"{name_of(layer)}.equalized", weight.to(dtype), bias)
        State(graph).notes = {**State(graph).notes, "equalized": True}
        return bool(pairs)


def _copies(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    weight = weight.float().clone(memory_format=torch.contiguous_format)
    return weight, None if bias is None else bias.float().clone()


def _parameters(node: Node) -> tuple[Tensor, Tensor | None] | None:
    found = constant_parameters(node) if role_of(node) in ("conv", "linear") else None
    return found if found and found[0].ndim > 1 else None


def _next_layer(first: Node) -> Node | None:
    """The only reader of a layer's channels, past ops that commute with a positive factor."""
    node, passing = first, (torch.ops.aten.relu.default, torch.ops.aten.leaky_relu.default)
    while len(node.users) == 1:
        [node] = node.users
        if node.target not in passing:
            return node if node.target is first.target and _parameters(node) else None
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
