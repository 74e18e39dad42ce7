"""Laying a fused op's operands out for its kernel.

A matrix unit wants deep sums of aligned values. The functions on tensors here serve for a weight at
once, and for the input as nodes of the graph, where Inductor merges them into the Q before.
"""

import math
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.engines.triton import ops
from qfx.engines.triton.jobs import Norms
from qfx.ir.analysis.origin import op_name
from qfx.ir.analysis.shapes import inferred
from qfx.ir.edit import (
    add_call,
    arguments,
    constant_of,
    is_float,
    literal,
    operand,
    prune,
    replace,
    value_of,
)
from qfx.ir.numbers import fused
from qfx.ir.numbers.fused import BIAS, SCALE, WEIGHT_ZERO, Layer
from qfx.ir.roles import role_of
from qfx.ir.types import Runtime
from qfx.passes.fuse.edits import call, constant, only_user, permuted, plain_grid
from qfx.passes.fuse.epilogues import plain_channels

_ALIGNMENT, _LEAST_DEPTH = 16, 32
_WIDEST_WINDOW = 64  # The depthwise kernel unrolls a line of it.


def _pad(x: Tensor, pads: Sequence[int], fill: int) -> Tensor:
    """Bytes are padded as int8 and with zeros: Inductor gets FP8 and negative fills wrong."""
    if x.itemsize > 1:
        return F.pad(x, list(pads), value=fill)
    return (F.pad(x.view(torch.int8) ^ fill, list(pads)) ^ fill).view(x.dtype)


def padded(x: Tensor, groups: int, more: int, fill: int) -> Tensor:
    """With more channels in each group."""
    return _pad(x.unflatten(-1, (groups, -1)), (0, more), fill).flatten(-2)


def padded_like(x: Tensor, weight: Tensor, fill: int) -> Tensor:
    """Either operand of a matmul, in sixteens. One that varies always grows, to need no guard."""
    depth = weight.shape[-1]
    more = -depth % _ALIGNMENT if isinstance(depth, int) else _ALIGNMENT - depth % _ALIGNMENT
    return padded(x, 1 if x is weight else weight.shape[0], more, fill)


def in_blocks(x: Tensor, block: Sequence[int], pads: Sequence[int], fill: int) -> Tensor:
    """Each block of pixels as one pixel with all their channels."""
    x = _pad(x, [0, 0, *pads], fill)
    for axis, size in enumerate(block, 1):
        x = x.unfold(axis, size, size)
    return x.flatten(len(block) + 1)


def in_words(x: Tensor, block: Sequence[int], pads: Sequence[int], fill: int) -> Tensor:
    """The same, with each pixel padded to four bytes. Inductor moves those faster as one word."""
    octets, filler = x.view(torch.uint8).int(), fill & 255
    parts: list[Runtime] = [*octets.unbind(-1), filler, filler, filler][:4]
    words = parts[0] | parts[1] << 8 | parts[2] << 16 | (parts[3] - (parts[3] & 128) * 2) << 24
    outside = int.from_bytes(bytes([filler] * 4), signed=True)
    return in_blocks(words[..., None], block, pads, outside).contiguous().view(x.dtype)


FUNCTIONS = (padded, padded_like, in_blocks, in_words)


def lay_out(graph: GraphModule) -> None:
    """Put a kernel's op in the place of each fused op, and of each max pool of int8."""
    for node in list(graph.graph.nodes):
        if node.target is fused.ATTENTION:
            node.target = ops.ATTENTION
        elif node.target is fused.EXPERTS:
            node.target = ops.EXPERTS
        elif node.target is fused.LAYER:
            _lay_out_layer(node)
        elif node.target is fused.NORM and node.users:
            _norms(node)
        elif role_of(node) == "max_pool":
            _max_pool(node)
    prune(graph)


def _lay_out_layer(node: Node) -> None:
    x, weight, channels, blocks, residual, _ = node.args
    options, stored, vectors = fused.layer_of(node), constant_of(weight), constant_of(channels)
    assert isinstance(x, Node) and isinstance(weight, Node) and vectors is not None
    node.target = ops.PRODUCT
    if stored is None or options.computed:
        x = call(node, padded_like, x, weight, options.zero_point)
        weight = call(node, padded_like, weight, weight, int(vectors[WEIGHT_ZERO]))
    elif _is_depthwise(stored, options):
        node.target = ops.DEPTHWISE
        weight = constant(node, "taps", stored[:, 0].float().T - vectors[WEIGHT_ZERO])
    elif blocks is None:
        values = stored.unflatten(2, (*options.kernel, -1))
        if options.asymmetric:  # Then what is added below is 0 too.
            values = values.short() - _per_output(vectors, values)
        x, values, options = _deepened(node, x, _merged(values), options)
        if options.asymmetric:
            values = (values + _per_output(vectors, values)).to(stored.dtype)
        weight = constant(node, "laid_out", values.flatten(2))
        if options.zero_point:
            vectors, sums = vectors.clone(), values.flatten(2).sum(2).flatten()
            vectors[BIAS] -= vectors[SCALE] * options.zero_point * sums
            channels = constant(node, "channels", vectors)
    node.args = x, weight, channels, blocks, residual, str(options)


