"""Sorting, and the places of extremes. As in PyTorch, NaN is the largest value."""

import functools
import math

import torch

from qfx.converters.builder import Size, Value
from qfx.converters.network import Network, Operand, along, flattened, is_static
from qfx.converters.ops.elementwise import is_nan
from qfx.converters.ops.indexing import EXACT, take_along, with_axis
from qfx.converters.ops.reductions import reduced, running
from qfx.converters.table import converter
from qfx.ir.types import Runtime


def _keys(net: Network, x: Value, nan: int = 1) -> Value:
    """Finite numbers in the same order. `nan` is the sign of the end at which NaN goes."""
    if not x.dtype.is_floating_point:
        return x if x.dtype == torch.int64 else net.cast(x, torch.int32)
    top = torch.finfo(x.dtype).max
    halves = net.binary("mul", x, 0.5)  # That leaves room for the infinities and NaN.
    finite = net.binary("min", net.binary("max", halves, -0.75 * top), 0.75 * top)
    return net.where(is_nan(net, x), nan * 0.875 * top, finite)


def _order(net: Network, keys: Value, k: Size, axis: int, largest: bool) -> Value:
    handle = net.builder.top_k(keys, net.sizes([k])[0], axis % keys.rank, largest)
    return Value(lambda: handle, along(keys.shape, axis, k), torch.int64)


def _stable_order(net: Network, keys: Value, axis: int, largest: bool, needed: bool) -> Value:
    """Of equals, the first leads. On the CPU, PyTorch sorts so even where that is not `needed`."""
    size = keys.shape[axis]
    at = _order(net, keys, size, axis, largest)
    if net.builder.sorts_stably or size == 1:
        return at
    if not is_static(size) or size**2 > EXACT:
        if needed:
            raise net.builder.lacks(f"stable sort, but of a fixed number up to {math.isqrt(EXACT)}")
        return at
    # Number the runs of equals, and sort again by run and place, which leaves no ties.
    keys = take_along(net, keys, at, axis)
    first, later = net.slice(keys, axis, 0, 1), net.slice(keys, axis, 0, size - 1)
    starts = net.unary("not", net.binary("eq", keys, net.concat([first, later], axis)))
    runs = running(net, "add", net.cast(starts, torch.int64), axis)
    ranks = net.binary("add", net.binary("mul", runs, size), at)
    return take_along(net, at, _order(net, ranks, size, axis, False), axis)


def _picked(net: Network, x: Value, at: Value, axis: int) -> list[Value]:
    return [net.reshape(y, net.shape) for y in (take_along(net, x, at, axis), at)]


@converter("topk")
def top_k(net: Network, x: Value, k: Size, axis: int, largest: bool, *_: object) -> list[Value]:
    x = with_axis(net, x)
    return _picked(net, x, _order(net, _keys(net, x), k, axis, largest), axis)


@converter("sort.stable")
def sort(net: Network, x: Value, stable: bool, axis: int, descending: bool) -> list[Value]:
    x = with_axis(net, x)
    if 1 not in net.reads:
        return top_k(net, x, x.shape[axis], axis, descending)
    return _picked(net, x, _stable_order(net, _keys(net, x), axis, descending, stable), axis)


converter("sort")(lambda net, x, *args: sort(net, x, False, *args))


@converter("kthvalue")
def kth_value(net: Network, x: Value, k: Size, axis: int, *_: object) -> list[Value]:
    x = with_axis(net, x)
    at = _order(net, _keys(net, x), k, axis, False)
    return _picked(net, x, net.slice(at, axis, k - 1, 1), axis)


def first_extreme(net: Network, op: str, x: Value, axis: int) -> Value:
    """The first place of the "min" or the "max", or of NaN if there is any. The axis stays."""
    keys = _keys(net, x, 1 if op == "max" else -1)
    hits = net.binary("eq", keys, net.reduce(op, keys, [axis]))
    return net.reduce("min", net.where(hits, net.positions(x.shape, axis), x.shape[axis]), [axis])


def _place(op: str, net: Network, x: Value, axis: int | None, *_: object) -> Value:
    x = flattened(net, x) if axis is None else with_axis(net, x)
    return net.reshape(first_extreme(net, op, x, axis or 0), net.shape)


def _extreme(op: str, net: Network, x: Value, axis: int, *_: object) -> list[Value]:
    if 1 not in net.reads:
        return [reduced(op, net, x, axis)]
    x = with_axis(net, x)
    return _picked(net, x, first_extreme(net, op, x, axis), axis)


for _op in ("min", "max"):
    converter(f"arg{_op}")(functools.partial(_place, _op))
    converter(f"{_op}.dim")(functools.partial(_extreme, _op))


def _median(skip_nan: bool, net: Network, x: Value, axis: int | None = None, *_: object) -> Runtime:
    """The lower of the two middle elements. Unless it is skipped, NaN is the median."""
    rows = flattened(net, x) if axis is None else with_axis(net, x)
    size = rows.shape[at := axis or 0]
    numbers = net.reduce("sum", net.cast(net.unary("not", is_nan(net, rows)), torch.int64), [at])
    middle = net.binary("div", net.binary("max", net.binary("sub", numbers, 1), 0), 2)
    if not skip_nan:
        middle = net.where(net.binary("lt", numbers, size), numbers, middle)
    order = _stable_order(net, _keys(net, rows), at, False, False)
    results = _picked(net, rows, take_along(net, order, middle, at), at)
    return results[0] if axis is None else results


converter("median median.dim")(functools.partial(_median, False))
converter("nanmedian nanmedian.dim")(functools.partial(_median, True))


def _running_extreme(op: str, net: Network, x: Value, axis: int) -> list[Value]:
    """Of equals, the last counts."""
    x = with_axis(net, x)
    keys = _keys(net, x, 1 if op == "max" else -1)
    leads = net.binary("eq", keys, running(net, op, keys, axis))
    at = running(net, "max", net.where(leads, net.positions(x.shape, axis), 0), axis)
    return _picked(net, x, at, axis)


converter("cummax")(functools.partial(_running_extreme, "max"))
converter("cummin")(functools.partial(_running_extreme, "min"))


@converter("searchsorted.Tensor searchsorted.Scalar")
def search_sorted(
    net: Network, edges: Value, x: Operand, _: bool, right: bool, *more: Runtime
) -> Value:
    """A binary search, which halves its step each round."""
    (side, sorter), size = more, edges.shape[-1]
    edges = take_along(net, edges, sorter, -1) if sorter else edges
    dtype = torch.promote_types(edges.dtype, x.dtype if isinstance(x, Value) else torch.float32)
    edges, x = net.cast(edges, dtype), net.value(x, dtype)
    x = flattened(net, x) if edges.rank == 1 else x
    count = net.value(0, torch.int64)
    for power in reversed(range((size if is_static(size) else EXACT - 1).bit_length())):
        if count.constant is not None and is_static(size):
            further, edge = net.value(2**power, count.dtype), net.slice(edges, -1, 2**power - 1, 1)
        else:
            further = net.binary("min", net.binary("add", count, 2**power), size)
            further = net.expand(further, x.shape)
            edge = take_along(net, edges, net.binary("sub", further, 1), -1)
        before = net.binary("lt", x, edge)
        if not right and side != "right":
            before = net.binary("or", before, net.binary("eq", x, edge))
        count = net.where(before, count, further)
    return net.reshape(count, net.shape)


@converter("bucketize.Tensor")
def bucketize(net: Network, x: Value, edges: Value, narrow: bool, right: bool) -> Value:
    return search_sorted(net, edges, x, narrow, right, None, None)
