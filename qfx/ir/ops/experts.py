"""A linear layer that has a matrix for each expert, and takes those that each token chose."""

import torch
from torch import Tensor

from qfx.ir.ops.library import define
from qfx.ir.types import Function


def routed(x: Tensor, matrix_of: Function, chosen: Tensor, width: int) -> Tensor:
    """`matrix_of` gives a slice of the weight's rows, and is asked only for those chosen."""
    result = x.new_zeros(*chosen.shape, width)
    for expert in chosen.unique().tolist():
        matrix = matrix_of(slice(expert * width, (expert + 1) * width))
        if expert < 0 or not len(matrix):
            raise IndexError(f"there is no expert {expert}")
        result[chosen == expert] = torch.nn.functional.linear(rows_for(expert, x, chosen), matrix)
    return result


def rows_for(expert: int, x: Tensor, chosen: Tensor) -> Tensor:
    return x.expand(*chosen.shape, -1)[chosen == expert]


def _experts(x: Tensor, weight: Tensor, chosen: Tensor, count: int) -> Tensor:
    return routed(x, weight.__getitem__, chosen, len(weight) // count)


def _empty(x: Tensor, weight: Tensor, chosen: Tensor, count: int) -> Tensor:
    fits = (x.ndim, weight.ndim, chosen.ndim) == (3, 2, 2) and x.shape[2] == weight.shape[1]
    if not fits or count < 1 or weight.shape[0] % count or x.shape[1] not in (1, chosen.shape[1]):
        raise RuntimeError(f"{count} experts of {weight.shape} cannot take {x.shape}")
    return x.new_empty(*chosen.shape, weight.shape[0] // count)


define("experts(Tensor input, Tensor weight, Tensor chosen, int count) -> Tensor", _experts, _empty)

EXPERTS = torch.ops.qfx.experts.default
"""From (tokens, 1 or choices, inputs) to (tokens, choices, outputs), by (tokens, choices) indices.

The experts' matrices lie one under another, so the weight is quantized as any linear layer's is.
"""
