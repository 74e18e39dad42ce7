"""Storing the operands of layers in another format that has the same values."""

import dataclasses
from collections.abc import Callable

import torch
from torch.fx import GraphModule

from qfx.ir.analysis import shapes
from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import operand, prune, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import known_value
from qfx.ir.numbers.pairs import add_dequantize, add_parameters
from qfx.ir.roles import is_lookup
from qfx.passes.fuse.edits import rounded


def signed(grid: Grid) -> Grid | None:
    """uint8 as int8."""
    if grid.dtype != torch.uint8:
        return None
    low, high, zero_point = grid.qmin - 128, grid.qmax - 128, grid.zero_point - 128
    return Grid(grid.scale, zero_point, grid.axis, low, high, torch.int8, grid.block)


def without_negative_zero(grid: Grid) -> Grid | None:
    """E4M3 as MI300 has it, where the same bits stand for half as much."""
    if grid.dtype != torch.float8_e4m3fn:
        return None
    low, high, dtype = grid.qmin // 2, grid.qmax // 2, torch.float8_e4m3fnuz
    return dataclasses.replace(grid, scale=grid.scale * 2, qmin=low, qmax=high, dtype=dtype)


def recode(graph: GraphModule, change: Callable[[Grid], Grid | None]) -> bool:
    """Put each DQ on the grid that `change` gives for its own, with its Q or its constant."""
    changed = False
    for node in list(filter(qdq.is_dequantize, graph.graph.nodes)):
        old = Grid.of(node)
        if not (old and (new := change(old))) or all(map(is_lookup, node.users)):
            continue
        source, readers = operand(node), set(node.users)
        if (stored := known_value(source)) is not None:
            parameters = add_parameters(node, name := f"{name_of(node)}.recoded", new)
            other = add_dequantize(
                node, name, new.quantize(old.dequantize(stored)), new, parameters, value_of(node)
            )
        elif qdq.is_quantize(source) and (own := Grid.of(source)) and own.same_as(old):
            other = rounded(node, operand(source), new)
        else:
            other = rounded(node.next, node, new)
        node.replace_all_uses_with(other, readers.__contains__)
        changed = True
    if changed:
        prune(graph)
        shapes.complete(graph)
    return changed
