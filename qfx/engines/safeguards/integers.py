"""Integers that an engine computes in 32 bits, or as floats."""

import math
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from qfx.ir.edit import (
    add_call,
    constant_of,
    is_float,
    is_pointwise,
    is_pure,
    nodes_in,
    op_of,
    reachable,
    readers,
    value_of,
)
from qfx.ir.numbers import qdq
from qfx.ir.private import tree_leaves
from qfx.ir.roles import role_of
from qfx.ir.types import Runtime

aten = torch.ops.aten
Dtypes = Collection[torch.dtype]
LARGEST = 2**24 - 1
"""float32 has this integer, and all below it."""

_SUMS = (aten.add, aten.sub, aten.rsub, aten.sum, aten.cumsum)
_PRODUCTS = (aten.mul, aten.pow, aten.square)  # These may wrap around to a small number.
_OTHERS = (aten.prod, aten.cumprod, aten.addcmul, aten.matmul, aten.mm, aten.bmm, aten.dot, aten.mv)
_SHIFTS = (aten.__lshift__, aten.bitwise_left_shift)
_CASTS = (aten.to, aten._to_copy, aten.type_as)
_MAKERS = (aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.arange)
_FILLS = (*_MAKERS, aten.fill, aten.masked_fill, aten.scatter, aten.constant_pad_nd, aten.pad)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.clamp)


def _is(node: Node, dtypes: Dtypes) -> bool:
    return any(getattr(x, "dtype", None) in dtypes for x in tree_leaves(value_of(node)))


def _is_cast_from_float(node: Node) -> bool:
    return op_of(node) in _CASTS and is_float(node.args[0])


def _multiplies(node: Node) -> bool:
    return op_of(node) in (*_PRODUCTS, *_OTHERS, *_SHIFTS) or _is_cast_from_float(node)


def _has_large_constant(node: Node, dtypes: Dtypes) -> bool:
    if (tensor := constant_of(node)) is not None:
        own = tensor.dtype in dtypes and not all(map(qdq.is_qdq, node.users))
        return own and bool((tensor.double().abs() > LARGEST).any())
    computes = is_pointwise(node) or op_of(node) in (*_FILLS, aten.floor_divide, aten.__and__)
    if not (computes and any(_is(x, dtypes) for x in [node, *node.all_input_nodes])):
        return False
    return not is_float(node) and any(type(x) is int and abs(x) > LARGEST for x in node.args)


def has_large_constant(graph: GraphModule, dtypes: Dtypes) -> bool:
    return bool(dtypes) and any(_has_large_constant(x, dtypes) for x in graph.graph.nodes)


def alarms(graph: GraphModule, dtypes: Dtypes) -> list[Node]:
    """For each op whose integers can grow, whether one has passed `LARGEST`. Sizes only add up."""
    inputs, found = graph.graph.find_nodes(op="placeholder"), []
    of_data, of_sizes = reachable(inputs, readers), reachable(inputs, lambda x: x.users)
    for node in [x for x in graph.graph.nodes if x in of_sizes and _is(x, dtypes)]:
        if _multiplies(node) or (node in of_data and op_of(node) in _SUMS):
            after = node.next
            sizes = add_call(after, aten.abs.default, _in_floats(node, after))
            large = add_call(after, aten.gt.Scalar, sizes, LARGEST)
            if _is_cast_from_float(node):  # No integer is right for infinity, so none is wrong.
                finite = add_call(after, aten.lt.Scalar, sizes, math.inf)
                large = add_call(after, aten.logical_and.default, large, finite)
            found.append(add_call(after, aten.any.default, large))
    return found


def _in_floats(node: Node, before: Node) -> Node:
    def as_float(x: Runtime) -> Runtime:
        if not torch.is_tensor(value_of(x)):
            return x
        return add_call(before, aten._to_copy.default, x, dtype=torch.float32)

    if op_of(node) in _PRODUCTS and callable(node.target):
        return add_call(before, node.target, *map(as_float, node.args))
    if op_of(node) in _SHIFTS:
        return add_call(before, aten.ldexp.Tensor, *map(as_float, node.args))
    return as_float(node.args[0] if _is_cast_from_float(node) else node)


def at_risk(
    graph: GraphModule, dtypes: Dtypes, small: Collection[Node], as_floats: bool
) -> dict[Node, str]:
    """The ops on integers that may be large, each with the reason.

    Args:
        small: The inputs that are known not to be.
        as_floats: Whether the engine holds them as floats, in which a large one stays large.
    """
    large = set[Node]()
    for node in filter(lambda x: _is(x, dtypes), graph.graph.nodes):
        arises = node.op == "placeholder" or _multiplies(node) or _has_large_constant(node, dtypes)
        if (arises and node not in small) or (_reads(node, large) and not _bounds(node)):
            large.add(node)
    calls = (node for node in graph.graph.nodes if node.op == "call_function" and is_pure(node))
    found = [node for node in calls if node in large or _reads(node, large)]
    if as_floats:
        found = [node for node in found if not _needs_no_digits(node, dtypes)]
    return dict.fromkeys(found, "its integers may pass 2²⁴, and the engine would round those")


def _reads(node: Node, large: set[Node]) -> bool:
    return any(x in large and node in readers(x) for x in node.all_input_nodes)


def _bounds(node: Node) -> bool:
    return node.target is aten.clamp.default and len(node.args) == 3 and None not in node.args


def _needs_no_digits(node: Node, dtypes: Dtypes) -> bool:
    """Such as a test of a mask, or a cast to float."""
    if node.op == "output" or _has_large_constant(node, dtypes):
        return False
    if op_of(node) in _COMPARISONS:
        others = [x for x in nodes_in(node.args[1:]) if torch.is_tensor(value_of(x))]
        return all(map(_bounds, others)) and (_bounds(node) or not _is(node, dtypes))
    if op_of(node) in _CASTS and (is_float(node) or _is(node, [torch.bool])):
        return True
    moves = role_of(node) in ("reshape", "select") or op_of(node) in (aten.expand, *_CASTS)
    return moves and all(_needs_no_digits(user, dtypes) for user in readers(node))
