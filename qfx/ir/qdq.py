"""PyTorch's decomposed quantize (Q) and dequantize (DQ) ops, and the grid that they round to."""

import dataclasses
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # The only import that registers the ops.
from torch.fx import Node

_ops = torch.ops.quantized_decomposed
Q = _ops.quantize_per_tensor.default
DQ = _ops.dequantize_per_tensor.default
Q_PER_CHANNEL = _ops.quantize_per_channel.default
DQ_PER_CHANNEL = _ops.dequantize_per_channel.default
CHOOSE = _ops.choose_qparams.tensor
Q_DYNAMIC = _ops.quantize_per_tensor.tensor
DQ_DYNAMIC = _ops.dequantize_per_tensor.tensor
QUANTIZE = (Q, Q_PER_CHANNEL, Q_DYNAMIC, _ops.quantize_per_tensor.tensor2)
DEQUANTIZE = (DQ, DQ_PER_CHANNEL, DQ_DYNAMIC, _ops.dequantize_per_tensor.tensor2)


def is_quantize(node: Any) -> bool:
    return isinstance(node, Node) and node.target in QUANTIZE


def is_dequantize(node: Any) -> bool:
    return isinstance(node, Node) and node.target in DEQUANTIZE


def is_qdq(node: Any) -> bool:
    return is_quantize(node) or is_dequantize(node)


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The reals `(q - zero_point) * scale`, for the integers `q` from `qmin` to `qmax`.

    `scale` (float32) and `zero_point` (int64) are scalars, or vectors along `axis`.
    """

    scale: torch.Tensor
    zero_point: torch.Tensor
    axis: int | None
    qmin: int
    qmax: int
    dtype: torch.dtype

    def arguments(self) -> tuple[Any, ...]:
        """What a Q or DQ op takes after its input."""
        if self.axis is None:
            return float(self.scale), int(self.zero_point), self.qmin, self.qmax, self.dtype
        return self.scale, self.zero_point, self.axis, self.qmin, self.qmax, self.dtype

    def quantize(self, x: torch.Tensor) -> torch.Tensor:
        op = Q if self.axis is None else Q_PER_CHANNEL
        return op(x, *self.arguments()).contiguous()

    def dequantize(self, q: torch.Tensor) -> torch.Tensor:
        op = DQ if self.axis is None else DQ_PER_CHANNEL
        return op(q, *self.arguments())
