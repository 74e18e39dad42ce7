"""Turning a layer norm between quantized layers into one op."""

import dataclasses

import torch
from torch.fx import GraphModule, Node

from qfx.ir.edit import arguments, constant_of, operand, value_of
from qfx.ir.numbers import fused
from qfx.passes.base import Pass
from qfx.passes.fuse.edits import call, constant, drop_copies, order_of
from qfx.passes.fuse.epilogues import absorb, ends_in_q, plain_channels

_WIDEST = 8192


@dataclasses.dataclass(frozen=True)
class FuseNorms(Pass):
    """Q(layer_norm(layer(…)) × factor + shift)  →  norm(layer(…), channels)

    If float ops read the norm too, as a residual does, they get a second `norm` of the same input.
    A norm of any other input stays, since a compiler merges it with the ops that make that.
    """

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        changed, op = drop_copies(graph.graph), torch.ops.aten.layer_norm.default
        for node in filter(_fits, graph.graph.find_nodes(op="call_function", target=op)):
            if user := next((user for user in node.users if ends_in_q(node, user)), None):
                user.replace_input_with(node, quantized := _norm(node))
                if node.users:
                    node.replace_all_uses_with(_norm(node))
                absorb(quantized)
                changed = True
        return changed


def _fits(node: Node) -> bool:
    given, x = arguments(node), operand(node)
    while order_of(x):
        x = operand(x)
    known = all(
        given[name] is None or constant_of(given[name]) is not None for name in ("weight", "bias")
    )
    width, *others = given["normalized_shape"]
    return (
        fused.is_fused(x) and known and not others and isinstance(width, int) and width <= _WIDEST
    )


def _norm(node: Node) -> Node:
    given, example = arguments(node), value_of(node)
    channels = plain_channels(torch.ones((), device=example.device), example.shape[-1])
    for row, name in ((fused.SCALE, "weight"), (fused.BIAS, "bias")):
        if (vector := constant_of(given[name])) is not None:
            channels[row] = vector
    options = fused.Norm(eps=given["eps"], dtype=example.dtype)
    return call(node, fused.NORM, operand(node), constant(node, "channels", channels), str(options))
