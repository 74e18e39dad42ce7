"""Sums, means, extremes and norms over axes."""

import contextlib
import functools
import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from qfx.converters.builder import Unsupported, Value
from qfx.converters.network import Network, flattened, is_static
from qfx.converters.ops.functions import log1p
from qfx.converters.ops.indexing import with_axis
from qfx.converters.table import converter
from qfx.ir.edit import op_of, operand
from qfx.ir.numbers import qdq
from qfx.ir.numbers.layers import is_quantized_layer
from qfx.ir.roles import role_of
from qfx.ir.types import Runtime

aten = torch.ops.aten
Axes = Sequence[int] | int | None


def _axes(x: Value, axes: Axes) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


def reduced(op: str, net: Network, x: Value, axes: Axes = None, *_: object) -> Value:
    x = net.cast(x, torch.int32 if net.dtype == torch.bool else net.dtype)
    result = net.reduce(op, x, axes := _axes(x, axes))
    extreme = op in ("min", "max") and x.dtype.is_floating_point
    if extreme and x.source is None and not _is_peak_of_integer_scores(net.node):
        with contextlib.suppress(Unsupported):  # Engines pass over NaN, where PyTorch returns it.
            numbers = net.reduce("min", net.cast(net.binary("eq", x, x), x.dtype), axes)
            result = net.where(net.binary("eq", numbers, 0), math.nan, result)
    return net.reshape(result, net.shape)


def _is_peak_of_integer_scores(node: Node) -> bool:
    """A product of integers has no NaN, so opened attention is spared two passes."""
    if op_of(node) is not aten.amax:
        return False
    scores = operand(node)
    while scores.target is aten.masked_fill.Scalar and scores.args[2] == -math.inf:
        scores = operand(scores)
    integers = role_of(scores) == "matmul" and is_quantized_layer(scores)
    return integers and all(qdq.format_in(operand(scores, i)).integer for i in (0, 1))


def _reduce_all(op: str, net: Network, x: Value, *_: object) -> Value:
    return reduced(op, net, x)


def _truth(op: str, net: Network, x: Value, axes: Axes = None, *_: object) -> Value:
    return reduced(op, net, net.cast(x, torch.bool), axes)


converter("sum.dim_IntList")(functools.partial(reduced, "sum"))
converter("mean.dim")(functools.partial(reduced, "mean"))
converter("any any.dim any.dims")(functools.partial(_truth, "max"))
converter("all all.dim all.dims")(functools.partial(_truth, "min"))
for _op in ("sum", "mean", "min", "max"):
    converter(_op)(functools.partial(_reduce_all, _op))
for _op in ("min", "max"):
    converter(f"a{_op}")(functools.partial(reduced, _op))


@converter("var.dim var.correction")
def variance(net: Network, x: Value, axes: Axes, correction: float | None, *_: object) -> Value:
    axes = _axes(x, axes)
    centred = net.binary("sub", x, net.reduce("mean", x, axes))
    total = net.reduce("sum", net.binary("mul", centred, centred), axes)
    count = math.prod(x.shape[axis] for axis in axes) if x.rank else 1
    correction = 1 if correction is None else correction
    free = (
        max(count - correction, 0)
        if is_static(count)
        else net.binary("max", net.binary("sub", net.value(count, x.dtype), correction), 0)
    )
    return net.reshape(net.binary("div", total, free), net.shape)


@converter("var_mean.correction")
def variance_and_mean(net: Network, x: Value, axes: Axes, *options: Runtime) -> list[Value]:
    return [variance(net, x, axes, *options), reduced("mean", net, x, axes)]


converter("std.dim std.correction")(lambda net, *args: net.unary("sqrt", variance(net, *args)))


