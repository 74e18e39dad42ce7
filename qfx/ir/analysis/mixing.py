"""Whether ops combine values that lie at different places on an axis."""

import math
import operator

import sympy
import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis.masks import masked_scores
from qfx.ir.edit import arguments, is_float, is_pointwise, op_of, readers, schema_of, value_of
from qfx.ir.numbers import qdq
from qfx.ir.roles import is_lookup, role_of
from qfx.ir.types import Runtime

aten = torch.ops.aten
SAFEGUARD = "qfx.safeguard"
"""Key in the meta of a node that changes nothing while the inputs are right."""
PICKS = (aten.index, aten.index_select, aten.gather, aten.narrow, aten.where, aten.masked_fill)
_ALIKE = (aten.to, aten._to_copy, aten.type_as, aten.clone, aten.alias, aten.expand, aten.expand_as)
_BITWISE = (aten.__and__, aten.__or__, aten.where, aten.masked_fill)
_REORDERS = (aten.permute, aten.transpose, aten.mT, aten.movedim, aten.swapaxes)
_LIKE = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones)
_REGROUPS = (aten.reshape, aten.view, aten.flatten, aten.unflatten, aten._unsafe_view)
_DIVISIONS = (aten.floor_divide, aten.remainder, aten.fmod, aten.div)


def axes_with(node: Node, size: sympy.Symbol) -> list[int]:
    x = value_of(node)
    x = x[0] if isinstance(x, list | tuple) and x else x
    sizes = x.shape if isinstance(x, torch.Tensor) else ()
    return [i for i, n in enumerate(sizes) if not isinstance(n, int) and n.node.expr.has(size)]


def may_mix(node: Node, x: Node, axis: int) -> bool:
    """Whether an op may combine or reorder the values along this axis of its operand `x`."""
    if is_pointwise(node) or qdq.is_qdq(node) or role_of(node) in ("reshape", "dropout"):
        return False
    if schema_of(node) is None:
        return node.target is not operator.getitem
    if op_of(node) in (*_ALIKE, *_BITWISE, *_LIKE, aten._assert_tensor_metadata):
        return False
    given, rank = arguments(node), value_of(x).ndim
    if (named := given.get("dim", given.get("dims"))) is not None:
        named = named if isinstance(named, list | tuple) else [named]
        return not named or axis in [dim % rank for dim in named]
    if role_of(node) == "linear" or op_of(node) in (aten.layer_norm, aten.rms_norm):
        normalized = len(given.get("normalized_shape", [0]))
        return axis >= rank - normalized or x is not node.args[0]
    last = role_of(node) in ("attention", "matmul") and rank < 3 and x is not node.args[0]
    return axis > 0 or last or op_of(node) in PICKS or bool(given.get("training"))


def reader_of_padding(graph: GraphModule, size: sympy.Symbol, before: bool) -> Node | None:
    """The first op through which tokens that are added to a length could change the others'.

    Attention that has a mask does not count: a trial can show whether that hides them.
    """
    scores = masked_scores(graph.graph)
    for node in (x for x in graph.graph.nodes if SAFEGUARD not in x.meta):
        if not (schema_of(node) and isinstance(value_of(node), torch.Tensor | list | tuple)):
            continue
        if _reads_length(node, size) or (before and _groups_positions(node, size)):
            return node
        for x in node.all_input_nodes:
            axes = axes_with(x, size) if node in readers(x) else ()
            if any(_mixes_tokens(node, x, axis, size, scores, before) for axis in axes):
                return node
    return None


def _reads_length(node: Node, size: sympy.Symbol) -> bool:
    """As a number, and not as a shape. Positions may be counted on from it."""
    numbers = (x for x in map(value_of, node.all_input_nodes) if hasattr(x, "node"))
    if not any(x.node.expr.has(size) for x in numbers):
        return False
    if is_pointwise(node) or "fill_value" in arguments(node):
        filling = arguments(node).get("fill_value", node)
        return isinstance(filling, Node) and (is_float(node) or role_of(node) != "add")
    return op_of(node) is aten.linspace


def _groups_positions(node: Node, size: sympy.Symbol) -> bool:
    """As attention in chunks does, whose borders would move."""
    return op_of(node) in _DIVISIONS and not is_float(node) and bool(axes_with(node, size))


def _mixes_tokens(
    node: Node, x: Node, axis: int, size: sympy.Symbol, scores: set[Node], before: bool
) -> bool:
    op, role, given = op_of(node), role_of(node), arguments(node)
    if op in _REGROUPS:
        inner = _elements_after(x, axis)
        return not any(_elements_after(node, own) == inner for own in axes_with(node, size))
    if op in (aten.repeat, aten.narrow):
        return op is aten.narrow or given["repeats"][axis - value_of(x).ndim] != 1
    if role == "attention":
        return given["attn_mask"] is None and (before or not given["is_causal"])
    if role == "matmul":
        summed = axis == value_of(x).ndim - (1 if x is node.args[0] else 2)
        return summed and not _is_masked(node.args[0], scores)
    if is_lookup(node) or op in _REORDERS or not may_mix(node, x, axis):
        return False
    if role == "softmax" or op in (aten.amax, aten.sum):  # Those two, in attention that is opened.
        return not _is_masked(x, scores)
    if op is aten.slice and str(value_of(node).shape) == str(value_of(x).shape):
        return False
    if role == "select":  # The first token is never padding.
        start, end = given.get("index", given.get("start")) or 0, given.get("end", 1)
        return before or start != 0 or end != 1
    if role == "cat":  # Old tokens and new ones.
        return not all(isinstance(value_of(y).shape[axis], torch.SymInt) for y in given["tensors"])
    return op not in (aten.cumsum, aten.index, aten.index_select, aten.gather)


def _elements_after(node: Node, axis: int) -> object:
    sizes = value_of(node).shape[axis + 1 :]
    return math.prod(n if isinstance(n, int) else n.node.expr for n in sizes)


def _is_masked(x: Runtime, scores: set[Node]) -> bool:
    """Whether these are masked scores, or the weights that were made of those."""
    while x not in scores and (qdq.is_qdq(x) or _keeps_values(x)):
        x = x.args[0]
    return x in scores


def _keeps_values(x: Node) -> bool:
    return op_of(x) in _ALIKE or role_of(x) in ("reshape", "dropout")
