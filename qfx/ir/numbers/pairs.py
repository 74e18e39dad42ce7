"""Writing a grid's Q and DQ into a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from qfx.ir.edit import add_call, add_constant
from qfx.ir.numbers.grid import Grid


def add_parameters(before: Node, name: str, grid: Grid) -> list[Argument]:
    """What a grid's Q and DQ take after their input. Its tensors are stored under this name."""
    parameters = list(grid.arguments())
    for i, part in enumerate(("scale", "zero_point")):
        if isinstance(parameters[i], Tensor):
            parameters[i] = add_constant(before, f"{name}_{part}", parameters[i], buffer=True)
    return parameters


def add_dequantize(
    before: Node,
    name: str,
    quantized: Node | Tensor,
    grid: Grid,
    parameters: Sequence[Argument],
    example: Tensor,
) -> Node:
    """A DQ whose result is like `example`. A tensor is stored first, packed if its format is."""
    options: dict[str, Argument] = {}
    if isinstance(quantized, Tensor):
        options = {"shape": list(quantized.shape)} if grid.format.packed else {}
        quantized = add_constant(before, f"{name}_quantized", grid.format.pack(quantized))
    return typed(add_call(before, grid.ops[1], quantized, *parameters, **options), example)


def typed(dequantize: Node, example: Tensor) -> Node:
    """Give a new DQ the dtype of the tensor that it stands for."""
    if example.dtype != torch.float32:
        dequantize.update_kwarg("out_dtype", example.dtype)
    dequantize.meta["val"] = example  # Another Q may read this node before shapes are inferred.
    return dequantize
