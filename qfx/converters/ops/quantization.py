"""Q and DQ."""

from qfx.converters.builder import Unsupported, Value
from qfx.converters.network import Network
from qfx.converters.ops.activations import clip
from qfx.converters.table import converter
from qfx.ir import qdq
from qfx.ir.grid import Grid


def _grid(x: Value, *args: object) -> Grid:
    if any(isinstance(arg, Value) and arg.constant is None for arg in args):
        raise Unsupported("its scale or zero point is computed at run time")
    return Grid.from_arguments(x.rank, *(a.constant if isinstance(a, Value) else a for a in args))


@converter(*qdq.QUANTIZE)
def quantize(net: Network, x: Value, *args: object) -> Value:
    grid = _grid(x, *args)
    if x.source and x.source[1].same_as(grid):  # Quantizing again would only hinder fusions.
        return x.source[0]
    # Engines saturate only to the format's whole range.
    if (grid.qmin, grid.qmax) != (grid.format.min, grid.format.max):
        ends = grid.limits(x.shape)
        x = clip(net, x, *(float(end) if grid.axis is None else net.constant(end) for end in ends))
    return net.quantize(x, grid)


@converter(*qdq.DEQUANTIZE)
def dequantize(net: Network, x: Value, *args: object) -> Value:
    return net.dequantize(x, _grid(x, *args), net.dtype)
