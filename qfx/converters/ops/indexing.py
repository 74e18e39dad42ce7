"""Ops that pick elements."""

import contextlib
import itertools
import math
from collections.abc import Sequence

import sympy
import torch

from qfx.converters.builder import Size, Unsupported, Value
from qfx.converters.network import Network, along, built, combine, flattened, is_static
from qfx.converters.ops.quantization import rows
from qfx.converters.table import converter, size_of
from qfx.ir import private
from qfx.ir.edit import value_of

EXACT = 2**24
"""The integers up to this are float32s. OpenVINO and MIGraphX compute some integers so."""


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
def split(net: Network, x: Value, lengths: Sequence[Size], axis: int) -> Sequence[Value | None]:
    if is_static(*lengths) and len(net.reads) == len(lengths) > 1:
        with contextlib.suppress(Unsupported):
            made = zip(net.builder.split(x, lengths, axis % x.rank), lengths, strict=True)
            return [built(handle, along(x.shape, axis, n), x.dtype) for handle, n in made]
    pieces = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return [net.slice(x, axis, *one) if i in net.reads else None for i, one in enumerate(pieces)]


@converter("split.Tensor chunk")
def chunk(net: Network, x: Value, _: object, axis: int) -> Sequence[Value | None]:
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
    x = x if axes else flattened(net, x)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        size = x.shape[axis]
        if cut := (size - shift) % size:
            x = net.concat([net.slice(x, axis, cut, size - cut), net.slice(x, axis, 0, cut)], axis)
    return net.reshape(x, net.shape)


@converter("flip")
def flip(net: Network, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        size = x.shape[axis]
        x = net.gather(x, net.binary("sub", size - 1, net.arange(size)), axis)
    return x


@converter("embedding")
def embedding(net: Network, table: Value, indices: Value, *_: object) -> Value:
    return rows(net, table, indices)


@converter("index_select")
def index_select(net: Network, x: Value, axis: int, indices: Value) -> Value:
    return net.reshape(net.gather(with_axis(net, x), indices, axis), net.shape)


@converter("gather")
def gather(net: Network, x: Value, axis: int, indices: Value, *_: object) -> Value:
    x, indices = with_axis(net, x), with_axis(net, indices)
    for other, size in enumerate(indices.shape):
        x = x if other == axis % x.rank else net.slice(x, other, 0, size)
    return net.reshape(take_along(net, x, indices, axis), net.shape)


def with_axis(net: Network, x: Value) -> Value:
    """PyTorch lets a tensor without axes be indexed along axis 0."""
    return net.reshape(x, x.shape or (1,))


def take_along(net: Network, x: Value, indices: Value, axis: int) -> Value:
    axis, indices = axis % x.rank, net.cast(indices, torch.int64)
    if own := net.fused(net.builder.take_along, indices.shape, x, indices, axis):
        return own
    places = [indices if i == axis else net.positions(x.shape, i) for i in range(x.rank)]
    return net.gather(flattened(net, x), flat_index(net, places, x.shape), 0)


def flat_index(net: Network, places: Sequence[Value], sizes: Sequence[Size]) -> Value:
    """Indices into several axes, as one index into those axes flattened."""
    if len(sizes) > 1 and is_static(*sizes) and math.prod(sizes) > EXACT:
        raise Unsupported(f"it indexes over {EXACT} elements, which engines count in float32")
    terms = [net.binary("mul", x, math.prod(sizes[i:])) for i, x in enumerate(places[:-1], 1)]
    # The constants fold into one. MIGraphX goes wrong when it joins them itself.
    return combine(net, "add", sorted([*terms, places[-1]], key=lambda x: x.constant is None))


def from_start(net: Network, indices: Value, size: Size) -> Value:
    indices = net.cast(indices, torch.int64)
    if indices.constant is not None and is_static(size):
        return net.constant(indices.constant % size)
    return net.where(net.binary("lt", indices, 0), net.binary("add", indices, size), indices)


def is_mask(indices: Value | None) -> bool:
    return indices is not None and indices.dtype in (torch.bool, torch.uint8)


def merged(
    net: Network, x: Value, indices: Sequence[Value | None]
) -> tuple[Value, Value, int, list[int]]:
    """`x` with its indexed axes made one, the index into that, its place, and the axes' order.

    As in NumPy, the indexed axes go first unless they are neighbours.
    """
    given = {axis: one for axis, one in enumerate(indices) if one is not None}
    first = min(given) if len(given) == max(given) - min(given) + 1 else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    order, sizes = [*others[:first], *given, *others[first:]], [x.shape[axis] for axis in given]
    flat = flat_index(
        net, [from_start(net, one, x.shape[axis]) for axis, one in given.items()], sizes
    )
    x = net.transpose(x, order)
    shape = (*x.shape[:first], math.prod(sizes), *x.shape[first + len(given) :])
    return net.reshape(x, shape), flat, first, order


@converter("index.Tensor _unsafe_index.Tensor")
def index(net: Network, x: Value, indices: Sequence[Value | None]) -> Value:
    if any(map(is_mask, indices)):
        raise Unsupported("it indexes with a mask")
    x, flat, axis, _ = merged(net, x, indices)
    return net.gather(x, flat, axis)


@converter("take")
def take(net: Network, x: Value, indices: Value) -> Value:
    return index(net, flattened(net, x), [indices])


def is_dense(net: Network, x: Value) -> bool:
    """Whether PyTorch holds the op's first operand in row-major order, from its memory's start."""
    example = value_of(net.node.args[0])
    steps = zip(x.shape, map(size_of, example.stride()), strict=True)
    rows = all(n == 1 or s == math.prod(x.shape[i + 1 :]) for i, (n, s) in enumerate(steps))
    return rows and size_of(example.storage_offset()) == 0


@converter("as_strided")
def as_strided(
    net: Network, x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Value:
    """PyTorch writes `unfold` and `diagonal` with this."""
    example, count = value_of(net.node.args[0]), math.prod(x.shape)
    last = (offset or 0) + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    outside = last >= count if is_static(last, count) else private.is_view(example)
    if outside or not is_dense(net, x):
        raise Unsupported("it reads the memory behind a view")
    if is_static(count) and count > EXACT:
        raise Unsupported(f"it indexes over {EXACT} elements, which engines count in float32")
    places = net.value(offset or 0, torch.int64)
    for axis, step in enumerate(strides):
        places = net.binary("add", places, net.binary("mul", net.positions(shape, axis), step))
    return net.gather(net.reshape(x, [count]), places, 0)


@converter("diagonal_scatter as_strided_scatter")
def write_view(net: Network, x: Value, new: Value, *options: object) -> Value:
    """PyTorch itself says where each element goes, when it runs the op on their numbers."""
    counts, op = (math.prod(x.shape), math.prod(new.shape)), net.node.target
    if not is_static(*counts):
        raise Unsupported("it writes to a view of a tensor whose size varies")
    if op is torch.ops.aten.as_strided_scatter.default and not is_dense(net, x):
        raise Unsupported("it writes to the memory behind a view")
    assert callable(op)
    old, fresh = torch.arange(sum(counts)).split(counts)
    order = op(old.reshape(x.shape).clone(), fresh.reshape(new.shape), *options)
    both = [flattened(net, net.cast(y, x.dtype)) for y in (x, new)]
    return net.gather(net.concat(both, 0), order, 0)
