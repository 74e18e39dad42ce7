"""A decoder's graph for one token, over a cache whose capacity is fixed.

To the model's own code, the cache is as long as its capacity, and padded before its tokens. In
memory the tokens come first, so that the next one is written in place. A count on the device says
by how much the two orders differ.
"""

import dataclasses
import functools
import math

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from qfx.converters.builder import Size, Unsupported
from qfx.converters.table import shape_of
from qfx.engines import padding
from qfx.engines.plan import specialize
from qfx.engines.sizes import input_shapes
from qfx.ir.analysis.shapes import complete
from qfx.ir.edit import (
    add_call,
    arguments,
    literal,
    op_of,
    operand,
    prune,
    readers,
    replace,
    results_of,
    size_at,
    value_of,
)
from qfx.ir.module import Module
from qfx.ir.roles import role_of

aten = torch.ops.aten


def old_sizes(graph: Module) -> set[Size]:
    """Those that count old tokens."""
    shapes = input_shapes(graph)
    return {n for i in graph.signature.start_empty for n in shapes[i][1:] if not isinstance(n, int)}


def growth_of(graph: Module, count: int) -> tuple[Size, list[tuple[int, Size] | None]]:
    """The size that counts the new tokens, and for each tensor of state its axis for the old."""
    shapes, found, new = input_shapes(graph), list[tuple[int, Size] | None](), set[Size]()
    for old, result in zip(shapes[-count:], results_of(graph)[-count:], strict=True):
        pairs = enumerate(zip(old, shape_of(value_of(result)), strict=True))
        changes = [(axis, a, b - a) for axis, (a, b) in pairs if a != b]
        found.append(changes[0][:2] if changes else None)
        new.update(change[2] for change in changes)
    interface = graph.signature.interface
    proved = padding.proved(graph, interface.padding if interface else ())
    named = {x.name: shape for x, shape in zip(graph.signature.inputs, shapes, strict=True)}
    if any(found) and old_sizes(graph) - {
        named[one.input][one.axis] for one in proved if one.before
    }:
        raise Unsupported("a padded cache may change its results")
    if len(new) > 1 or not isinstance(tokens := next(iter(new), shapes[0][1]), sympy.Symbol):
        raise Unsupported("its cache does not grow by one entry for each token")
    return tokens, found


def step_of(graph: Module, count: int, device: torch.device) -> GraphModule:
    """It also takes the number of old tokens for each size that grows, and gives new entries."""
    tokens, growth = growth_of(graph, count)
    draft, inputs = graph.sharing_weights(), []
    for x, shape in zip(graph.signature.inputs, input_shapes(graph), strict=True):
        sizes = tuple(1 if own == tokens else n for own, n in zip(shape, x.shape, strict=True))
        dynamic = tuple(axis for axis in x.dynamic if shape[axis] != tokens)
        inputs.append(dataclasses.replace(x, shape=sizes, dynamic=dynamic))
    draft.change_signature(inputs=tuple(inputs))
    draft, flat = specialize(draft, None, device), Graph()
    flat.output(flat.graph_copy(draft.graph, {}))
    step, results = GraphModule(draft, flat), literal(flat.output_node(), 0)[:-count]
    state, counts = flat.find_nodes(op="placeholder")[-count:], dict[Size, Node]()
    joins: dict[Node, Node] = {}
    for old, new, grows in zip(state, results_of(step)[-count:], growth, strict=True):
        if grows and (role_of(new) != "cat" or readers(old) != [new] or len(new.args[0]) != 2):
            raise Unsupported("it does more to its cache than append to it")
        if grows and grows[1] not in counts:
            with flat.inserting_after(flat.find_nodes(op="placeholder")[-1]):
                counts[grows[1]] = flat.placeholder(f"old_tokens_{len(counts)}")
            counts[grows[1]].meta["val"] = value_of(old).new_empty(1, dtype=torch.long)
        joins |= {new: counts[grows[1]]} if grows else {}
        results = [*results, new.args[0][1] if grows else new]
    flat.output_node().args = (results,)
    for node in [x for x in flat.nodes if role_of(x) == "attention"]:
        key, value = (_join_behind(operand(node, i)) for i in (1, 2))
        if key in joins and joins[key] is joins.get(value) and arguments(node)["attn_mask"]:
            _attend_in_place(node, key, value, joins[key])
    for join, seen in joins.items():  # Any other reader gets a copy in the model's order.
        (old, new), axis = literal(join, 0), literal(join, 1)
        places = _turned(join, size_at(join, old, axis % value_of(old).ndim), seen)
        join.update_arg(0, [add_call(join, aten.index_select.default, old, axis, places), new])
    prune(step)
    complete(step)
    return step


