"""The histogram observer of PyTorch's reference flows, with the same results to the bit."""

import numpy as np
import torch
from torch import Tensor

from qfx.ir.numbers.spec import Spec
from qfx.observers.base import Observer

BINS = 2048
_SUBDIVISIONS = 16
# The quantiles that the search steps through, summed one by one so that they round as PyTorch's do.
_LOWER = np.cumsum([0.0] + [1e-5] * 100_001)
_UPPER = np.cumsum([1.0] + [-1e-5] * 100_001)


class Histogram(Observer):
    """Trims the tails of a histogram for as long as that lowers the squared error.

    The bins are redrawn whenever the range grows, so the result depends on the batches' order.
    """

    counts: Tensor
    per_channel = False
    mergeable = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.register_buffer("counts", torch.zeros(BINS))

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        counts = torch.histc(x, BINS, float(low), float(high))
        self.counts = counts if self.low > self.high else counts + self._redrawn(low, high)

    def _redrawn(self, low: Tensor, high: Tensor) -> Tensor:
        """The counts so far, in bins that span `low` to `high`."""
        if low == self.low and high == self.high:
            return self.counts
        if self.low == self.high:
            return torch.histc(self.low, BINS, float(low), float(high)) * self.counts.sum()
        slivers = BINS * _SUBDIVISIONS
        starts = torch.linspace(self.low, self.high, slivers + 1, device=low.device)[:-1]
        middles = starts + 0.5 * ((self.high - self.low) / slivers)
        edges = torch.linspace(low, high, BINS + 1, device=low.device)
        bins = (torch.bucketize(middles, edges, right=True) - 1).clamp(0, BINS - 1)
        shares = self.counts.repeat_interleave(_SUBDIVISIONS) / _SUBDIVISIONS
        return torch.bincount(bins, shares, BINS)

    def range(self) -> tuple[Tensor, Tensor]:
        counts = self.counts.cpu()
        below, total = counts.cumsum(0).numpy(), float(counts.sum())
        # For each share that may be cut from an end, the outermost bin that would be kept.
        lefts = below.searchsorted((_LOWER[1:] * total).astype(np.float32), "left")
        rights = below.searchsorted((_UPPER[1:] * total).astype(np.float32), "right") - 1
        rising = rights[::-1].copy()
        first, last, least = 0, BINS - 1, torch.inf
        lower = upper = 0
        while upper < len(rights) and _LOWER[lower] < _UPPER[upper]:
            left, right = (min(max(int(bin), first), last) for bin in (lefts[lower], rights[upper]))
            if (left, right) == (first, last):
                if first == last:
                    break
                upper = len(rights) - int(rising.searchsorted(last))
                continue
            # Move whichever end gives up more bins for the next small share of the values.
            if left - first > last - right:
                lower, kept = lower + 1, (left, last)
            else:
                upper, kept = upper + 1, (first, right)
            error = self._squared_error(counts, *kept)
            if error > least:
                break
            (first, last), least = kept, error
        width = (self.high - self.low) / BINS
        return self.low + width * first, self.low + width * (last + 1)

    def _squared_error(self, counts: Tensor, first: int, last: int) -> float:
        """Of quantizing to the bins `first` to `last`, with values spread evenly in each bin."""
        levels = 2**self.spec.format.bits
        width = (float(self.high) - float(self.low)) / BINS
        step = width * (last - first + 1) / levels
        if step == 0:
            return 0.0
        starts = (torch.arange(BINS) - first) * width
        ends = starts + width
        start_level, end_level = (
            x.div(step, rounding_mode="floor").clamp(0, levels - 1) for x in (starts, ends)
        )
        density, half = counts / width, torch.tensor(step / 2)

        def integral(a: Tensor, b: Tensor) -> Tensor:
            return density * ((b * b * b - a * a * a) / 3)

        head = integral(starts - (start_level + 0.5) * step, half)
        whole = (end_level - start_level - 1) * integral(-half, half)
        tail = integral(-half, ends - (end_level * step + step / 2))
        return float((head + whole + tail).sum())
