"""A quantized layer's weight in the form that a fused layer takes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qfx.ir.edit import arguments, operand, value_of
from qfx.ir.numbers.formats import UINT4, format_of
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import known_value
from qfx.ir.roles import channel_axis, role_of

_LEAST_BLOCK = 16


@dataclasses.dataclass(frozen=True)
class Weight:
    """A layer's quantized weight.

    Attributes:
        values: (groups, outputs, *kernel, inputs), in int8 or FP8. With `blocks`, each byte has
            two unsigned values of 4 bits.
        scale, zero_point: For each output. With `blocks`, they are 1 and 0.
        blocks: The scale and the zero point of each `block` inputs.
    """

    values: Tensor
    scale: Tensor
    zero_point: Tensor
    blocks: Tensor | None = None
    block: int = 0


def obstacle(layer: Node, grid: Grid) -> str | None:
    """Why a constant weight on this grid cannot take that form."""
    shape, axis = value_of(layer.args[1]).shape, channel_axis(layer)
    if grid.format.bits > 8:
        return f"its weight has {grid.format.bits} bits"
    if grid.format.packed and not grid.format.integer:
        return "there is no kernel for FP4"
    if len(shape) < 2 or (role_of(layer) == "matmul" and len(shape) > 2):
        return "its weight is a vector, or a stack of matrices"
    if not grid.block:
        return None if grid.axis in (None, axis) else "its weight's scales are not by output"
    whole = grid.axis == 1 - axis and shape[1 - axis] % grid.block == 0
    fits = grid.format.packed and whole and grid.block % _LEAST_BLOCK == 0
    if fits and role_of(layer) in ("linear", "matmul", "experts"):
        return None
    return f"only a matrix of 4 bits can have blocks, of a multiple of {_LEAST_BLOCK} inputs"


def weight_of(layer: Node, grid: Grid) -> Weight:
    dequantize, role = operand(layer, 1), role_of(layer)
    values, shape = known_value(operand(dequantize)), value_of(dequantize).shape
    assert values is not None
    if dequantize.kwargs.get("shape") is not None:
        if grid.block and role != "matmul":  # As it is stored, which saves a copy.
            return _in_blocks(values, grid, grid.scale, grid.zero_point)
        values = grid.format.unpack(values, shape)
    if grid.block:
        parts = [x.T if role == "matmul" else x for x in (values, grid.scale, grid.zero_point)]
        return _in_blocks(grid.format.pack(parts[0]), grid, *parts[1:])
    values = values.to(torch.int8) if grid.format.packed else values
    groups = arguments(layer).get("groups", 1)
    if role == "conv_transpose":  # Each group has the same scales.
        values = values.unflatten(0, (groups, -1)).movedim(1, -1)
        parts = [x.expand(values.shape[:2]) for x in (grid.scale, grid.zero_point)]
    else:
        values = (values.T if role == "matmul" else values.movedim(1, -1)).unflatten(
            0, (groups, -1)
        )
        parts = [x.expand(len(values) * values.shape[1]) for x in (grid.scale, grid.zero_point)]
    scale, zero_point = (x.flatten().to(values.device) for x in parts)
    return Weight(values, scale, zero_point)


def _in_blocks(packed: Tensor, grid: Grid, scale: Tensor, zero_point: Tensor) -> Weight:
    assert grid.block
    if grid.format is not format_of(UINT4):
        packed, zero_point = packed ^ 0x88, zero_point + 8
    block, blocks = grid.block & -grid.block, torch.stack([scale, zero_point.to(scale)])
    blocks = blocks.repeat_interleave(grid.block // block, -1)
    blocks = blocks.half() if blocks.half().float().equal(blocks) else blocks
    ones = scale.new_ones(len(packed))
    return Weight(packed[None], ones, 0 * ones, blocks, block)


def by_phase(
    weight: Weight, stride: Sequence[int], dilation: Sequence[int], taps: Sequence[int]
) -> Weight:
    """A transposed conv's weight, as that of a plain conv with these many taps on each axis.

    Of each `stride` results in a row, every one has its own taps, and so becomes a channel of its
    own. The channels are (group, phase on each axis, output).
    """
    groups, outputs, *kernel, inputs = weight.values.shape
    sizes = [t * s for t, s in zip(taps, stride, strict=True)]
    zeros = weight.zero_point.view(groups, outputs, *[1] * (len(kernel) + 1))
    spread = zeros.expand(-1, -1, *sizes, inputs).float().contiguous()
    places = (slice(0, k * d, d) for k, d in zip(kernel, dilation, strict=True))
    spread[(slice(None), slice(None), *places)] = weight.values.float()
    spread = spread.view(groups, outputs, *itertools.chain(*zip(taps, stride, strict=True)), inputs)
    own = range(2, spread.ndim - 1, 2)
    spread = spread.flip(list(own)).permute(0, *(axis + 1 for axis in own), 1, *own, -1)
    phases = math.prod(stride)
    scale, zero_point = (
        x.view(groups, 1, outputs).expand(-1, phases, -1).flatten()
        for x in (weight.scale, weight.zero_point)
    )
    return Weight(spread.flatten(1, len(kernel) + 1).to(weight.values.dtype), scale, zero_point)
