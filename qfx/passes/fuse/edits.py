"""Edits that the fusion passes share. Each new node has its example value at once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument

from qfx.ir.analysis.mutation import may_alias
from qfx.ir.analysis.origin import name_of
from qfx.ir.analysis.shapes import inferred
from qfx.ir.edit import (
    add_call,
    add_constant,
    is_float,
    is_pure,
    literal,
    op_of,
    operand,
    reachable,
    value_of,
)
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.pairs import add_parameters, typed
from qfx.ir.roles import role_of
from qfx.ir.types import Function

aten = torch.ops.aten
_COPIES = (aten.clone, aten.contiguous, aten.detach, aten.to, aten.reshape, aten.slice, aten.expand)


def call(before: Node, op: Function, x: Node, *args: Argument, **kwargs: Argument) -> Node:
    return inferred(add_call(before, op, x, *args, **kwargs), x)


def constant(before: Node, name: str, tensor: Tensor) -> Node:
    stored = add_constant(before, f"{name_of(before)}.{name}", tensor.contiguous(), buffer=True)
    return inferred(stored, before)


def order_of(node: Node) -> list[int] | None:
    """The axes that a permute or a transpose takes, in its result's order."""
    if op_of(node) not in (aten.permute, aten.transpose):
        return None
    order = list(range(rank := value_of(node).ndim))
    if op_of(node) is aten.permute:
        return [axis % rank for axis in literal(node, 1)]
    a, b = literal(node, 1), literal(node, 2)
    order[a], order[b] = order[b], order[a]
    return order


def permuted(before: Node, x: Node, order: Sequence[int]) -> Node:
    """Permutes in a row become one, or none."""
    while earlier := order_of(x):
        x, order = operand(x), [earlier[axis] for axis in order]
    if list(order) == sorted(order):
        return x
    known = (user for user in x.users if user < before and order_of(user) == list(order))
    return next(known, None) or call(before, aten.permute.default, x, list(order))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def moves_values(node: Node) -> bool:
    """Whether it only picks or reorders the values of its first operand."""
    plain = role_of(node) in ("reshape", "select") or op_of(node) is aten.unflatten
    return plain and op_of(node) is not aten.repeat and node.target is not aten.view.dtype


def drop_copies(graph: Graph) -> bool:
    """Remove the ops that change nothing, which would stand between ops that can be fused."""
    found = [
        node
        for node in graph.nodes
        if _changes_nothing(node) and not any(map(_sees_memory, _aliases_read(node)))
    ]
    for node in found:
        node.replace_all_uses_with(operand(node))
        graph.erase_node(node)
    return bool(found)


def _changes_nothing(node: Node) -> bool:
    if role_of(node) == "dropout":
        return is_pure(node)
    if op_of(node) not in _COPIES or not is_float(node):
        return False
    old, new = value_of(node.args[0]), value_of(node)
    return same_shape(node, operand(node)) and (old.dtype, old.device) == (new.dtype, new.device)


def same_shape(a: Node, b: Node) -> bool:
    """For all inputs, and not only for the example."""
    return str(value_of(a).shape) == str(value_of(b).shape)


def _aliases_read(node: Node) -> set[Node]:
    """Its users and, for a copy that must stay apart from its source, its views' users too."""
    if op_of(node) is not aten.clone:
        return set(node.users)
    return reachable(node.users, lambda x: x.users if may_alias(x) else ())


def _sees_memory(user: Node) -> bool:
    name = str(op_of(user))
    return user.op == "output" or not is_pure(user) or "view" in name or "strided" in name


def plain_grid(node: object) -> Grid | None:
    """The grid of a Q or a DQ, if it has 8 bits and one scale, which is known."""
    grid = Grid.of(node) if isinstance(node, Node) and qdq.is_qdq(node) else None
    return grid if grid and grid.axis is None and grid.format.bits == 8 else None


def rounded(before: Node, x: Node, grid: Grid) -> Node:
    """DQ(Q(x))."""
    parameters = add_parameters(before, name_of(before), grid)
    for part in parameters[:2]:
        if isinstance(part, Node):
            inferred(part, x)
    quantized = call(before, grid.ops[0], x, *parameters)
    return typed(add_call(before, grid.ops[1], quantized, *parameters), value_of(x))
