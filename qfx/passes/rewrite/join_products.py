"""One product for the layers with compressed weights that read one input."""

import collections
import dataclasses
import operator
from collections.abc import Hashable, Sequence

import torch
from torch.fx import GraphModule, Node

from qfx.ir.edit import add_call, add_constant, constant_of, operand, replace, value_of
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import compressed_layers
from qfx.ir.numbers.pairs import add_dequantize, add_parameters
from qfx.ir.roles import role_of
from qfx.passes.base import Pass

aten = torch.ops.aten
_MOST_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class JoinProducts(Pass):
    """linear(x, DQ(q)), linear(x, DQ(k)), linear(x, DQ(v))  →  split(linear(x, DQ([q, k, v])))

    For one token at a time, an engine on the CPU takes about as long to start a small product as
    to compute it. The joined weights are copies, so one of over 4 million values stays apart.
    """

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        alike = collections.defaultdict[Hashable, dict[Node, Grid]](dict)
        for node, grid in compressed_layers(graph).items():
            if _has_rows(node, grid):
                kind = grid.dtype, grid.block, grid.qmin, grid.qmax, node.args[2] is None
                alike[operand(node), kind][node] = grid
        groups = [group for group in alike.values() if len(group) > 1]
        for group in groups:
            _join(list(group), list(group.values()))
        return bool(groups)


def _has_rows(node: Node, grid: Grid) -> bool:
    stored, bias = constant_of(operand(node, 1).args[0]), node.args[2:3]
    plain = role_of(node) == "linear" and getattr(stored, "ndim", 0) == 2
    plain = plain and value_of(node.args[1]).numel() <= _MOST_VALUES
    known = all(x is None or getattr(constant_of(x), "ndim", 0) == 1 for x in bias)
    return plain and known and grid.axis == bool(grid.block) and len(operand(node, 1).users) == 1


def _join(nodes: Sequence[Node], grids: Sequence[Grid]) -> None:
    first, weights = nodes[0], [operand(node, 1) for node in nodes]
    scale, zero_point = (
        torch.cat([x.scale for x in grids]),
        torch.cat([x.zero_point for x in grids]),
    )
    grid = dataclasses.replace(grids[0], scale=scale, zero_point=zero_point)
    name = f"{operand(weights[0]).target}_joined"
    values = torch.cat([_values(x, grid) for x in weights])
    parameters = add_parameters(first, name, grid)
    like = value_of(weights[0]).new_empty(values.shape)
    weight = add_dequantize(first, name, values, grid, parameters, like)
    biases = [x for node in nodes if (x := constant_of(node.args[2])) is not None]
    bias = add_constant(first, f"{name}_bias", torch.cat(biases)) if biases else None
    product = add_call(first, aten.linear.default, operand(first), weight, bias)
    widths = [value_of(node).shape[-1] for node in nodes]
    pieces = add_call(first, aten.split_with_sizes.default, product, widths, -1)
    for i, node in enumerate(nodes):
        replace(node, add_call(node, operator.getitem, pieces, i))


def _values(weight: Node, grid: Grid) -> torch.Tensor:
    stored = constant_of(weight.args[0])
    assert stored is not None
    return (
        grid.format.unpack(stored, value_of(weight).shape) if weight.kwargs.get("shape") else stored
    )
