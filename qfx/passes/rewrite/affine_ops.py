"""Canonicalize's rewrite of the Q and DQ ops that torchao has for blocks and for FP8.

They are known by name, so torchao is not imported.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import add_call, arguments, constant_of, operand, replace, value_of
from qfx.ir.numbers.formats import FORMATS, INT4, UINT4
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.pairs import add_dequantize, add_parameters

_QUANTIZE = ("torchao.quantize_affine", "torchao.quantize_affine_float8_non_decomposed")
_DEQUANTIZE = (
    "torchao.dequantize_affine",
    "torchao.dequantize_affine_float8_non_decomposed",
    "quantized_decomposed.dequantize_per_channel_group",
)


def is_affine(node: Node) -> bool:
    return str(node.target).removesuffix(".default") in (*_QUANTIZE, *_DEQUANTIZE)


def rewrite_affine(node: Node) -> bool:
    """Replace such an op if its scales are constant, and lie in a way that a `Grid` can say.

    A constant's Q is left to be folded, so that its integers are torchao's own.
    """
    quantizes = str(node.target).removesuffix(".default") in _QUANTIZE
    x, constant = operand(node), constant_of(node.args[0])
    if (quantizes and constant is not None) or not (grid := _grid(node, quantizes)):
        return False
    parameters = add_parameters(node, name_of(node), grid)
    if quantizes:
        replace(node, new := add_call(node, grid.ops[0], x, *parameters))
        new.meta["val"] = value_of(node)
    else:
        stored = x if constant is None else constant
        replace(node, add_dequantize(node, name_of(node), stored, grid, parameters, value_of(node)))
    return True


def _grid(node: Node, quantizes: bool) -> Grid | None:
    given, shape = arguments(node), value_of(node).shape
    parts = (
        given.get("scale", given.get("scales")),
        given.get("zero_point", given.get("zero_points")),
    )
    scale, zero_point = map(constant_of, parts)
    stored = constant_of(node.args[0])
    dtype = (value_of(node if quantizes else node.args[0]) if stored is None else stored).dtype
    if scale is None or (zero_point is None and parts[1] is not None) or dtype not in FORMATS:
        return None
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    if zero_point.numel() != scale.numel() or (zero_point % 1).any():
        return None
    low, high = given.get("quant_min"), given.get("quant_max")
    low, high = (
        FORMATS[dtype].min if low is None else low,
        FORMATS[dtype].max if high is None else high,
    )
    if stored is not None and FORMATS[dtype].integer:
        ends = [low, high, *(int(end) for x in (stored, zero_point) for end in x.aminmax())]
        fits = (
            n for n in (UINT4, INT4) if FORMATS[n].min <= min(ends) <= max(ends) <= FORMATS[n].max
        )
        dtype = next(fits, dtype)
    if not (layout := _layout(shape, _counts(given, shape, scale))):
        return None
    sizes, axis, block = layout
    parameters = scale.float().reshape(sizes), zero_point.long().reshape(sizes)
    return Grid(*parameters, axis, int(low), int(high), dtype, block)


def _counts(given: dict[str, object], shape: Sequence[int], scale: Tensor) -> list[int]:
    """How many scales there are along each axis."""
    if scale.numel() == 1:
        return [1] * len(shape)
    if isinstance(blocks := given.get("block_size"), Sequence):
        return [size // block for size, block in zip(shape, blocks, strict=True)]
    return [*[1] * (len(shape) - scale.ndim), *scale.shape]


def _layout(
    shape: Sequence[int], counts: Sequence[int]
) -> tuple[Sequence[int], int | None, int | None] | None:
    """The scale's shape, the axis and the block."""
    if not all(isinstance(count, int) for count in counts):
        return None
    varying = [axis for axis, count in enumerate(counts) if count > 1]
    if not varying:
        return (), None, None
    if not all(isinstance(shape[axis], int) for axis in varying):
        return None
    if len(varying) == 1 and counts[varying[0]] == shape[varying[0]]:
        return (-1,), varying[0], None
    coarse = [axis for axis, count in enumerate(counts) if count != shape[axis]]
    return (counts, coarse[0], shape[coarse[0]] // counts[coarse[0]]) if len(coarse) == 1 else None
