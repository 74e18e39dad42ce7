"""SmoothQuant: moving a linear layer's outlier channels from its input into its weights."""

import collections
import dataclasses
import functools

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.annotations import input_points, set_reason
from qfx.ir.edit import add_call, add_constant, operand, value_of
from qfx.ir.origin import name_of
from qfx.ir.reasons import SMOOTHING
from qfx.ir.roles import multiply_adds, role_of
from qfx.ir.shapes import example_shape
from qfx.ir.spec import Spec
from qfx.passes import distributed
from qfx.passes.recover.layers import has_zero_row
from qfx.passes.running import DataPass, watch
from qfx.passes.weights import constant_parameters, set_parameters

aten = torch.ops.aten
Layers = dict[Node, tuple[Tensor, Tensor | None]]
"""Linear layers that read one tensor, each with its weight and bias."""

_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
_LEAST_GAIN = 1.25  # A layer's noise must fall by 1 dB, to be worth two more ops.
_LEAST_SHARE = 0.1  # Of the multiply-adds. Below that, the pass is not worth running the model.
_DEVIATIONS = 4.0  # A channel may reach this far from its mean, even if these samples did not.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmoothQuant(DataPass):
    """linear(x, w, b)    →    linear((x - c) / s, w × s, b + w c)

    `c` centres each channel, and `s` is its spread to some power. Each layer gets the power with
    the least predicted noise from quantizing its input and weights, or stays as it is.
    Layers that read one tensor share `c` and `s`. An input with rows of zeros is not centred.
    Nothing is done if the annotated linear layers have under a tenth of the multiply-adds.

    Attributes:
        batches, inputs, distributed: The calibration data, as for `qfx.quantize`.
        samples: About how many samples it looks at.
    """

    samples: int = 16

    needs = ("annotated",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        readers: dict[Node, Layers] = collections.defaultdict(dict)
        work = {n: multiply_adds(n, example_shape) for n in graph.graph.nodes}
        for node in graph.graph.nodes:
            quantized = role_of(node) == "linear" and len(input_points(node)) == 2
            if quantized and (both := constant_parameters(node)) and both[0].ndim == 2:
                readers[operand(node)][node] = both
        if sum(work[n] for ns in readers.values() for n in ns) < _LEAST_SHARE * sum(work.values()):
            return False
        seen: dict[Node, list[_Channels]] = {x: [] for x in readers}
        batches = self._data(graph).first(self.samples, graph)
        watch(graph, batches, [(x, functools.partial(_Channels.note, seen[x])) for x in seen])
        sharded, changed = distributed.is_sharded(self.distributed), False
        for x, layers in readers.items():
            parts = [part for shard in distributed.gathered(seen[x], sharded) for part in shard]
            channels = functools.reduce(_Channels.merge, parts) if parts else None
            if channels and (found := _best_scales(channels, layers)):
                _rewrite(x, layers, *found)
                changed = True
        return changed


@dataclasses.dataclass(frozen=True)
class _Channels:
    """Each channel's extremes, in all the samples and in every other one, and its moments."""

    lows: Tensor
    highs: Tensor
    sums: Tensor  # Of the values' powers 0, 1 and 2.
    padded: bool  # Whether some row is all zeros.

    @staticmethod
    def note(seen: list["_Channels"], x: Tensor) -> None:
        x = x.float().reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1])
        # A lone sample in each batch belongs to the half in turn.
        skipped = (torch.arange(len(x), device=x.device)[:, None] + len(seen)) % 2 == 1
        lows, highs = (
            torch.stack([reduce(ends, 0), reduce(ends.masked_fill(skipped, never), 0)])
            for reduce, never in ((torch.amin, torch.inf), (torch.amax, -torch.inf))
            for ends in [reduce(x, 1)]
        )
        rows = x.flatten(0, 1)
        sums = [torch.full_like(rows[0], len(rows)), rows.sum(0), rows.square().sum(0)]
        seen.append(_Channels(lows, highs, torch.stack(sums).double(), has_zero_row(rows)))

    def merge(self, other: "_Channels") -> "_Channels":
        lows, highs, sums = (x.to(self.lows.device) for x in (other.lows, other.highs, other.sums))
        padded = self.padded or other.padded
        return _Channels(
            self.lows.minimum(lows), self.highs.maximum(highs), self.sums + sums, padded
        )


def _best_scales(channels: _Channels, layers: Layers) -> tuple[Tensor, Tensor] | None:
    count, total, squares = channels.sums
    if count[0] < 64 or not channels.sums.isfinite().all():
        return None  # Too few rows to tell an outlier channel from chance.
    mean = (total / count).float()
    variance = (squares / count - (total / count) ** 2).clamp(min=0).float()
    weight = torch.cat([own.float().abs() for own, _ in layers.values()])
    columns = weight.square().sum(0)
    activation, weights = (spec for _, spec in input_points(next(iter(layers))))

    def noise(centre: Tensor, scale: Tensor) -> float:
        low, high = ((end - centre) / scale for end in (channels.lows[0], channels.highs[0]))
        of_input = _step(activation, low.min(), high.max()) ** 2 * (columns * scale**2).sum()
        peaks = (weight * scale).amax(1)
        peaks = peaks if weights.axis is not None else peaks.max().expand_as(peaks)
        power = ((variance + (mean - centre) ** 2) / scale**2).sum()
        return float(of_input + (_step(weights, -peaks, peaks) ** 2).sum() * power)

    # The scales come from half of the samples. Ones that fitted all would look better than they
    # are, here and in calibration, and new data would be clipped.
    centre = torch.zeros_like(mean) if channels.padded else mean
    reach = torch.maximum(channels.highs[1] - centre, centre - channels.lows[1])
    reach = reach.maximum(_DEVIATIONS * variance.sqrt())
    # A channel that was nearly silent here may not be on other data.
    floors = torch.stack([reach.median() / 2, reach.quantile(0.9)]).maximum(reach.max() / 2000)
    if not floors.all():
        return None
    candidates = [
        (centre, (reach.maximum(floor) / floor) ** power)
        for floor in floors
        for power in _STRENGTHS
    ]
    noises = [noise(*candidate) for candidate in candidates]
    plain = noise(torch.zeros_like(mean), torch.ones_like(mean))
    return candidates[noises.index(min(noises))] if min(noises) * _LEAST_GAIN < plain else None


def _step(spec: Spec, low: Tensor, high: Tensor) -> Tensor:
    low, high = low.clamp(max=0), high.clamp(min=0)
    width = 2 * torch.maximum(-low, high) if spec.symmetric else high - low
    return width / (spec.qmax - spec.qmin)


def _rewrite(x: Node, layers: Layers, centre: Tensor, scale: Tensor) -> None:
    first, dtype = next(iter(layers)), value_of(x).dtype
    factor = (1 / scale).to(dtype)
    shift = (-centre * factor).to(dtype)
    for op, name, tensor in (aten.mul.Tensor, "factor", factor), (aten.add.Tensor, "shift", shift):
        x = add_call(first, op, x, add_constant(first, f"{name_of(first)}.input_{name}", tensor))
        set_reason(x, SMOOTHING)
    for layer, (weight, bias) in layers.items():
        weight = weight.float() / factor.float()
        bias = (0 if bias is None else bias.float()) - weight @ shift.float()
        layer.update_arg(0, x)
        set_parameters(layer, f"{name_of(layer)}.smoothed", weight.to(dtype), bias.to(dtype))
