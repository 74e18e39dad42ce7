"""Scales that are powers of two, for hardware that rescales by shifting."""

import math

import torch
from torch import Tensor

from qfx.errors import Error
from qfx.ir.numbers.spec import Spec
from qfx.observers.base import Observer, qparams

_BITS = 14
_HALF = 2**_BITS
_LOWEST = -100


class PowerOfTwo(Observer):
    """The power of two with the least squared error, of five around the min-max scale.

    It counts values in equal bins from `-2**exponent` to `2**exponent`. Every candidate rounds a
    whole bin the same way, and a wider range joins whole bins, so the order of the data and its
    division among processes do not matter.

    A feature map counts as much as one value, whatever its size. Otherwise a global pool's input
    would choose the scale that the two share, and leave the means only a few steps.
    """

    counts: Tensor
    per_channel = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if not spec.symmetric or spec.qmax - spec.qmin > 255:
            raise Error("The 'power_of_two' observer needs a symmetric Spec of at most 8 bits.")
        self.exponent = _LOWEST
        self.register_buffer("counts", torch.zeros(2 * _HALF, dtype=torch.float64))

    def _counts_at(self, exponent: int, device: torch.device) -> Tensor:
        counts = self.counts.to(device)
        if exponent == self.exponent:
            return counts
        bins = torch.arange(-_HALF, _HALF, device=device) >> min(exponent - self.exponent, _BITS)
        return torch.zeros_like(counts).index_add_(0, bins + _HALF, counts)

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        reach = float(torch.maximum(-low, high))
        exponent = max(math.frexp(reach)[1], self.exponent) if reach else self.exponent
        bins = (x * 2.0 ** (_BITS - exponent)).floor_().short().add_(_HALF).flatten()
        counts = bins.bincount(minlength=2 * _HALF).double() / math.prod(x.shape[2:])
        self.counts = self._counts_at(exponent, x.device) + counts
        self.exponent = exponent

    def merge(self, other: Observer) -> None:
        assert isinstance(other, PowerOfTwo)
        super().merge(other)
        exponent, device = max(self.exponent, other.exponent), self.low.device
        self.counts = self._counts_at(exponent, device) + other._counts_at(exponent, device)
        self.exponent = exponent

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        spec, (scale, zero_point) = self.spec, super().calculate_qparams()
        if not (self.low < 0 or self.high > 0) and not self.frozen:
            # Other data may not be zero here, and a tiny scale would spread to the neighbours.
            scale = qparams(spec, self.low, torch.ones_like(self.high))[0]
        least = math.ceil(math.log2(spec.eps))
        powers = [max(round(math.log2(scale)) + step, least) for step in (1, 0, -1, -2, -3)]
        steps = 2.0 ** torch.tensor(powers, dtype=torch.float64)[:, None]
        counts = self.counts.cpu()
        bins = counts.nonzero()[:, 0]
        values = (bins.double() - _HALF + 0.5) * 2.0 ** (self.exponent - _BITS)
        low, high = spec.qmin - int(zero_point), spec.qmax - int(zero_point)
        errors = ((values / steps).round().clamp(low, high) * steps - values).square()
        best = steps[(errors * counts[bins]).sum(1).argmin()]
        return torch.full_like(scale, float(best)), zero_point
