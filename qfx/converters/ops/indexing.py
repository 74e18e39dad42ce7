"""Ops that pick elements."""

import itertools
import math
from collections.abc import Sequence

import sympy
import torch

from qfx.converters.builder import Size, Unsupported, Value
from qfx.converters.network import Network, is_static
from qfx.converters.table import converter


def _position(index: Size, size: Size) -> Size:
    if not is_static(index) and sympy.sympify(index).is_negative is None:
        return index  # Sizes and their differences count from the start, or export would guard.
    return index + size if index < 0 else index


@converter("slice.Tensor")
def slice_(net: Network, x: Value, axis: int, start: Size, end: Size, step: int) -> Value:
    start = _position(start or 0, x.shape[axis])
    start = max(start, 0) if is_static(start) else sympy.Max(start, 0)
    return net.slice(x, axis, start, net.shape[axis], step)


@converter("narrow")
def narrow(net: Network, x: Value, axis: int, start: Size, length: Size) -> Value:
    return net.slice(x, axis, _position(start, x.shape[axis]), length)


@converter("select.int")
def select(net: Network, x: Value, axis: int, index: Size) -> Value:
    return net.reshape(narrow(net, x, axis, index, 1), net.shape)


@converter("split_with_sizes split.sizes")
def split(net: Network, x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [net.slice(x, axis, *piece) for piece in zip(starts, lengths, strict=False)]


@converter("split.Tensor chunk")
def chunk(net: Network, x: Value, _: object, axis: int) -> list[Value]:
    size, length = x.shape[axis], net.shape[axis]
    if not is_static(size, length):
        raise Unsupported("it splits an axis whose size varies")
    return split(net, x, [min(length, size - start) for start in range(0, size, length)], axis)


@converter("unbind.int")
def unbind(net: Network, x: Value, axis: int) -> list[Value]:
    return [select(net, x, axis, index) for index in range(x.shape[axis])]


@converter("slice_scatter")
def slice_scatter(
    net: Network, x: Value, new: Value, axis: int, start: Size, end: Size | None, step: int
) -> Value:
    size, length = x.shape[axis], new.shape[axis]
    start = _position(start or 0, size)
    start = max(start, 0) if is_static(start) else start
    new = net.cast(new, x.dtype)
    if step != 1:
        if not is_static(size, start, length):
            raise Unsupported("it writes with a step along an axis whose size varies")
        order = torch.arange(size)
        order[start::step][:length] = torch.arange(size, size + length)
        return net.gather(net.concat([x, new], axis), order, axis)
    stop = start + length
    before = [net.slice(x, axis, 0, start)] if start != 0 else []
    after = [net.slice(x, axis, stop, size - stop)] if stop != size else []
    return net.concat([*before, new, *after], axis)


@converter("select_scatter")
def select_scatter(net: Network, x: Value, new: Value, axis: int, index: Size) -> Value:
    shape = list(x.shape)
    shape[axis] = 1
    return slice_scatter(net, x, net.reshape(new, shape), axis, index, None, 1)


@converter("roll")
def roll(net: Network, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    x = x if axes else net.reshape(x, [math.prod(x.shape)])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        size = x.shape[axis]
        if cut := (size - shift) % size:
            x = net.concat([net.slice(x, axis, cut, size - cut), net.slice(x, axis, 0, cut)], axis)
    return net.reshape(x, net.shape)


@converter("flip")
def flip(net: Network, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        size = x.shape[axis]
        x = net.gather(x, net.binary("sub", size - 1, net.arange(size)), axis)
    return x


@converter("embedding")
def embedding(net: Network, table: Value, indices: Value, *_: object) -> Value:
    return net.gather(table, indices, 0)


@converter("index_select")
def index_select(net: Network, x: Value, axis: int, indices: Value) -> Value:
    return net.reshape(net.gather(x, indices, axis), net.shape)


@converter("index.Tensor")
def index(net: Network, x: Value, indices: Sequence[Value | None]) -> Value:
    """Indices on neighbouring axes are one index into those axes, flattened."""
    given = {axis: one for axis, one in enumerate(indices) if one is not None}
    first, last = min(given), max(given)
    if len(given) != last - first + 1 or any(one.dtype == torch.bool for one in given.values()):
        raise Unsupported("it indexes with a mask, or on axes that are not neighbours")
    flat = None
    for axis, one in given.items():
        size, one = x.shape[axis], net.cast(one, torch.int64)
        if one.constant is not None and is_static(size):
            one = net.constant(one.constant % size)
        else:
            one = net.where(net.binary("lt", one, 0), net.binary("add", one, size), one)
        flat = one if flat is None else net.binary("add", net.binary("mul", flat, size), one)
    assert flat is not None
    merged = math.prod(x.shape[first : last + 1])
    return net.gather(net.reshape(x, (*x.shape[:first], merged, *x.shape[last + 1 :])), flat, first)
