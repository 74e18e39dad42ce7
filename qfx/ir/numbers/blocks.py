"""The Q and DQ for what PyTorch's decomposed ops lack: FP8, 4 bits, and scales for blocks.

They are ONNX's QuantizeLinear and DequantizeLinear. With a `block`, the scale has the input's
shape, but one entry for each `block` values along `axis`. A zero point has the scale's shape, and
is stored as a constant of the format is. With a `global_scale`, each scale is divided by that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qfx.ir.numbers import float4
from qfx.ir.numbers.formats import format_of
from qfx.ir.private import Op
from qfx.ir.types import Function


def spread(part: Tensor, shape: Sequence[int], axis: int | None, block: int | None) -> Tensor:
    """A scale or a zero point, as it broadcasts over a tensor of this shape."""
    if axis is None:
        return part.reshape(())
    if block is None:
        return part.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    return part.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])


def real_scale(scale: Tensor, global_scale: float | None) -> Tensor:
    return scale.float() if global_scale is None else scale.float() / global_scale


def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int | None,
    block: int | None,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    global_scale: float | None = None,
) -> Tensor:
    """`x / scale + zero_point`, rounded and saturated, with one value in each element."""
    number, scale = format_of(dtype), real_scale(scale, global_scale)
    steps = number.round(x.float() / spread(scale, x.shape, axis, block))
    if zero_point is not None:
        steps = steps + spread(number.unpack(zero_point, scale.shape), x.shape, axis, block)
    return steps.clamp(quant_min, quant_max).to(number.storage).contiguous()


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int | None,
    block: int | None,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    global_scale: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """`(x - zero_point) * scale`. With a `shape`, `x` is a packed tensor of that shape."""
    number, scale = format_of(dtype), real_scale(scale, global_scale)
    steps = (x if shape is None else number.unpack(x, shape)).float()
    if zero_point is not None:
        steps -= spread(number.unpack(zero_point, scale.shape).float(), steps.shape, axis, block)
    steps *= spread(scale, steps.shape, axis, block)
    return steps.to(out_dtype or torch.float32).contiguous()


_PARAMETERS = (
    "Tensor input, Tensor scale, Tensor? zero_point, int? axis, int? block, "
    "int quant_min, int quant_max, ScalarType dtype, float? global_scale=None"
)
_LIBRARY = torch.library.Library("qfx", "FRAGMENT")
_LIBRARY.define(f"quantize({_PARAMETERS}) -> Tensor")
_LIBRARY.define(
    f"dequantize({_PARAMETERS}, *, ScalarType? out_dtype=None, int[]? shape=None) -> Tensor"
)
Q, DQ = torch.ops.qfx.quantize.default, torch.ops.qfx.dequantize.default
KERNELS: dict[Op, Function] = {Q: quantize, DQ: dequantize, float4.ROUND: float4.rounded}
"""Each op in terms of ATen's."""

for _op in (Q, DQ):
    _LIBRARY.impl(_op, KERNELS[_op], "CompositeExplicitAutograd")
    torch.library.register_fake(_op, KERNELS[_op], lib=_LIBRARY)
