"""NaN in an input, which a Q would turn into an ordinary number."""

import math
import operator

import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis.mixing import PICKS, axes_with, may_mix
from qfx.ir.edit import (
    add_call,
    is_float,
    op_of,
    operand,
    reachable,
    readers,
    value_of,
)
from qfx.ir.numbers import qdq
from qfx.ir.roles import is_product, role_of

aten = torch.ops.aten
_TESTS = (
    aten.isnan,
    aten.isfinite,
    aten.nan_to_num,
    aten.nansum,
    aten.nanmean,
    aten.fmax,
    aten.fmin,
)


def may_be_in(node: Node) -> bool:
    return is_float(node) and bool(readers(node))


def is_in(x: torch.Tensor) -> bool:
    """For a tensor on the CPU. PyTorch's threads would go on spinning on an engine's cores."""
    if x.dtype not in (torch.float32, torch.float64):
        return bool(x.isnan().any())
    return math.isnan(x.detach().numpy().max(initial=0))


def is_expected_in(node: Node) -> bool:
    """Whether the model tests an input for NaN before any layer, as for missing values."""
    early = reachable([node], lambda x: (y for y in x.users if not is_product(y)))
    twice = (x for x in early if op_of(x) in (aten.eq, aten.ne) and x.args[0] is x.args[1])
    return any(op_of(x) in _TESTS for x in early) or any(twice)


def keep_nan(graph: GraphModule, floats: bool = False) -> bool:
    """Edit a graph as `qfx.passes.KeepNaN` does, and return whether that changed it."""
    end, results = graph.graph.output_node(), dict[Node, Node]()
    for node in _first_losses(graph, floats):
        later = reachable([node], lambda x: filter(_holds_tensors, x.users))
        rows = _keeps_samples_apart(node, later)
        for output in sorted(filter(is_float, later.intersection(end.all_input_nodes))):
            example = value_of(output)
            own = rows and str(example.shape[:1]) == str(value_of(operand(node)).shape[:1])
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
    if value_of(operand(quantize)).ndim > 2:  # In two steps, which a GPU does twice as fast.
        found = add_call(quantize, aten.any.dim, found, -1)
    found = add_call(quantize, aten.unsqueeze.default, found, -1)
    found = add_call(
        quantize, aten.any.dim, add_call(quantize, aten.flatten.using_ints, found, 1), 1
    )
    return add_call(quantize, aten.reshape.default, found, [-1] + [1] * (rank - 1))


def _holds_tensors(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor | list | tuple) and node.op != "output"


def _first_losses(graph: GraphModule, floats: bool) -> list[Node]:
    """The Qs that may read an input's NaN, but for those that depend on one which has seen it."""
    clamps = (x for x in graph.graph.nodes if role_of(x) in ("relu", "clamp", "max_pool"))
    clamped = reachable(clamps, lambda x: x.all_input_nodes) if floats else set()
    holds, seen, found = dict[Node, set[Node]](), dict[Node, set[Node]](), []
    for node in filter(_holds_tensors, graph.graph.nodes):
        holds[node], seen[node] = (
            set().union(*(facts.get(x, ()) for x in node.all_input_nodes))
            for facts in (holds, seen)
        )
        if node.op == "placeholder" and is_float(node):
            holds[node] = {node}
        elif qdq.is_quantize(node) or (node in clamped and is_product(node)):
            tested = holds[operand(node)]
            found += [node] * bool(tested - seen[node])
            holds[node], seen[node] = holds[node] - tested, seen[node] | tested
        elif torch.is_tensor(value_of(node)) and not is_float(node):
            holds[node] = set()
        elif holds[node] - seen[node] and _picks(node):  # Its Q sees only a part of the input.
            holds[node] = {node}
    return found


def _picks(node: Node) -> bool:
    return role_of(node) == "select" or op_of(node) in PICKS or node.target is operator.getitem


def _keeps_samples_apart(start: Node, later: set[Node]) -> bool:
    size = value_of(start).shape[0] if value_of(start).ndim else 0
    if isinstance(size, int) or not (batch := size.node.expr).is_Symbol:
        return False

    if any(len(axes_with(node, batch)) != 1 for node in later):
        return False
    edges = ((x, user) for x in later for user in x.users if user in later)
    return not any(may_mix(user, x, axes_with(x, batch)[0]) for x, user in edges)
