"""Q and DQ."""

from typing import Any

import torch

from qfx.converters.builder import Unsupported, Value
from qfx.converters.network import Network, same_grid
from qfx.converters.ops.activations import clip
from qfx.converters.table import converter
from qfx.ir import qdq
from qfx.ir.grid import Grid


def _grid(x: Value, *args: Any) -> Grid:
    per_channel = not isinstance(args[4], torch.dtype)  # Then an axis comes before the bounds.
    scale, zero_point = _known(args[0]).float(), _known(args[1]).long()
    axis = args[2] % x.rank if per_channel else None
    qmin, qmax, dtype = args[3:6] if per_channel else args[2:5]
    if scale.numel() == 1:
        axis, scale, zero_point = None, scale.reshape(()), zero_point.reshape(())
    zero_point = zero_point.expand(scale.shape).contiguous()
    return Grid(scale, zero_point, axis, int(_known(qmin)), int(_known(qmax)), dtype)


def _known(x: Any) -> torch.Tensor:
    if not isinstance(x, Value):
        return torch.tensor(x or 0)
    if x.constant is None:
        raise Unsupported("its scale or zero point is computed at run time")
    return x.constant


@converter(*qdq.QUANTIZE)
def quantize(net: Network, x: Value, *args: Any) -> Value:
    grid = _grid(x, *args)
    if x.source and same_grid(x.source[1], grid):  # Rounding again would only hinder fusions.
        return x.source[0]
    info = torch.iinfo(grid.dtype)
    if (grid.qmin, grid.qmax) != (info.min, info.max):  # Engines saturate only to the dtype.
        low, high = ((q - grid.zero_point) * grid.scale for q in (grid.qmin, grid.qmax))
        if grid.axis is None:
            x = clip(net, x, float(low), float(high))
        else:
            shape = (-1,) + (1,) * (x.rank - grid.axis - 1)
            x = clip(net, x, net.constant(low.reshape(shape)), net.constant(high.reshape(shape)))
    return net.quantize(x, grid)


@converter(*qdq.DEQUANTIZE)
def dequantize(net: Network, x: Value, *args: Any) -> Value:
    return net.dequantize(x, _grid(x, *args), net.dtype)