@converter("linalg_vector_norm norm.ScalarOpt_dim")
def norm(net: Network, x: Value, order: float | None, axes: Axes, *_: object) -> Value:
    x = net.cast(x, net.dtype)
    if order is None or order == 2:
        return net.unary("sqrt", reduced("sum", net, net.binary("mul", x, x), axes))
    sizes = net.cast(x, torch.bool) if order == 0 else net.unary("abs", x)
    if op := {0: "sum", 1: "sum", math.inf: "max", -math.inf: "min"}.get(order):
        return reduced(op, net, sizes, axes)
    return net.binary("pow", reduced("sum", net, net.binary("pow", sizes, order), axes), 1 / order)


@converter("_cdist_forward")
def distances(net: Network, a: Value, b: Value, order: float, *_: object) -> Value:
    a = net.reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
    gaps = net.binary("sub", a, net.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))
    return norm(net, gaps, order, -1)


converter("_pdist_forward")(lambda net, x, order: norm(net, _pairs(net, x), order, -1))


def _pairs(net: Network, x: Value) -> Value:
    first, second = torch.triu_indices(_fixed(x, 0), _fixed(x, 0), 1)
    return net.binary("sub", net.gather(x, first, 0), net.gather(x, second, 0))


@converter("prod prod.dim_int")
def product(net: Network, x: Value, *options: object) -> Value:
    """Multiplies the two halves of an axis, until one element is left."""
    x = with_axis(net, net.cast(x, torch.int32 if net.dtype == torch.bool else net.dtype))
    axis = options[0] if isinstance(options[0], int) else None
    x, axis = (flattened(net, x), 0) if axis is None else (x, axis)
    while (size := _fixed(x, axis)) > 1:
        pairs = net.binary("mul", *(net.slice(x, axis, at, size // 2) for at in (0, size // 2)))
        x = net.concat([pairs, net.slice(x, axis, size - 1, 1)], axis) if size % 2 else pairs
    return net.reshape(x, net.shape)


def _fixed(x: Value, axis: int) -> int:
    if not isinstance(size := x.shape[axis], int):
        raise Unsupported("it accumulates along an axis whose size varies")
    return size


def running(net: Network, op: str, x: Value, axis: int) -> Value:
    """Combines shifted copies, doubling the shift, which is exact for integers."""
    if op == "add" and (own := net.fused(net.builder.cumsum, x.shape, x, axis % x.rank)):
        return own
    if op in ("min", "max") and not is_static(x.shape[axis]):
        return _running_over_pairs(net, op, x, axis % x.rank)
    size, shift = _fixed(x, axis), 1
    while shift < size:
        head = net.slice(x, axis, 0, shift)
        tail = [net.slice(x, axis, start, size - shift) for start in (shift, 0)]
        x, shift = net.concat([head, _combined(net, op, *tail)], axis), shift * 2
    return x


def _running_over_pairs(net: Network, op: str, x: Value, axis: int) -> Value:
    """For each place, over all the others, with the first value standing in for the later ones."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    square, rows = (*before, size, size, *after), net.reshape(x, (*before, 1, size, *after))
    later = net.binary("lt", net.positions(square, axis), net.positions(square, axis + 1))
    pairs = net.where(later, net.slice(rows, axis + 1, 0, 1), rows)
    return net.reshape(net.reduce(op, pairs, [axis + 1]), x.shape)


def _combined(net: Network, op: str, a: Value, b: Value) -> Value:
    if op != "logaddexp":
        return net.binary(op, a, b)
    gap = net.binary("sub", net.binary("min", a, b), larger := net.binary("max", a, b))
    gap = net.where(net.binary("eq", a, b), 0, gap)  # Two infinities have no difference.
    return net.binary("add", larger, log1p(net, net.unary("exp", gap)))


def _cumulative(op: str, net: Network, x: Value, axis: int, *_: object) -> Value:
    return net.reshape(running(net, op, with_axis(net, net.cast(x, net.dtype)), axis), net.shape)


converter("cumsum")(functools.partial(_cumulative, "add"))
converter("logcumsumexp")(functools.partial(_cumulative, "logaddexp"))
converter("cumprod")(functools.partial(_cumulative, "mul"))
