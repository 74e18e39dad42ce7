"""A search for each range of a weight."""

import functools
import math

import torch
from torch import Tensor

from qfx.ir.numbers.formats import FLOAT4
from qfx.ir.numbers.spec import Spec
from qfx.observers.base import Observer, by_scale, qparams

_AT_ONCE = 2**18  # This many values stay in the cache through all the trials.
_TRIALS = 6
_NVFP4_FACTORS = [2 ** (step / 8) for step in (-2, -1, 1, 2, 3, 4, 5)]  # FP8 has 8 to an octave.


class Search(Observer):
    """For a constant: narrows each range to where the squared error of quantizing it is least.

    Of anything else it keeps the extremes.
    """

    any_format = True
    ends: Tensor | None

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.register_buffer("ends", None)
        self._constant: Tensor | None = None

    def observe_once(self, constant: Tensor) -> None:
        super().observe_once(constant)
        self._constant = constant  # A pass may yet search with data.
        if self.spec.block_size:  # Each block's would be a quarter as large as 4-bit weights.
            self.low, self.high = self.low.min(), self.high.max()

    def fit(self, constant: Tensor, importance: Tensor | None = None) -> None:
        """Each value's squared error counts by its `importance`."""
        values = by_scale(constant, self.spec)
        rows = values.reshape(-1, values.shape[-1]).split(math.ceil(_AT_ONCE / values.shape[-1]))
        best = functools.partial(best_range, self.spec, global_scale=self.global_scale())
        if importance is None:
            found = [best(part.float(), None) for part in rows]
        else:
            counts = (
                by_scale(importance, self.spec).reshape(-1, values.shape[-1]).split(len(rows[0]))
            )
            found = [best(x.float(), n) for x, n in zip(rows, counts, strict=True)]
        self.ends = torch.cat(found, 1).reshape(2, *values.shape[:-1])

    def range(self) -> tuple[Tensor, Tensor]:
        if self.ends is None and self._constant is not None:
            self.fit(self._constant.to(self.low.device))
        return super().range() if self.ends is None else (self.ends[0], self.ends[1])


@torch.inference_mode()
def best_range(
    spec: Spec, rows: Tensor, importance: Tensor | None, global_scale: float | None = None
) -> Tensor:
    """Each row's low and high end. They move inwards together, and then each on its own."""

    def error(ends: Tensor) -> Tensor:
        scale, zero_point = (
            part[:, None] for part in qparams(spec, ends[0], ends[1], global_scale)
        )
        zero_point = zero_point.float()
        exact = torch.addcdiv(zero_point, rows, scale)
        gaps = spec.format.round(exact).clamp_(spec.qmin, spec.qmax).sub_(exact).square_()
        return (gaps if importance is None else gaps.mul_(importance)).sum(1) * scale[:, 0] ** 2

    whole = torch.stack([rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=0)])
    stride = max(0.5 / (spec.qmax - spec.qmin), 0.004)  # Half a step of the integers.
    best, least = whole, error(whole)
    if spec.dtype == FLOAT4:  # Its steps are uneven, so a wider range may suit a block too.
        for factor in _NVFP4_FACTORS if spec.has_global_scale else (0.5, 2):
            trial = error(ends := whole * factor)
            best, least = ends.where(trial < least, best), trial.minimum(least)
        return best
    for sides in [(1, 1)] if spec.symmetric else [(1, 1), (1, 0), (0, 1)]:
        move, start = whole * whole.new_tensor(sides)[:, None] * stride, best
        for count in range(1, _TRIALS + 1) if all(sides) else (-2, 2):
            trial = error(ends := start - move * count)
            best, least = ends.where(trial < least, best), trial.minimum(least)
    return best
