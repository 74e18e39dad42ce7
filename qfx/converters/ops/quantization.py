"""Q and DQ, and looking up the rows of a quantized table."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import torch

from qfx.converters.builder import Unsupported, Value
from qfx.converters.network import Network
from qfx.converters.ops.activations import clip
from qfx.converters.table import converter
from qfx.ir.numbers import float4, qdq
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT4, FLOAT8, Format
from qfx.ir.numbers.grid import Grid

_LEAST_NORMAL = {FLOAT4: 1.0} | {dtype: torch.finfo(dtype).tiny for dtype in FLOAT8}


def _grid(rank: int, *args: object) -> Grid:
    if any(isinstance(arg, Value) and arg.constant is None for arg in args):
        raise Unsupported("its scale or zero point is computed at run time")
    return Grid.from_arguments(rank, *(a.constant if isinstance(a, Value) else a for a in args))


def _for_activation(grid: Grid) -> Grid:
    """Engines hold a 4-bit activation in 8 bits, as the graph does."""
    if grid.block:
        raise Unsupported("it has scales for blocks, which engines take only for constants")
    return dataclasses.replace(grid, dtype=grid.format.storage)


def _is_emulated(net: Network, grid: Grid) -> bool:
    return not grid.format.integer and grid.dtype not in net.builder.float8


def _round_to_float(net: Network, x: Value, number: Format) -> Value:
    """The logarithm errs only next to a power of two, to which either of the two steps rounds."""
    x, least = clip(net, x, float(number.min), float(number.max)), _LEAST_NORMAL[number.dtype]
    step = net.binary("mul", _power_below(net, net.unary("abs", x), least), number.precision)
    return net.binary("mul", net.unary("round", net.binary("div", x, step)), step)


def _power_below(net: Network, x: Value, least: float) -> Value:
    size = net.binary("max", x, least)
    exponent = net.unary("floor", net.binary("mul", net.unary("log", size), 1 / math.log(2)))
    return net.binary("pow", 2, net.binary("max", exponent, math.log2(least)))


@converter(float4.ROUND)
def round_to_float4(net: Network, x: Value, global_scale: float | None) -> Value:
    if own := net.fused(net.builder.round_to_float4, x.shape, x, global_scale):
        return own
    size = float4.MXFP4 if global_scale is None else float4.NVFP4
    blocks = net.reshape(net.cast(x, torch.float32), (*x.shape[:-1], x.shape[-1] // size, size))
    peaks = net.reduce("max", net.unary("abs", blocks), [-1])
    if global_scale is None:
        scale = _power_below(
            net, net.binary("mul", peaks, 0.5 / float4.RISES_AT), float4.LEAST_POWER
        )
    else:
        scale = net.binary("mul", net.binary("div", peaks, float4.VALUES.max), global_scale)
        scale = net.binary("max", _round_to_float(net, scale, float4.SCALES), float4.LEAST_SCALE)
        scale = net.binary("div", scale, global_scale)
    values = _round_to_float(net, net.binary("div", blocks, scale), float4.VALUES)
    return net.reshape(net.binary("mul", values, scale), x.shape)


@converter(*qdq.QUANTIZE)
def quantize(net: Network, x: Value, *args: object) -> Value:
    grid = _for_activation(_grid(x.rank, *args))
    if x.source and x.source[1].same_as(grid):  # Quantizing again would only hinder fusions.
        return x.source[0]
    if _is_emulated(net, grid):
        steps = net.binary("div", x, net.constant(grid.over(x.shape)[0]))
        return _round_to_float(net, steps, grid.format)
    # Engines saturate only to the format's whole range.
    if (grid.qmin, grid.qmax) != (grid.format.min, grid.format.max):
        ends = grid.limits(x.shape)
        x = clip(net, x, *(float(end) if grid.axis is None else net.constant(end) for end in ends))
    return net.quantize(x, grid)


@converter(*qdq.DEQUANTIZE)
def dequantize(net: Network, x: Value, *args: object) -> Value:
    grid = _grid(len(net.shape), *args)
    if _is_emulated(net, grid) and x.constant is not None:
        packed = isinstance(args[-1], Sequence)
        values = grid.format.unpack(x.constant, net.shape) if packed else x.constant
        return net.constant(grid.dequantize(values))
    if _is_emulated(net, grid):
        return net.binary("mul", x, net.constant(_for_activation(grid).over(x.shape)[0]))
    if x.constant is None or not (grid.block or grid.format.packed):
        return net.dequantize(x, _for_activation(grid), net.dtype)
    data = x.constant if isinstance(args[-1], Sequence) else grid.format.pack(x.constant)
    return net.decompress(Compressed(data, net.shape, grid), net.dtype)


def rows(net: Network, table: Value, indices: Value) -> Value:
    """Pick the integers and their scales, so that the engine never holds the table in float."""
    stored = table.compressed
    if not (table.source and stored) or stored.grid.axis not in (None, 0):
        return net.gather(table, indices, 0)

    def pick(part: torch.Tensor) -> Value:
        if indices.constant is not None and part.ndim:
            return net.constant(part[indices.constant])
        return net.gather(net.constant(part), indices, 0) if part.ndim else net.constant(part)

    scale, zero_point = stored.grid.over(table.shape)
    with contextlib.suppress(Unsupported):  # Not every engine gathers or casts such values.
        steps = net.cast(pick(stored.data), table.dtype)
        if zero_point.any():
            steps = net.binary("sub", steps, pick(zero_point.float()))
        return net.binary("mul", steps, pick(scale))
    return net.gather(table, indices, 0)
