"""Turning attention and the Q after it into one op."""

import dataclasses

import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import arguments, is_pure, literal, op_of, operand, replace, value_of
from qfx.ir.numbers import fused
from qfx.ir.roles import multiply_adds, role_of
from qfx.passes.base import Pass
from qfx.passes.fuse.edits import (
    call,
    constant,
    drop_copies,
    moves_values,
    only_user,
    order_of,
    permuted,
)
from qfx.passes.fuse.epilogues import absorb, ends_in_q, plain_channels

aten = torch.ops.aten
_LARGEST_HEAD, _LONGEST = 128, 1024
_AND = (aten.__and__, aten.bitwise_and, aten.logical_and)
_SWAP = [0, 2, 1, 3]


@dataclasses.dataclass(frozen=True)
class FuseAttention(Pass):
    """Q(reshape(transpose(attention(q, k, v))) × factor + shift)  →  attention(q, k, v, channels)

    Its products stay in float. PyTorch's own kernel is as fast, and so stays, if the result is not
    quantized, if the mask differs between queries, for a fixed length over 1,024, and for heads of
    over 128 values or not a multiple of 8. Any attention loses a mask that plainly hides nothing.
    """

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        changed = drop_copies(graph.graph)
        found = [x for x in graph.graph.nodes if role_of(x) == "attention"]
        for node in found:
            if (mask := arguments(node)["attn_mask"]) and _is_true(mask):
                node.update_arg(3, None)
                changed = True
        found = list(filter(_fits, found))
        for node in found:
            _fuse(node)
        return changed or bool(found)


def _is_true(mask: Node) -> bool:
    """Whether it is a test such as `arange(n) >= 0`, which libraries write for no mask at all."""
    if _is_view(mask):
        return _is_true(operand(mask))
    if op_of(mask) in _AND:
        return all(isinstance(x, Node) and _is_true(x) for x in mask.args)
    if op_of(mask) in (aten.ones, aten.new_ones):
        return bool(value_of(mask).dtype == torch.bool)
    return mask.target is aten.ge.Scalar and literal(mask, 1) == 0 and _counts(operand(mask))


def _counts(x: Node) -> bool:
    while _is_view(x) or (op_of(x) is aten.add and x.args[1] == 0):
        x = operand(x)
    return x.target is aten.arange.default


def _is_view(x: Node) -> bool:
    unchanged = op_of(x) is aten.to and value_of(x).dtype == value_of(x.args[0]).dtype
    return unchanged or moves_values(x) or op_of(x) is aten.expand


def _least(mask: Node) -> Node:
    """The smallest tensor that broadcasts to a mask."""
    if op_of(mask) is aten.expand or (_is_view(mask) and op_of(mask) is aten.to):
        return _least(operand(mask))
    if op_of(mask) in _AND and len(mask.all_input_nodes) == 2:
        others = [x for x in mask.all_input_nodes if not _is_true(x)]
        return _least(others[0]) if len(others) == 1 else mask
    return mask


def _fits(node: Node) -> bool:
    given = arguments(node)
    query, key, value = operands = [value_of(given[name]) for name in ("query", "key", "value")]
    if not (is_pure(node) and ends_in_q(node, only_user(node))) or any(
        x.ndim != 4 for x in operands
    ):
        return False
    sizes = [x.shape[axis] for x in operands for axis in (1, 3)]
    mask = given["attn_mask"] and value_of(_least(given["attn_mask"]))
    return (
        (mask is None or mask.ndim < 2 or str(mask.shape[-2]) == "1")
        and not (isinstance(key.shape[2], int) and key.shape[2] > _LONGEST)
        and all(isinstance(size, int) for size in sizes)
        and all(size % 8 == 0 and size <= _LARGEST_HEAD for size in sizes[1::2])
        and str(query.shape[0]) == str(key.shape[0]) == str(value.shape[0])
        and key.shape[1] == value.shape[1]
        and query.shape[1] % key.shape[1] == 0
        and query.dtype != torch.float64
        and (given["scale"] is None or (isinstance(given["scale"], float) and given["scale"] > 0))
    )


def _fuse(node: Node) -> None:
    given = arguments(node)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    heads, size = value_of(node).shape[1::2]
    mask = mask and _least(mask)
    options = fused.Attention(
        scale=given["scale"] or value_of(query).shape[3] ** -0.5,
        causal=given["is_causal"],
        dtype=value_of(node).dtype,
    )
    channels = plain_channels(torch.ones((), device=value_of(node).device), heads * size)
    rest = constant(node, "channels", channels), str(options)
    made = call(node, fused.ATTENTION, query, key, value, mask, *rest)
    made.meta["multiply_adds"] = multiply_adds(node, example_shape)
    result = call(node, aten.unflatten.int, made, -1, [heads, size])
    # Models put the heads side by side again, as the fused op has them already.
    if (swap := only_user(node)) and order_of(swap) == _SWAP:
        replace(swap, result)
        node.graph.erase_node(node)
    else:
        replace(node, permuted(node, result, _SWAP))
    absorb(made)
