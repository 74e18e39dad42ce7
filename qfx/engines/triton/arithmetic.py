"""PyTorch's Q and DQ ops as plain arithmetic.

Inductor takes them in float32 alone, and turns some of their patterns into kernels for the CPU.
"""

import torch
from torch import Tensor

from qfx.ir.numbers import blocks, qdq
from qfx.ir.types import Function, Runtime


def quantize(
    x: Tensor, scale: Runtime, zero_point: Runtime, low: Runtime, high: Runtime, dtype: torch.dtype
) -> Tensor:
    return ((x.float() * (1 / scale)).round() + zero_point).clamp(low, high).to(dtype)


def dequantize(
    x: Tensor, scale: Runtime, zero_point: Runtime, *_: object, out_dtype: torch.dtype | None = None
) -> Tensor:
    return ((x.float() - zero_point) * scale).to(out_dtype or torch.float32)


def choose(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """PyTorch's own makes `eps` a tensor on the CPU."""
    least, most = x.amin().clamp(max=0).float(), x.amax().clamp(min=0).float()
    scale = ((most - least) / (high - low)).clamp(min=eps)
    return scale, (low - (least / scale).round()).clamp(low, high)


def quantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *rest: Runtime
) -> Tensor:
    return quantize(x, *_spread(x, scale, zero_point, axis), *rest)


def dequantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, *_: object, **options: Runtime
) -> Tensor:
    return dequantize(x, *_spread(x, scale, zero_point, axis), **options)


def _spread(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int
) -> tuple[Tensor, Tensor]:
    parts = scale, torch.zeros_like(scale) if zero_point is None else zero_point
    scale, zero_point = (blocks.spread(part.float(), x.shape, axis, None) for part in parts)
    return scale, zero_point


PLAIN = dict[object, Function](
    [
        *((op, quantize) for op in qdq.QUANTIZE),
        *((op, dequantize) for op in qdq.DEQUANTIZE),
        (qdq.CHOOSE, choose),
        (qdq.Q_PER_CHANNEL, quantize_channels),
        (qdq.DQ_PER_CHANNEL, dequantize_channels),
        *blocks.KERNELS.items(),
    ]
)
"""Of two entries for an op, the later one counts."""
