"""Decomposing attention, so that its two matrix products can be quantized."""

import dataclasses
import functools
import math

import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import add_call, arguments, is_pure, replace, size_at, value_of
from qfx.ir.module import Module
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.roles import multiply_adds, role_of
from qfx.passes.base import Pass

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenAttention(Pass):
    """attention(q, k, v, mask)  →  e = exp(s − max(s)), with s = (q × scale) @ kᵀ + mask
                                    e @ v / sum(e)

    Dividing last gives each row of `e` a peak of 1. Softmax's own results over a long sequence
    are so small that most would round to zero. Attention stays whole if it has dropout, is
    annotated, has a head size that varies, or is in a graph with state.

    Attributes:
        above: Attention stays whole, and so in float, unless it has more than this share of the
            graph's multiply-adds. Engines have quick float kernels for the whole op.
        last_resort: Whether attention also stays whole if the graph has any other multiply-adds,
            as suits an engine that fuses attention in float.
    """

    above: float = 0.045
    last_resort: bool = False

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        if isinstance(graph, Module) and graph.signature.state:
            return False  # Engines fuse attention with its cache.
        work = {node: multiply_adds(node, example_shape) for node in graph.graph.nodes}
        found = [node for node in work if role_of(node) == "attention" and _can_decompose(node)]
        own, total = sum(work[node] for node in found), sum(work.values())
        if own <= self.above * total or (self.last_resort and own < total):
            return False
        for node in reversed(found):  # New nodes have no shapes yet.
            replace(node, _decomposed(node))
        return True


def _can_decompose(node: Node) -> bool:
    fixed_heads = isinstance(value_of(node.args[0]).shape[-1], int)
    return is_pure(node) and fixed_heads and not annotation_of(node)


def _decomposed(node: Node) -> Node:
    given = arguments(node)
    query, key, value = given["query"], given["key"], given["value"]
    call, example = functools.partial(add_call, node), value_of(query)
    scale = 1 / math.sqrt(example.shape[-1]) if given["scale"] is None else given["scale"]
    masks = [] if given["attn_mask"] is None else [given["attn_mask"]]
    hidden = [call(aten.logical_not.default, m) for m in masks if value_of(m).dtype == torch.bool]
    if given["is_causal"]:
        sizes = [size_at(node, query, -2), size_at(node, key, -2)]
        ones = call(aten.ones.default, sizes, dtype=torch.bool, device=example.device)
        hidden.append(call(aten.triu.default, ones, 1))

    def for_each_head(x: Node) -> Node:
        count = example.shape[-3] // value_of(x).shape[-3] if given["enable_gqa"] else 1
        return x if count == 1 else call(aten.repeat_interleave.self_int, x, count, -3)

    query = query if scale == 1 else call(aten.mul.Tensor, query, scale)
    scores = call(aten.matmul.default, query, call(aten.transpose.int, for_each_head(key), -2, -1))
    for mask in masks:
        if value_of(mask).is_floating_point():
            scores = call(aten.add.Tensor, scores, mask)
    for mask in hidden:
        scores = call(aten.masked_fill.Scalar, scores, mask, -math.inf)
    peak = call(aten.amax.default, scores, [-1], True)
    # The two floors make a row that is wholly masked come out as 0, as it does in PyTorch.
    if masks:
        peak = call(aten.clamp_min.default, peak, torch.finfo(example.dtype).min)
    weights = call(aten.exp.default, call(aten.sub.Tensor, scores, peak))
    total = call(aten.clamp_min.default, call(aten.sum.dim_IntList, weights, [-1], True), 1.0)
    return call(aten.div.Tensor, call(aten.matmul.default, weights, for_each_head(value)), total)
