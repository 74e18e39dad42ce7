"""Quantizing as early as gives the same integers."""

import dataclasses

import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis.shapes import inferred
from qfx.ir.edit import is_float, nodes_in, operand, replace, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import role_of
from qfx.passes.base import Pass
from qfx.passes.fuse.edits import call, drop_copies, moves_values, plain_grid, rounded


@dataclasses.dataclass(frozen=True)
class HoistQuantize(Pass):
    """Moves each Q ahead of the ops that only move values, which then move 8 bits.

    Q(reshape(x))    →  reshape(Q(x)), and so for a permute or a slice
    Q(cat(x, y))     →  cat(Q(x), Q(y))
    Q(max_pool(x))   →  Q(max_pool(DQ(Q(x))))
    Q(DQ(q))         →  q, if both have one grid

    Equal Qs of one tensor become one. Copies, and dropout that is off, are removed.
    """

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        changed, pending = (
            drop_copies(graph.graph),
            list(filter(qdq.is_quantize, graph.graph.nodes)),
        )
        while pending:
            node = pending.pop()
            if (grid := plain_grid(node)) and (earlier := _hoist(node, grid)) is not None:
                changed, pending = True, pending + earlier
        return changed


def _hoist(node: Node, grid: Grid) -> list[Node] | None:
    """The new Qs, or None if no rule applies."""
    source = operand(node)
    twins = (x for x in source.users if qdq.is_quantize(x) and x < node and _has(x, grid))
    if twin := next(twins, None):
        replace(node, twin)
        return []
    if qdq.is_dequantize(source) and _has(source, grid) and _is_exact(source):
        replace(node, operand(source))
        return []
    if len(source.users) > 1:
        return None
    if role_of(source) == "max_pool" and not qdq.is_dequantize(operand(source)):
        source.update_arg(0, dequantize := rounded(source, operand(source), grid))
        return [operand(dequantize)]
    parts = nodes_in(source.args[:1])
    if not ((moves_values(source) or role_of(source) == "cat") and all(map(is_float, parts))):
        return None
    for parameter in nodes_in(node.args[1:]):
        if parameter > source:
            source.prepend(parameter)
    assert callable(node.target)
    earlier = {x: call(source, node.target, x, *node.args[1:]) for x in dict.fromkeys(parts)}
    source.update_arg(0, torch.fx.map_arg(source.args[0], earlier.__getitem__))
    replace(node, inferred(source, node))
    return list(earlier.values())


def _has(node: Node, grid: Grid) -> bool:
    own = plain_grid(node)
    return own is not None and own.same_as(grid)


def _is_exact(dequantize: Node) -> bool:
    """Whether its values come from a Q, and so lie within the grid's bounds."""
    x = operand(dequantize)
    while moves_values(x) or role_of(x) == "cat":
        x = nodes_in(x.args)[0]
    return qdq.is_quantize(x) and value_of(dequantize).dtype.itemsize > 1