def _is_depthwise(weight: Tensor, options: Layer) -> bool:
    alone = len(weight) > 1 and weight.shape[1:] == (1, math.prod(options.kernel))
    return alone and options.kernel[-1] <= _WIDEST_WINDOW


def _per_output(channels: Tensor, values: Tensor) -> Tensor:
    return channels[WEIGHT_ZERO].short().view(*values.shape[:2], *[1] * (values.ndim - 2))


def _merged(values: Tensor) -> Tensor:
    """Thin groups as fewer and wider ones, whose weights are zero but on the diagonal."""
    groups, outputs, *kernel, inputs = values.shape
    counts = [n for n in range(1, min(groups, 2 * _LEAST_DEPTH) + 1) if groups % n == 0]
    aligned = (n for n in counts if n * inputs >= _LEAST_DEPTH and n * inputs % 8 == 0)
    if (count := next(aligned, counts[-1] if inputs < _LEAST_DEPTH else 1)) == 1:
        return values
    wide = values.new_zeros(groups // count, count, outputs, *kernel, count, inputs)
    for i in range(count):
        wide[:, i, ..., i, :] = values[i::count]
    return wide.flatten(1, 2).flatten(-2)


def _deepened(node: Node, x: Node, values: Tensor, options: Layer) -> tuple[Node, Tensor, Layer]:
    """With channels that can be loaded 4, 8 or 16 at a time."""
    strided = max(options.stride, default=1) > 1 and set(options.dilation) == {1}
    if strided and len(values) == 1 and values.shape[-1] < _ALIGNMENT // 2:
        x, values = _on_blocks(node, x, values[0], options)
        options = options.sliding(values.shape[2:-1])
    inputs = values.shape[-1]
    unit = 4 if inputs <= 4 else 8 if inputs < 8 or inputs % 8 == 0 else _ALIGNMENT
    if more := -inputs % unit:
        x = call(node, padded, x, len(values), more, options.zero_point)
        values = padded(values, 1, more, 0)
    return x, values, options


def _on_blocks(node: Node, x: Node, values: Tensor, options: Layer) -> tuple[Node, Tensor]:
    """A strided conv on few channels is a plain one on blocks of pixels, as large as its stride."""
    stride, inputs = list(options.stride), values.shape[-1]
    rest = [-k % s for k, s in zip(options.kernel, stride, strict=True)]
    ends = [n for more in rest[::-1] for n in (0, more)]
    pads = [more + options.padding[-1 - i // 2] for i, more in enumerate(ends)]
    if inputs > 4 or inputs * math.prod(stride) % _ALIGNMENT == 0 or value_of(x).itemsize > 1:
        x = call(node, in_blocks, x, stride, pads, options.zero_point)
        return x, in_blocks(values, stride, ends, 0)[None]
    values = in_blocks(padded(values, 1, 4 - inputs, 0), stride, ends, 0)
    x = call(node, in_words, x, stride, pads, options.zero_point)
    return x, values.unflatten(-1, (4, -1)).mT.flatten(-2)[None]


def _norms(first: Node) -> None:
    """The quantized norm of an input and the float one, if there is one, share a launch."""
    x, eps = operand(first), fused.Norm.parse(literal(first, 2)).eps
    twins = [y for y in x.users if y.target is fused.NORM and y is not first and y.users]
    plain = (
        y for y in twins if (own := fused.epilogue_of(y)) == fused.Norm(eps=eps, dtype=own.dtype)
    )
    second = next((y for y in plain if is_float(y)), None)
    other = str(value_of(second).dtype).removeprefix("torch.") if second else ""
    options = Norms(**vars(fused.epilogue_of(first)), other=other)
    if second:
        first.prepend(operand(second, 1))
    both = call(first, ops.NORM, x, first.args[1], second and second.args[1], str(options))
    for i, node in enumerate([first, second] if second else [first]):
        node.replace_all_uses_with(result := add_call(first, operator.getitem, both, i))
        inferred(result, x)


def _max_pool(node: Node) -> None:
    """Between a DQ and a Q of one grid, it takes the integers, which it pads with the lowest."""
    given, source, user = arguments(node), operand(node), only_user(node)
    old, new, example = plain_grid(source), plain_grid(user), value_of(node)
    if not (user and old and new and old.same_as(new) and old.dtype == torch.int8):
        return
    rank = example.ndim - 2
    if (
        given["ceil_mode"]
        or op_name(node) != f"max_pool{rank}d"
        or not isinstance(example.shape[1], int)
    ):
        return
    if max(given["kernel_size"]) > _WIDEST_WINDOW:
        return
    kernel = list(given["kernel_size"]) * (rank // len(given["kernel_size"]))
    window = kernel, given["stride"] or kernel, given["padding"], given["dilation"]
    options = Layer(zero_point=old.format.min, dtype=old.dtype).sliding(*window)
    channels = plain_channels(torch.ones((), device=example.device), example.shape[1])
    channels[BIAS] = options.zero_point
    x = permuted(node, operand(source), [0, *range(2, rank + 2), 1])
    operands = x, None, constant(node, "channels", channels), None, None
    pooled = call(node, ops.DEPTHWISE, *operands, str(options))
    replace(user, permuted(node, pooled, [0, rank + 1, *range(1, rank + 1)]))
