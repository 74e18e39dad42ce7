"""Ops that only rearrange elements."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch

from qfx.converters.builder import Size, Unsupported, Value
from qfx.converters.network import Network, along, flattened, is_static
from qfx.converters.ops.indexing import is_dense
from qfx.converters.table import converter

_Axes = TypeVar("_Axes", int, list[int])


@converter(
    "reshape view _unsafe_view flatten.using_ints unflatten.int view_as reshape_as",
    "squeeze squeeze.dim squeeze.dims unsqueeze",
)
def reshape(net: Network, x: Value, *_: object) -> Value:
    return net.reshape(x, net.shape)


@converter("resize resize_as")
def resize(net: Network, x: Value, *_: object) -> Value:
    """The elements that it adds are unset, in PyTorch."""
    before, after = math.prod(x.shape), math.prod(net.shape)
    if not is_static(before, after) or not is_dense(net, x):
        raise Unsupported("it resizes a view, or a tensor whose size varies")
    kept = net.slice(net.reshape(x, [before]), 0, 0, min(before, after))
    return net.reshape(net.pad(kept, [0], [max(after - before, 0)], 0), net.shape)


@converter("expand expand_as broadcast_to")
def expand(net: Network, x: Value, *_: object) -> Value:
    return net.expand(x, net.shape)


converter("permute")(Network.transpose)
converter("transpose.int swapaxes swapdims")(Network.swap)
converter("t")(lambda net, x: net.swap(x, 0, -1))
converter("mT")(lambda net, x: net.swap(x, -2, -1))
converter("numpy_T")(lambda net, x: net.transpose(x, range(x.rank)[::-1]))


@converter("movedim.int movedim.intlist moveaxis.int moveaxis.intlist")
def movedim(net: Network, x: Value, source: _Axes, destination: _Axes) -> Value:
    axes = torch.empty(tuple(range(x.rank)), device="meta")
    return net.transpose(x, axes.movedim(source, destination).shape)


@converter("cat")
def cat(net: Network, xs: Sequence[Value], axis: int) -> Value:
    return net.concat([net.cast(x, net.dtype) for x in xs if 0 not in x.shape], axis)


@converter("stack")
def stack(net: Network, xs: Sequence[Value], axis: int) -> Value:
    shape = list(net.shape)
    shape[axis] = 1
    return cat(net, [net.reshape(x, shape) for x in xs], axis)


@converter("repeat tile")
def repeat(net: Network, x: Value, counts: Sequence[Size]) -> Value:
    x = net.reshape(x, (1,) * (len(net.shape) - x.rank) + x.shape)
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = _repeated(net, x, axis, count, interleave=False)
    return x


@converter("repeat_interleave.self_int")
def repeat_interleave(net: Network, x: Value, count: Size, axis: int | None, *_: object) -> Value:
    x = flattened(net, x) if axis is None else x
    return _repeated(net, x, (axis or 0) % x.rank, count, interleave=True)


def _repeated(net: Network, x: Value, axis: int, count: Size, interleave: bool) -> Value:
    if count == 1:
        return x
    at, shape = axis + interleave, x.shape
    x = net.reshape(x, (*shape[:at], 1, *shape[at:]))
    x = net.expand(x, (*shape[:at], count, *shape[at:]))
    return net.reshape(x, (*shape[:axis], shape[axis] * count, *shape[axis + 1 :]))


@converter("pixel_shuffle")
def pixel_shuffle(net: Network, x: Value, factor: int) -> Value:
    x = net.reshape(x, (math.prod(net.shape[:-2]), factor, factor, *x.shape[-2:]))
    return net.reshape(net.transpose(x, (0, 3, 1, 4, 2)), net.shape)


@converter("pixel_unshuffle")
def pixel_unshuffle(net: Network, x: Value, factor: int) -> Value:
    x = net.reshape(x, (math.prod(x.shape[:-2]), net.shape[-2], factor, net.shape[-1], factor))
    return net.reshape(net.transpose(x, (0, 2, 4, 1, 3)), net.shape)


@converter("channel_shuffle")
def channel_shuffle(net: Network, x: Value, groups: int) -> Value:
    x = net.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return net.reshape(net.swap(x, 1, 2), net.shape)


def _pad_by_sizes(net: Network, x: Value, before: Sequence[Size], value: float) -> Value:
    """Any of them may be 0 or negative at run time, so each place looks up its source."""
    for axis, start in enumerate(before, x.rank - len(before)):
        at = net.binary("sub", net.arange(net.shape[axis]), start)
        inside = net.binary("min", net.binary("max", at, 0), x.shape[axis] - 1)
        x = net.gather(x, inside, axis)
        kept = net.reshape(net.binary("eq", at, inside), along(x.shape, axis, x.shape[axis], 1))
        x = net.where(kept, x, value)
    return x


@converter("pad")
def pad(net: Network, x: Value, amounts: Sequence[int], mode: str, value: float | None) -> Value:
    if not is_static(*amounts) and mode == "constant":
        return _pad_by_sizes(net, x, amounts[-2::-2], value or 0)
    if not is_static(*amounts):
        raise Unsupported("its padding depends on the input's size")
    before, after = amounts[-2::-2], amounts[::-2]
    for axis, a, b in zip(range(x.rank - len(before), x.rank), before, after, strict=True):
        if mode in ("reflect", "replicate") and min(a, b) < 0:  # These pad first, and then cut.
            x = _extended(net, x, axis, max(a, 0), max(b, 0), mode)
            x = net.slice(x, axis, max(-a, 0), net.shape[axis])
            continue
        x = net.slice(x, axis, max(-a, 0), x.shape[axis] + min(a, 0) + min(b, 0))
        if mode != "constant":
            x = _extended(net, x, axis, max(a, 0), max(b, 0), mode)
    if mode != "constant":
        return x
    return net.pad(x, [max(a, 0) for a in before], [max(b, 0) for b in after], value or 0)


converter("constant_pad_nd")(lambda net, x, amounts, value: pad(net, x, amounts, "constant", value))


def _extended(net: Network, x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """The edges are single slices, since that holds for any size and on any engine."""
    size = x.shape[axis]
    left, right = {
        "reflect": (range(before, 0, -1), [size - 2 - i for i in range(after)]),
        "replicate": ([0] * before, [size - 1] * after),
        "circular": ([size - before + i for i in range(before)], range(after)),
    }[mode]
    if is_static(size) and (before or after):
        return net.gather(x, torch.tensor([*left, *range(size), *right]), axis)
    edges = [[net.slice(x, axis, at, 1) for at in side] for side in (left, right)]
    return net.concat([*edges[0], x, *edges[1]], axis)
