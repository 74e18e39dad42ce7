"""Letting NaN through a Q/DQ graph, although no integer stands for it."""

import dataclasses
import math
import operator

import torch
from torch.fx import GraphModule, Node

from qfx.ir import qdq
from qfx.ir.edit import (
    add_call,
    arguments,
    is_float,
    is_pointwise,
    op_of,
    operand,
    reachable,
    schema_of,
    value_of,
)
from qfx.ir.roles import role_of
from qfx.passes.base import Pass

aten = torch.ops.aten
_PICKS = (aten.index, aten.index_select, aten.gather, aten.narrow, aten.where, aten.masked_fill)


@dataclasses.dataclass(frozen=True)
class KeepNaN(Pass):
    """f(Q(x))  →  where(any(isnan(x)), NaN, f(Q(x))), at the first Qs that a float input reaches

    Only the sample that held NaN is filled with it, unless samples may mix or their number is
    fixed. NaN that the model removes before a Q has no effect.
    """

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        end, results = graph.graph.output_node(), dict[Node, Node]()
        for node in _first_qs(graph):
            later = reachable([node], lambda x: filter(_holds_tensors, x.users))
            rows = _keeps_samples_apart(node, later)
            for output in sorted(filter(is_float, later.intersection(end.all_input_nodes))):
                example = value_of(output)
                own = rows and str(example.shape[:1]) == str(value_of(node).shape[:1])
                found = _has_nan(node, example.ndim if own else 0)
                so_far = results.get(output, output)
                results[output] = add_call(end, aten.masked_fill.Scalar, so_far, found, math.nan)
        for output, result in results.items():
            end.replace_input_with(output, result)
        return bool(results)


def _has_nan(quantize: Node, rank: int) -> Node:
    """For each sample, as a tensor of this rank, or with none for all. It stands beside the Q."""
    found = add_call(quantize, aten.isnan.default, operand(quantize))
    if not rank:
        return add_call(quantize, aten.any.default, found)
    if value_of(quantize).ndim > 2:  # In two steps, which a GPU does twice as fast.
        found = add_call(quantize, aten.any.dim, found, -1)
    found = add_call(quantize, aten.unsqueeze.default, found, -1)
    found = add_call(
        quantize, aten.any.dim, add_call(quantize, aten.flatten.using_ints, found, 1), 1
    )
    return add_call(quantize, aten.reshape.default, found, [-1] + [1] * (rank - 1))


def _holds_tensors(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor | list | tuple) and node.op != "output"


def _first_qs(graph: GraphModule) -> list[Node]:
    """The Qs that may read an input's NaN, but for those that depend on one which has seen it."""
    holds, seen, found = dict[Node, set[Node]](), dict[Node, set[Node]](), []
    for node in filter(_holds_tensors, graph.graph.nodes):
        holds[node], seen[node] = (
            set().union(*(facts.get(x, ()) for x in node.all_input_nodes))
            for facts in (holds, seen)
        )
        if node.op == "placeholder" and is_float(node):
            holds[node] = {node}
        elif qdq.is_quantize(node):
            found += [node] * bool(holds[node] - seen[node])
            holds[node], seen[node] = set(), seen[node] | holds[node]
        elif torch.is_tensor(value_of(node)) and not is_float(node):
            holds[node] = set()
        elif holds[node] - seen[node] and _picks(node):  # Its Q sees only a part of the input.
            holds[node] = {node}
    return found


def _picks(node: Node) -> bool:
    return role_of(node) == "select" or op_of(node) in _PICKS or node.target is operator.getitem


def _keeps_samples_apart(start: Node, later: set[Node]) -> bool:
    size = value_of(start).shape[0] if value_of(start).ndim else 0
    if isinstance(size, int) or not (batch := size.node.expr).is_Symbol:
        return False

    def axes(node: Node) -> list[int]:
        x = value_of(node)
        sizes = (x if isinstance(x, torch.Tensor) else x[0]).shape
        return [i for i, n in enumerate(sizes) if not isinstance(n, int) and n.node.expr.has(batch)]

    if any(len(axes(node)) != 1 for node in later):
        return False
    edges = ((x, user) for x in later for user in x.users if user in later)
    return not any(_may_mix(user, x, axes(x)[0]) for x, user in edges)


def _may_mix(node: Node, x: Node, axis: int) -> bool:
    """Whether an op may combine or reorder the samples, which lie on this axis of `x`."""
    if is_pointwise(node) or qdq.is_qdq(node) or role_of(node) in ("reshape", "dropout"):
        return False
    if schema_of(node) is None:
        return node.target is not operator.getitem
    given, rank = arguments(node), value_of(x).ndim
    if (named := given.get("dim", given.get("dims"))) is not None:
        named = named if isinstance(named, list | tuple) else [named]
        return not named or axis in [dim % rank for dim in named]
    if role_of(node) == "linear" or op_of(node) is aten.layer_norm:
        return axis == rank - 1 or x is not node.args[0]
    last = role_of(node) in ("attention", "matmul") and rank < 3 and x is not node.args[0]
    return axis > 0 or last or op_of(node) in _PICKS or bool(given.get("training"))
