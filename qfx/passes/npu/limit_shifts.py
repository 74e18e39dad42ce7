"""The limits that a fixed-point NPU puts on the scales around an op.

A scale is `2**-position`. Each limit says that a sum of positions lies in a range, and is met by
making one scale larger, which clips nothing. Only a hard sigmoid can force a smaller scale.
"""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from qfx.errors import Error
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import operand
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import PRODUCTS, role_of

aten = torch.ops.aten
_ROUNDS = 200

Grids = dict[Node | tuple[Node, str], Grid]
"""The keys are the observers' nodes, and `(layer, "bias")` for biases."""


def limit_shifts(graph: Graph, grids: Grids) -> Grids:
    position = {grid: -round(math.log2(grid.scale)) for grid in grids.values()}
    ops = [node for node in graph.nodes if node.op == "call_function" and _inputs(node, grids)]
    floors = [(op, *floor) for op in ops for floor in _floors(op, grids)]
    for _, grid, lowest in floors:
        position[grid] = max(position[grid], lowest)
    for _ in range(_ROUNDS):
        moved = None
        for op in ops:
            for grid, highest in _limits(op, grids, position):
                if position[grid] > highest:
                    position[grid], moved = highest, op
        broken = [op for op, grid, lowest in floors if position[grid] < lowest]
        if moved is None or broken or min(position.values()) < -120:
            break
    if stuck := next(iter(broken), moved):
        raise Error(
            f"No scales around {describe(stuck)} fit the NPU's limits on shifts. Keep it in float "
            "with `exclude=`, or use the target 'ryzenai-int8'."
        )
    final = {
        grid: dataclasses.replace(grid, scale=torch.full_like(grid.scale, 2.0**-at))
        for grid, at in position.items()
    }
    return {key: final[grid] for key, grid in grids.items()}


def _inputs(op: Node, grids: Grids) -> list[Grid]:
    operands = [x for x in op.args[:2] if isinstance(x, Node)]
    return [grids[x] for x in operands] if all(x in grids for x in operands) else []


def _output(op: Node, grids: Grids) -> Grid | None:
    """That of an op's result, or of the activation or constant factor that is fused into it."""
    for node in (op, *op.users):
        if found := next((grids[user] for user in node.users if user in grids), None):
            return found
    return None


def _floors(op: Node, grids: Grids) -> list[tuple[Grid, int]]:
    out = _output(op, grids) if op.target is aten.hardsigmoid.default else None
    return [(grids[operand(op)], 0), (out, 7)] if out else []


def _limits(op: Node, grids: Grids, at: dict[Grid, int]) -> Iterator[tuple[Grid, int]]:
    """Each `Grid` with its highest position. A limit sees the changes made for those before it."""
    inputs, out, role = _inputs(op, grids), _output(op, grids), role_of(op)
    if out is None:
        return
    if op.target is aten.hardsigmoid.default:
        yield inputs[0], 15
        yield out, at[inputs[0]] + 14
    if len(inputs) < 2:
        return
    if role in PRODUCTS:
        x, weight = inputs
        yield weight, 16 + at[out] - at[x]
        yield out, at[x] + at[weight]
        if bias := grids.get((op, "bias")):
            leaky = any(user.target is aten.leaky_relu.default for user in op.users)
            yield weight, 15 + at[bias] - at[x]
            yield bias, at[x] + at[weight] if leaky else at[out] + 16
    coarse, fine = sorted(inputs, key=at.__getitem__)
    if role == "add" or op.target is aten.sub.Tensor:
        yield fine, at[coarse] + 7
    if role == "add":
        yield coarse, at[out] + 25
        yield out, at[coarse] + 7
    if role == "mul":
        yield fine, at[out] + (15 if _is_swish(op) else 32) - at[coarse]
        yield out, at[coarse] + at[fine]


def _is_swish(mul: Node) -> bool:
    readers = (reader for x in mul.all_input_nodes for reader in x.users)
    return any(reader.target is aten.hardsigmoid.default for reader in readers)
