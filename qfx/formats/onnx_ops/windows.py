"""ONNX's convolutions and pools."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from qfx.formats.onnx_ops.operands import Ints, last_first
from qfx.ir.numbers.formats import format_of
from qfx.ir.types import Function


def _padding(
    x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> tuple[list[int], list[int]]:
    """The amounts before and after each spatial axis."""
    rank = len(kernel)
    if not auto_pad.startswith("SAME"):
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        return list(pads[:rank]), list(pads[rank:])
    totals = [
        max(((size + stride - 1) // stride - 1) * stride + dilation * (k - 1) + 1 - size, 0)
        for size, k, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    return _halves(totals, auto_pad)


def _halves(totals: Ints, auto_pad: str) -> tuple[list[int], list[int]]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = weight.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _padding(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x, before = functional.pad(x, last_first(before, after)), [0] * rank
    return getattr(functional, f"conv{rank}d")(x, weight, bias, strides, before, dilations, group)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = weight.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    extra, pads = output_padding or [0] * rank, pads or [0] * 2 * rank
    before, after = list(pads[:rank]), list(pads[rank:])
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * s for n, s in zip(x.shape[2:], strides, strict=True)]
        axes = zip(x.shape[2:], weight.shape[2:], strides, dilations, extra, wanted, strict=True)
        totals = [s * (n - 1) + d * (k - 1) + 1 + e - size for n, k, s, d, e, size in axes]
        before, after = _halves([max(total, 0) for total in totals], auto_pad)
        extra = [e - min(total, 0) for e, total in zip(extra, totals, strict=True)]
    op = getattr(functional, f"conv_transpose{rank}d")
    if before == after:
        return op(x, weight, bias, strides, before, extra, group, dilations)
    whole = op(x, weight, bias, strides, 0, extra, group, dilations)
    return functional.pad(whole, [-n for n in last_first(before, after)])


def pool(
    kind: str,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Tensor:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if kind == "avg" and set(dilations) != {1}:
        raise NotImplementedError("dilations")
    before, after = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = {"count_include_pad": bool(count_include_pad)}
    options = counted if kind == "avg" else {"dilation": dilations}
    op = getattr(functional, f"{kind}_pool{rank}d")
    if before == after and all(2 * n <= k for n, k in zip(before, kernel_shape, strict=True)):
        return op(x, kernel_shape, strides, before, ceil_mode=bool(ceil_mode), **options)
    if ceil_mode:
        raise NotImplementedError("`ceil_mode` together with uneven padding")

    def padded(y: Tensor, filling: float) -> Tensor:
        y = functional.pad(y, last_first(before, after), value=filling)
        return op(y, kernel_shape, strides, **options)

    if kind == "max":
        return padded(x, -math.inf if x.is_floating_point() else format_of(x.dtype).min)
    return padded(x, 0) if count_include_pad else padded(x, 0) / padded(torch.ones_like(x[:1]), 0)


def global_average_pool(x: Tensor) -> Tensor:
    return getattr(functional, f"adaptive_avg_pool{x.ndim - 2}d")(x, 1)


OPS: dict[str, Function] = {
    "AveragePool": functools.partial(pool, "avg"),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "GlobalAveragePool": global_average_pool,
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    "MaxPool": functools.partial(pool, "max"),
}
