"""Choosing a factor for each input channel of some layers, by the noise that it predicts."""

import dataclasses

import torch
from torch import Tensor
from torch.fx import Node

from qfx.ir.numbers.annotations import input_points
from qfx.ir.numbers.spec import Spec
from qfx.observers.base import by_scale
from qfx.passes.recover.layers import has_zero_row

Layers = dict[Node, tuple[Tensor, Tensor | None]]
"""Layers that read one tensor, each with its weight and bias."""
Scales = tuple[Tensor | None, Tensor]
"""What to take from each channel, if anything, and then what to divide it by."""

_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
_LEAST_WEIGHT_GAIN = 1.03  # One op on a small input costs next to nothing.
_LEAST_ROWS, _FLOOR = 64, 0.05
_DEVIATIONS = 4.0  # A channel may reach this far from its mean, even if these samples did not.


@dataclasses.dataclass(frozen=True)
class Channels:
    """Each channel's extremes and moments: first in all the samples, then in half of them."""

    lows: Tensor
    highs: Tensor
    sums: Tensor  # Of the values' powers 0, 1 and 2.
    padded: bool  # Whether zeros must stay zeros: those of some row, or of a conv's border.

    @staticmethod
    def note(seen: list["Channels"], axis: int, x: Tensor) -> None:
        x = x.float().movedim(axis, -1)
        x = x.reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1])
        # A lone sample in each batch belongs to the half in turn.
        # The half is in one piece, since a sample may be several rows of windows.
        halves = 2 * torch.arange(len(x), device=x.device)[:, None] // len(x)
        skipped = (halves + len(seen)) % 2 == 1
        lows, highs = (
            torch.stack([reduce(ends, 0), reduce(ends.masked_fill(skipped, never), 0)])
            for reduce, never in ((torch.amin, torch.inf), (torch.amax, -torch.inf))
            for ends in [reduce(x, 1)]
        )
        each = torch.stack([torch.full_like(x[:, 0], x.shape[1]), x.sum(1), x.square().sum(1)])
        sums = torch.stack([each.sum(1), each.masked_fill(skipped, 0).sum(1)]).double()
        padded = axis != -1 or has_zero_row(x.flatten(0, 1))
        seen.append(Channels(lows, highs, sums, padded))

    def moments(self, index: int) -> tuple[Tensor, Tensor]:
        """The mean and the variance."""
        count, total, squares = self.sums[index]
        mean = total / count
        return mean.float(), (squares / count - mean**2).clamp(min=0).float()

    def merge(self, other: "Channels") -> "Channels":
        lows, highs, sums = (x.to(self.lows.device) for x in (other.lows, other.highs, other.sums))
        padded = self.padded or other.padded
        return Channels(
            self.lows.minimum(lows), self.highs.maximum(highs), self.sums + sums, padded
        )


def for_both(channels: Channels, layers: Layers, least_gain: float) -> Scales | None:
    """For layers whose input and weights are both quantized."""
    if channels.sums[0, 0, 0] < _LEAST_ROWS or not channels.sums.isfinite().all():
        return None  # Too few rows to tell an outlier channel from chance.
    mean, variance = channels.moments(0)
    grouped = [_by_group(own.float().abs(), len(mean)) for own, _ in layers.values()]
    columns = sum(weight.square().sum((1, 3)).flatten() for weight in grouped)
    largest = [(weight.amax(3), weight.shape[3]) for weight in grouped]
    activation, weights = (spec for _, spec in input_points(next(iter(layers))))

    def noise(centre: Tensor, scale: Tensor) -> float:
        low, high = ((end - centre) / scale for end in (channels.lows[0], channels.highs[0]))
        total = _step(activation, low.min(), high.max()) ** 2 * (columns * scale**2).sum()
        powers = (variance + (mean - centre) ** 2) / scale**2
        for weight, window in largest:
            peaks = (weight * scale.view(len(weight), 1, -1)).amax(2)
            peaks = peaks if weights.axis is not None else peaks.max().expand_as(peaks)
            steps = _step(weights, -peaks, peaks).square().sum(1)
            total = total + window * (steps * powers.view(len(weight), -1).sum(1)).sum()
        return float(total)

    # The centre and each candidate come from half of the samples. Ones that fitted all would look
    # better than they are, here and in calibration, and new data would be clipped.
    half_mean, half_variance = channels.moments(1)
    centre = torch.zeros_like(mean) if channels.padded else half_mean
    reach = torch.maximum(channels.highs[1] - centre, centre - channels.lows[1])
    reach = reach.maximum(_DEVIATIONS * half_variance.sqrt())
    # A channel that was nearly silent here may not be on other data.
    floors = torch.stack([reach.median() / 2, reach.quantile(0.9)]).maximum(reach.max() / 2000)
    if not floors.all():
        return None
    candidates = ((reach.maximum(x) / x) ** power for x in floors for power in _STRENGTHS)
    best = min(candidates, key=lambda scale: noise(centre, scale))
    gains = noise(centre, best) * least_gain < noise(torch.zeros_like(mean), torch.ones_like(mean))
    return (None if channels.padded else centre, best) if gains else None


def _by_group(weight: Tensor, channels: int) -> Tensor:
    """(group, result, input channel, place in the window)"""
    groups = channels // weight.shape[1]
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _step(spec: Spec, low: Tensor, high: Tensor) -> Tensor:
    low, high = low.clamp(max=0), high.clamp(min=0)
    width = 2 * torch.maximum(-low, high) if spec.symmetric else high - low
    return width / (spec.qmax - spec.qmin)


def for_weights(channels: Channels, layers: Layers) -> Scales | None:
    """The noise is about Σ (w s)² × Σ (x / s)², which is least at s = √(|x| / |w|).

    Rounding makes up for much of a large input's error anyway, so `x` counts for half of that,
    unless it is in FP4 itself.
    """
    count, _, squares = channels.sums[0]
    power = (squares / count).float()
    if count[0] < _LEAST_ROWS or not (power.isfinite().all() and power.median() > 0):
        power = torch.ones_like(power)
    power = power / power.median() + _FLOOR
    columns = sum(weight.float().square().sum(0) for weight, _ in layers.values())
    assert isinstance(columns, Tensor)
    exponent = 0.25 if len(input_points(next(iter(layers)))) == 2 else 0.125
    scale = power**exponent / (columns / columns.mean() + _FLOOR).pow(0.25)

    def noise(scale: Tensor) -> float:
        total = 0.0
        for layer, (weight, _) in layers.items():
            spec = input_points(layer)[-1][1]
            values, inputs = (
                by_scale(weight * scale, spec),
                by_scale((power / scale**2)[None], spec),
            )
            steps = _step(spec, values.amin(-1), values.amax(-1)) ** 2
            total += float((steps * inputs.sum(-1)).sum())
        return total

    return (None, scale) if noise(scale) * _LEAST_WEIGHT_GAIN < noise(scale**0) else None