def _turned(before: Node, size: int | Node, by: Node) -> Node:
    moved = add_call(before, aten.add.Tensor, _counting(before, size, by), by)
    return add_call(before, aten.remainder.Scalar, moved, size)


def _counting(before: Node, size: int | Node, like: Node) -> Node:
    device = value_of(like.graph.find_nodes(op="placeholder")[0]).device
    return add_call(before, aten.arange.default, size, device=device)


def _unchanged(x: Node) -> Node:
    while op_of(x) in (aten.slice, aten.to, aten.clone, aten.contiguous):
        a, b = value_of(x), value_of(operand(x))
        if (shape_of(a), a.dtype) != (shape_of(b), b.dtype):
            break
        x = operand(x)
    return x


def _join_behind(x: Node) -> Node:
    """Past the repetition of heads that several queries share."""
    source = x = _unchanged(x)
    for op in (aten.reshape, aten.expand, aten.unsqueeze):
        if op_of(source) is not op or (op is aten.unsqueeze and source.args[1] != 2):
            return x
        source = _unchanged(operand(source))
    a, b = (shape_of(value_of(y)) for y in (x, source))
    return source if (a[0], a[2:]) == (b[0], b[2:]) else x


def _attend_in_place(node: Node, keys: Node, values: Node, seen: Node) -> None:
    """The old tokens and the new one are scored apart, and the mask is put in memory's order."""
    given, call = arguments(node), functools.partial(add_call, node)
    (old_keys, key), (old_values, value) = literal(keys, 0), literal(values, 0)
    (_, heads, _, width), groups = value_of(given["query"]).shape, value_of(key).shape[1]
    query = call(aten.reshape.default, given["query"], [-1, groups, heads // groups, width])
    query = call(aten.mul.Tensor, query, given["scale"] or width**-0.5)
    olds = call(aten.matmul.default, query, call(aten.transpose.int, old_keys, 2, 3))
    both = [olds, call(aten.sum.dim_IntList, call(aten.mul.Tensor, query, key), [-1], True)]
    scores = call(aten.to.dtype, call(aten.cat.default, both, -1), torch.float32)
    scores = call(aten.reshape.default, scores, [size_at(node, old_keys, 0), heads, 1, -1])

    size, mask = size_at(node, old_keys, 2), given["attn_mask"]
    places = _turned(node, size, call(aten.rsub.Scalar, seen, size))
    parts = [
        call(aten.index_select.default, mask, -1, places),
        call(aten.slice.Tensor, mask, -1, -1),
    ]
    shown = turned = call(aten.cat.default, parts, -1)
    if value_of(mask).dtype != torch.bool:
        scores = call(aten.add.Tensor, scores, turned)
        shown = call(aten.ne.Scalar, turned, -math.inf)
    hidden = call(aten.logical_not.default, shown)
    weights = call(aten.softmax.int, call(aten.masked_fill.Scalar, scores, hidden, -math.inf), -1)
    weights = call(aten.masked_fill.Scalar, weights, hidden, 0)  # Also where all are hidden.
    weights = call(aten.to.dtype, weights, value_of(node).dtype)
    weights = call(
        aten.reshape.default, weights, [size_at(node, old_keys, 0), groups, heads // groups, -1]
    )

    old = call(aten.matmul.default, call(aten.slice.Tensor, weights, -1, 0, -1), old_values)
    new = call(aten.mul.Tensor, call(aten.slice.Tensor, weights, -1, -1), value)
    shape = [-1, heads, 1, value_of(node).shape[-1]]
    result = call(aten.reshape.default, call(aten.add.Tensor, old, new), shape)
    result.meta["val"] = value_of(node)
    replace(node, result)
