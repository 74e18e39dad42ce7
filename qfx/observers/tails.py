"""Observers that clip a tensor's tails: at a percentile, or where the squared error is least.

Both count magnitudes in fixed, logarithmic bins. So their memory is bounded, the order of the
batches does not matter, and two of them merge exactly.
"""

import math

import torch
from torch import Tensor

from qfx.errors import Error
from qfx.ir.numbers.spec import Spec
from qfx.observers.base import Observer, in_memory_order

# A bin is a float32's exponent and the top 4 bits of its mantissa, which is 4% wide on average.
_SHIFT = 19
_BINS = 2 ** (31 - _SHIFT)
# Of each 61 values only the extremes are counted, which costs no more than min and max do. Two
# rare values seldom meet in one set, as its members lie far apart, and 61 divides no usual size.
_SET = 61
_SMALL = 2**14


class Tails(Observer):
    """Counts the largest magnitudes on each side of zero."""

    counts: Tensor
    per_channel = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.register_buffer("counts", torch.zeros(2, _BINS, dtype=torch.int64))
        self.total = 0
        self.nonzero = 0

    def forward(self, x: Tensor) -> Tensor:
        if self.frozen or not x.numel():
            return super().forward(x)
        flat = in_memory_order(x.detach())
        cut = 0 if len(flat) <= _SMALL else len(flat) // _SET * _SET
        sets, rest = flat[:cut].view(_SET, -1), flat[cut:]
        self._observe(torch.stack([torch.cat([f(0), rest]) for f in (sets.amin, sets.amax)]), x)
        self.total += len(flat)
        self.nonzero += int(sets[:, ::_SET].count_nonzero()) * _SET + int(rest.count_nonzero())
        return x

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        magnitudes = torch.stack([-x[0], x[1]])
        bins = magnitudes.view(torch.int32).clamp(min=0) >> _SHIFT  # The wrong sign counts as 0.
        counts = torch.stack([side.bincount(minlength=_BINS) for side in bins])
        self.counts = counts + self.counts.to(x.device)

    def merge(self, other: Observer) -> None:
        assert isinstance(other, Tails)
        super().merge(other)
        self.counts = self.counts + other.counts.to(self.counts.device)
        self.total, self.nonzero = self.total + other.total, self.nonzero + other.nonzero

    def side(self, index: int) -> tuple[Tensor, Tensor]:
        """The middles of one side's occupied bins, rising, and their counts. 0 is below zero."""
        bins = self.counts[index].nonzero()[:, 0]
        middles = ((bins.int() << _SHIFT) + (1 << _SHIFT - 1)).view(torch.float32)
        extreme = (self.high if index else -self.low).clamp(min=0)
        middles[-1] = extreme
        return middles.minimum(extreme).double(), self.counts[index, bins].double()


class Percentile(Tails):
    """Clips `100 - percentile` percent of the values on each side."""

    def __init__(self, spec: Spec, percentile: float = 99.999) -> None:
        super().__init__(spec)
        if not 99 <= percentile <= 100:
            raise Error(f"The percentile must be from 99 to 100, not {percentile}.")
        self.percentile = percentile

    def range(self) -> tuple[Tensor, Tensor]:
        ends = []
        for magnitudes, counts in map(self.side, (0, 1)):
            beyond = counts.sum() - counts.cumsum(0)
            ends.append(magnitudes[beyond <= self.total * (1 - self.percentile / 100)][0].float())
        return -ends[0], ends[1]


class MSE(Tails):
    """Weighs the error of clipping against that of rounding.

    The largest activations carry more meaning than their size shows, so clipping counts `caution`
    times. New data reaches further than calibration did, so one value beyond the largest is
    imagined. That buys headroom where few values were seen, and hardly counts among millions.
    None is imagined beyond `limits`.
    """

    caution = 4.0
    headroom = 1.25
    limits = (-math.inf, math.inf)

    def range(self) -> tuple[Tensor, Tensor]:
        beyond = 1.0 if self.frozen else self.headroom
        sides = []
        for index, limit in enumerate((-self.limits[0], self.limits[1])):
            sizes, counts = self.side(index)
            imagined = (sizes[-1:] * beyond).clamp(max=limit).maximum(sizes[-1:])
            sides.append((torch.cat([sizes, imagined]), torch.cat([counts, counts.new_ones(1)])))
        shares = 2 ** -torch.linspace(0, 4, 65, dtype=torch.float64, device=self.low.device)
        below, above = (magnitudes[-1] * shares for magnitudes, _ in sides)
        below, above = below[:, None], above[None, :]
        if self.spec.symmetric:
            below = above = torch.maximum(below, above.T)
        clipping = sum(
            ((magnitudes - end[..., None]).clamp(min=0).square() * counts).sum(-1)
            for (magnitudes, counts), end in zip(sides, (below, above), strict=True)
        )
        step = (below + above) / (self.spec.qmax - self.spec.qmin)
        error = self.caution * clipping + self.nonzero * step.square() / 12
        best = error.argmin()
        low, high = (end.expand_as(error).flatten()[best].float() for end in (below, above))
        return -low, high
