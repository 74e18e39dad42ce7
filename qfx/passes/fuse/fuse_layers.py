"""Turning each quantized layer into one op."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.analysis.shapes import example_shape, inferred
from qfx.ir.edit import arguments, operand, prune, replace, size_at, value_of
from qfx.ir.numbers import fused, qdq
from qfx.ir.numbers.fused import Layer
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import is_compressed_layer, is_quantized_layer, known_value
from qfx.ir.roles import multiply_adds, role_of
from qfx.passes.base import Pass
from qfx.passes.fuse import weights
from qfx.passes.fuse.edits import call, constant, drop_copies, permuted, plain_grid
from qfx.passes.fuse.epilogues import absorb, plain_channels
from qfx.passes.fuse.recode import recode, signed

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class FuseLayers(Pass):
    """Q(relu(conv(DQ(x), DQ(w), b) + DQ(r)))  →  layer(x, w, channels, r), with channels last

    A conv, a linear layer or a matmul whose operands are quantized, or whose weight alone is,
    becomes one op. That takes in what follows, while each result has one user: factors and shifts
    for each channel, a residual, an activation, and a Q. It sees through permutes and reshapes.

    A transposed conv becomes a plain one, and a shuffle of its result. uint8 becomes int8.
    Experts become an op too, which takes nothing in.
    A layer stays if it has 16 bits, or scales that are found at run time or lie on another axis.
    """

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        changed = drop_copies(graph.graph) | recode(graph, signed)
        found = (x for x in graph.graph.nodes if is_quantized_layer(x) or is_compressed_layer(x))
        made = [_fuse(layer) for layer in list(found) if not why_unfused(layer)]
        prune(graph)
        for node in filter(lambda node: node.users and node.target is fused.LAYER, made):
            absorb(node)
        return changed or bool(made)


def why_unfused(layer: Node) -> str | None:
    """For a layer with a quantized weight."""
    x, weight = operand(layer), operand(layer, 1)
    if not (grid := Grid.of(weight)):
        return "its weight's scale is found at run time"
    if is_quantized_layer(layer):
        if not (own := plain_grid(x)):
            return "its input does not have 8 bits and one scale that calibration found"
        if own.format.integer != grid.format.integer or not (
            own.format.integer or own.dtype == grid.dtype
        ):
            return "its operands are in two formats"
    if _is_constant(weight):
        return weights.obstacle(layer, grid)
    ranks = value_of(x).ndim, value_of(weight).ndim
    if role_of(layer) in ("linear", "matmul") and plain_grid(weight) and min(ranks) > 1:
        return None
    return "its weight is computed, and is no matrix with one scale"


def _is_constant(node: Node) -> bool:
    while qdq.is_qdq(node):
        node = operand(node)
    return known_value(node) is not None


def _fuse(layer: Node) -> Node:
    """Replace a layer. The result is the fused op, which views may follow."""
    x, grid, given = operand(layer), Grid.of(operand(layer, 1)), arguments(layer)
    assert grid
    options, scale = Layer(dtype=value_of(layer).dtype), 1.0
    if is_quantized_layer(layer) and (own := plain_grid(x)):
        x, scale = operand(x), float(own.scale)
        options = dataclasses.replace(options, zero_point=int(own.zero_point))
    bias = known_value(given.get("bias"))
    if not _is_constant(operand(layer, 1)):
        (node, result), bias = _computed(layer, x, grid, scale, options), None
    else:
        weight = weights.weight_of(layer, grid)
        weight = dataclasses.replace(weight, scale=weight.scale * scale)
        bias = None if bias is None else bias.float().expand(len(weight.scale))
        if role_of(layer) in ("linear", "matmul"):
            node = result = _add_layer(layer, x, weight, bias, options)
        elif role_of(layer) == "experts":
            node = result = _experts(
                layer, weight, fused.Experts(dtype=options.dtype, count=given["count"])
            )
        else:
            node, result = _conv(layer, x, weight, bias, options)
    if bias is None and (computed := given.get("bias")) is not None:
        if role_of(layer) != "linear":
            space = [1] * (value_of(layer.args[1]).ndim - 2)
            computed = call(layer, aten.reshape.default, computed, [-1, *space])
        result = call(layer, aten.add.Tensor, result, computed)
    node.meta["multiply_adds"] = multiply_adds(layer, example_shape)
    replace(layer, result)
    return node


def _add_layer(
    before: Node, x: Node, weight: weights.Weight, bias: Tensor | None, options: Layer
) -> Node:
    operands, options = _stored(before, weight, bias, options)
    return call(before, fused.LAYER, x, *operands, None, str(options))


def _experts(layer: Node, weight: weights.Weight, options: Layer) -> Node:
    chosen, (operands, options) = operand(layer, 2), _stored(layer, weight, None, options)
    others = (operand(x, 5) for x in chosen.users if x.target is fused.EXPERTS)
    if not (order := next(others, None)):
        order = call(layer, aten.argsort.default, call(layer, aten.flatten.using_ints, chosen))
    return call(layer, fused.EXPERTS, operand(layer), *operands, chosen, order, str(options))


def _stored(
    before: Node, weight: weights.Weight, bias: Tensor | None, options: Layer
) -> tuple[tuple[Node | None, ...], Layer]:
    channels = plain_channels(weight.scale, len(weight.scale))
    channels[fused.BIAS] = 0 if bias is None else bias
    channels[fused.WEIGHT_ZERO] = weight.zero_point
    asymmetric = bool(weight.zero_point.any())
    options = dataclasses.replace(options, asymmetric=asymmetric, block=weight.block)
    operands = (
        constant(before, "packed", weight.values.flatten(2)),
        constant(before, "channels", channels),
        None if weight.blocks is None else constant(before, "blocks", weight.blocks),
    )
    return operands, options


def _conv(
    layer: Node, x: Node, weight: weights.Weight, bias: Tensor | None, options: Layer
) -> tuple[Node, Node]:
    given, kernel = arguments(layer), weight.values.shape[2:-1]
    rank, batched = len(kernel), value_of(x).ndim == len(kernel) + 2
    x = x if batched else call(layer, aten.unsqueeze.default, x, 0)
    x = permuted(layer, x, [0, *range(2, rank + 2), 1])
    options = options.sliding(kernel, given["stride"], given["padding"], given["dilation"])
    if role_of(layer) == "conv":
        node = result = _add_layer(layer, x, weight, bias, options)
    else:
        node, result = _transposed(layer, x, weight, bias, options)
    result = permuted(layer, result, [0, rank + 1, *range(1, rank + 1)])
    return node, result if batched else call(layer, aten.select.int, result, 0, 0)


def _transposed(
    layer: Node, x: Node, weight: weights.Weight, bias: Tensor | None, options: Layer
) -> tuple[Node, Node]:
    """A plain conv makes all that any tap reaches, and the padding is cut from that."""
    groups, extra = arguments(layer)["groups"], arguments(layer)["output_padding"]
    stride, starts = options.stride, options.padding
    spans = [d * (k - 1) + 1 for k, d in zip(options.kernel, options.dilation, strict=True)]
    ends = [span + extra[axis % len(extra)] - starts[axis] for axis, span in enumerate(spans)]
    taps = [-(-max(both) // s) for *both, s in zip(spans, ends, stride, strict=True)]
    if bias is not None:
        bias = bias.view(groups, 1, -1).expand(-1, math.prod(stride), -1).flatten()
    weight = weights.by_phase(weight, stride, options.dilation, taps)
    node = _add_layer(layer, x, weight, bias, options.sliding(taps, padding=[t - 1 for t in taps]))
    result = _shuffled(layer, node, groups, stride)
    for axis, start in enumerate(starts):
        if (end := ends[axis] - taps[axis] * stride[axis]) or start:
            result = call(layer, aten.slice.Tensor, result, axis + 1, start, end or None)
    return node, result


def _shuffled(before: Node, x: Node, groups: int, stride: tuple[int, ...]) -> Node:
    """(batch, *space, groups × phases × outputs) → (batch, *(space × phases), groups × outputs)"""
    rank = len(stride)
    x = call(before, aten.unflatten.int, x, -1, [groups, *stride, -1])
    pairs = [axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i)]
    x = permuted(before, x, [0, *pairs, rank + 1, 2 * rank + 2])
    for axis in range(1, rank + 2):
        x = call(before, aten.flatten.using_ints, x, axis, axis + 1)
    return x


def _computed(layer: Node, x: Node, grid: Grid, scale: float, options: Layer) -> tuple[Node, Node]:
    """Each matrix of a stack is one group."""
    weight, rank = operand(operand(layer, 1)), value_of(layer).ndim
    if role_of(layer) == "matmul":
        weight = call(layer, aten.transpose.int, weight, -1, -2)
    channels = plain_channels((grid.scale * scale).to(value_of(layer).device), 1)
    channels[fused.WEIGHT_ZERO] = grid.zero_point
    options = dataclasses.replace(options, computed=True, asymmetric=bool(grid.zero_point))
    rest = constant(layer, "channels", channels), None, None, str(options)
    if value_of(weight).ndim == 2:
        node = call(layer, fused.LAYER, x, call(layer, aten.unsqueeze.default, weight, 0), *rest)
        return node, node

    def size(tensor: Node, axis: int) -> int | Node:
        found = size_at(layer, tensor, axis % value_of(tensor).ndim)
        return inferred(found, tensor) if isinstance(found, Node) else found

    def stacked(axis: int) -> int | Node:
        having = (y for y in (x, weight) if value_of(y).ndim >= -axis)
        return next((size(y, axis) for y in having if str(value_of(y).shape[axis]) != "1"), 1)

    stack, outputs = [stacked(axis) for axis in range(-rank, -2)], size(weight, -2)
    x, weight = (
        call(
            layer,
            aten.flatten.using_ints,
            call(layer, aten.expand.default, y, [*stack, -1, -1]),
            0,
            -3,
        )
        for y in (x, weight)
    )
    rows = call(layer, aten.flatten.using_ints, permuted(layer, x, [1, 0, 2]), 1)
    node = call(layer, fused.LAYER, rows, weight, *rest)
    result = call(layer, aten.unflatten.int, node, -1, [*stack, outputs])
    return node, permuted(layer, result, [*range(1, rank - 1), 0, rank - 1])
