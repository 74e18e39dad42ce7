"""Dynamic quantization: choose_qparams, with the Q and the DQ that take its results.

An engine does all three in one primitive, so the scale and the integers between them stay symbolic.
"""

import dataclasses
from typing import NoReturn

import torch

from qfx.converters.builder import Unsupported, Value
from qfx.converters.network import Network
from qfx.converters.ops import quantization
from qfx.converters.table import converter
from qfx.ir.numbers import qdq


@dataclasses.dataclass(eq=False, kw_only=True)
class _Pending(Value):
    """The scale, zero point or integers of `of`, whose DQ is `result`."""

    of: Value
    result: Value


def _unavailable() -> NoReturn:
    raise Unsupported("it reads the scale or the integers of a dynamic quantization")


@converter(qdq.CHOOSE)
def choose_qparams(
    net: Network, x: Value, qmin: int, qmax: int, eps: float, dtype: torch.dtype
) -> list[Value]:
    # int8 represents the same reals as uint8, with a zero point that is 128 lower.
    if dtype not in (torch.int8, torch.uint8) or qmax - qmin != 255:
        raise Unsupported("it quantizes dynamically to something other than all of 8 bits")
    result = net.emit(net.builder.round_dynamically, x.shape, x)
    return [_Pending(_unavailable, (1,), x.dtype, of=x, result=result) for _ in range(2)]


@converter(qdq.Q_DYNAMIC)
def quantize(net: Network, x: Value, scale: Value, *args: object) -> Value:
    if isinstance(scale, _Pending) and scale.of is x:
        return _Pending(_unavailable, net.shape, net.dtype, of=x, result=scale.result)
    return quantization.quantize(net, x, scale, *args)


@converter(qdq.DQ_DYNAMIC)
def dequantize(net: Network, x: Value, scale: Value, *args: object) -> Value:
    if isinstance(x, _Pending) and isinstance(scale, _Pending) and x.result is scale.result:
        return x.result
    return quantization.dequantize(net, x, scale, *args)
