"""Letting Dynamo through the layers of `convert_to_reference_fx`.

It cannot trace `torch.quantize_per_channel`, and would run each such layer in PyTorch, where no
backend sees it. So it is shown the same rounding in the decomposed ops, which any backend takes.
"""

import torch
from torch import Tensor
from torch.ao.nn.quantized.reference.modules import utils

from qfx.capturing.reference import STORAGE
from qfx.ir.numbers.formats import format_of

_SCHEMES = (
    torch.per_tensor_affine,
    torch.per_channel_affine,
    torch.per_channel_affine_float_qparams,
)
_LIMITS = {dtype: (format_of(x).min, format_of(x).max, x) for dtype, x in STORAGE.items()}


def _rounded_weight(
    weight: Tensor,
    weight_qscheme: torch.qscheme,
    weight_dtype: torch.dtype,
    weight_scale: Tensor,
    weight_zero_point: Tensor,
    weight_axis_int: int,
) -> Tensor:
    grid = (weight_scale, weight_zero_point, weight_axis_int)
    if weight_qscheme not in _SCHEMES:
        return weight
    if weight_qscheme != torch.per_channel_affine or weight_dtype not in _LIMITS:
        return utils._quantize_weight(weight, weight_qscheme, weight_dtype, *grid).dequantize()
    ops, limits = torch.ops.quantized_decomposed, _LIMITS[weight_dtype]
    integers = ops.quantize_per_channel.default(weight, *grid, *limits)
    return ops.dequantize_per_channel.default(integers, *grid, *limits)


def register() -> None:
    torch.compiler.substitute_in_graph(utils._quantize_and_dequantize_weight)(_rounded_weight)
