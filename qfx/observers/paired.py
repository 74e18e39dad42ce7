"""Weight ranges for x86 CPUs without VNNI, whose int8 kernels add pairs of products in 16 bits.

`vpmaddubsw` multiplies two neighbouring input channels, each up to 255, by their weights, and
saturates the sum at 32767. The usual cure gives up a bit of every weight. It is enough that two
neighbours of the same sign add up to 128 at most, since 255 × 128 = 32640.
"""

import torch
from torch import Tensor

from qfx.ir.numbers.spec import Spec
from qfx.observers.base import Observer

PAIR_LIMIT = 128


def has_pairs(weight: Tensor, axis: int | None) -> bool:
    """Whether every kernel pairs input channel 2i with 2i + 1, in a weight of (out, in, …).

    Kernels take input channels in fours. With a remainder, pairs can cross a window's positions.
    """
    return axis == 0 and weight.ndim > 1 and weight.shape[1] % 4 == 0


def largest_pair(weight: Tensor, axis: int | None) -> Tensor:
    """For each channel, the largest sum of the magnitudes that a kernel may add up."""
    if has_pairs(weight, axis):
        sums = weight[:, 0::2] + weight[:, 1::2]  # Opposite signs cannot exceed the larger one.
        return torch.maximum(sums.abs().flatten(1).amax(1), weight.abs().flatten(1).amax(1))
    channels = weight.reshape(1, -1) if axis is None else weight.movedim(axis, 0)
    return 2 * channels.abs().reshape(len(channels), -1).amax(1)


class Paired(Observer):
    """For symmetric int8 weights: the smallest scale at which no pair of them can saturate."""

    pair: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.register_buffer("pair", torch.tensor(0.0))

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        self.pair = largest_pair(x, self.spec.axis).maximum(self.pair.to(x.device))

    def range(self) -> tuple[Tensor, Tensor]:
        # Rounding can add a half to each of the two, and a symmetric range is half a step wider.
        reach = self.pair * ((self.spec.qmax + 0.5) / (PAIR_LIMIT - 1))
        return -reach, reach
