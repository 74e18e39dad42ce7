"""Sums, means, extremes and norms over axes."""

import functools
import math
from collections.abc import Sequence

import torch

from qfx.converters.builder import Unsupported, Value
from qfx.converters.network import Network
from qfx.converters.table import converter

Axes = Sequence[int] | int | None


def _axes(x: Value, axes: Axes) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


def _reduce(op: str, net: Network, x: Value, axes: Axes = None, *_: object) -> Value:
    x = net.cast(x, torch.int32 if net.dtype == torch.bool else net.dtype)
    return net.reshape(net.reduce(op, x, _axes(x, axes)), net.shape)


def _reduce_all(op: str, net: Network, x: Value, *_: object) -> Value:
    return _reduce(op, net, x)


def _values_only(op: str, net: Network, x: Value, axis: int, *_: object) -> list[Value]:
    return [_reduce(op, net, x, axis)]


def _truth(op: str, net: Network, x: Value, axes: Axes = None, *_: object) -> Value:
    return _reduce(op, net, net.cast(x, torch.bool), axes)


converter("sum.dim_IntList")(functools.partial(_reduce, "sum"))
converter("mean.dim")(functools.partial(_reduce, "mean"))
converter("any any.dim any.dims")(functools.partial(_truth, "max"))
converter("all all.dim all.dims")(functools.partial(_truth, "min"))
for _op in ("sum", "mean", "min", "max"):
    converter(_op)(functools.partial(_reduce_all, _op))
for _op in ("min", "max"):
    converter(f"a{_op}")(functools.partial(_reduce, _op))
    converter(f"{_op}.dim")(functools.partial(_values_only, _op))


@converter("var.dim var.correction")
def variance(net: Network, x: Value, axes: Axes, correction: float | None, *_: object) -> Value:
    axes = _axes(x, axes)
    centred = net.binary("sub", x, net.reduce("mean", x, axes))
    total = net.reduce("sum", net.binary("mul", centred, centred), axes)
    count = math.prod(x.shape[axis] for axis in axes)
    free = net.binary("sub", net.value(count, x.dtype), 1 if correction is None else correction)
    return net.reshape(net.binary("div", total, free), net.shape)


converter("std.dim std.correction")(lambda net, *args: net.unary("sqrt", variance(net, *args)))


@converter("linalg_vector_norm norm.ScalarOpt_dim")
def norm(net: Network, x: Value, order: float | None, axes: Axes, *_: object) -> Value:
    x = net.cast(x, net.dtype)
    if order in (2, None):
        return net.unary("sqrt", _reduce("sum", net, net.binary("mul", x, x), axes))
    if order not in (1, math.inf):
        raise Unsupported(f"it is a norm of order {order}")
    return _reduce("sum" if order == 1 else "max", net, net.unary("abs", x), axes)


@converter("cumsum")
def cumsum(net: Network, x: Value, axis: int, *_: object) -> Value:
    """Adds shifted copies, doubling the shift, which is exact for integers."""
    size, x, shift = x.shape[axis], net.cast(x, net.dtype), 1
    if not isinstance(size, int):
        raise Unsupported("it sums along an axis whose size varies")
    while shift < size:
        head = net.slice(x, axis, 0, shift)
        tail = [net.slice(x, axis, start, size - shift) for start in (shift, 0)]
        x, shift = net.concat([head, net.binary("add", *tail)], axis), shift * 2
    return x
