"""Error-compensated weight rounding: GPTQ's method, for convs too."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

from qfx.ir.edit import operand
from qfx.observers.paired import PAIR_LIMIT, Paired, has_pairs
from qfx.passes import distributed
from qfx.passes.recover.correct_bias import Means
from qfx.passes.recover.layers import Layer, layers
from qfx.passes.running import DataPass, watch

_BLOCK = 128
_LEAST_ROWS, _ROWS_PER_INPUT = 8192, 4
_MOST_ENTRIES = 2**28  # Of the matrices that are gathered in one run of the model: 1 GiB.
_DAMPING = 0.01
_PRIOR = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundWeights(DataPass):
    """conv(x, w, b)  →  conv(x, w′, b′), with `w′` rounded so that the results change least

    Weights are rounded one input at a time, and those not yet rounded move to make up for each
    error, as far as their inputs are correlated with its input. Then the bias is corrected, as by
    `CorrectBias`. A weight that layers share, or that has over 16,384 inputs, gets only that.
    A conv or linear layer whose weight or bias is computed stays as it is.

    Attributes:
        batches, inputs, distributed: The calibration data, as for `qfx.quantize`.
        samples: About how many samples it runs, once for each GiB of correlations.
    """

    samples: int = 128

    needs = ("observed", "calibrated")

    def run(self, graph: GraphModule) -> bool:
        batches = self._data(graph).first(self.samples, graph)
        count = len(list(batches))
        sharded, pending = distributed.is_sharded(self.distributed), layers(graph)
        changed = bool(pending)
        while pending:
            # The last layers go first, so that the others' inputs are still the float model's.
            group = [pending.pop()]
            while pending and sum(map(_entries, [pending[-1], *group])) <= _MOST_ENTRIES:
                group.append(pending.pop())
            means = [Means(layer) for layer in group]
            products = {layer: _Products(layer, count) for layer in group if _entries(layer)}
            watchers: list[Means | _Products] = [*means, *products.values()]
            watch(graph, batches, [(x.layer.input, x.see) for x in watchers])
            del watchers  # Each layer's products can then be freed once they are used.
            for layer, own in zip(group, means, strict=True):
                best = products.pop(layer).best_weight(sharded) if layer in products else None
                weight = layer.grid.fake_quantize(layer.weight) if best is None else best
                own.correct(weight, sharded)
                if best is not None:
                    layer.set_weight(best.to(layer.weight.dtype))
        return changed


def _entries(layer: Layer) -> int:
    """The size of a layer's correlations, or 0 if its weight is to be rounded plainly."""
    entries, weight = layer.groups * layer.weight[0].numel() ** 2, operand(layer.node, 1)
    by_result = (layer.grid.axis or 0) % layer.weight.ndim == 0
    return entries if entries <= _MOST_ENTRIES and len(weight.users) == 1 and by_result else 0


class _Products:
    """The sums of products between the inputs to each of a layer's results.

    A conv's inputs are ordered by place in the window first, so that channels stay neighbours.
    """

    def __init__(self, layer: Layer, batches: int) -> None:
        self.layer, size = layer, layer.weight[0].numel()
        self.sums = torch.zeros(layer.groups, size, size, device=layer.weight.device)
        self.rows, self.quota = 0, math.ceil(max(_LEAST_ROWS, _ROWS_PER_INPUT * size) / batches)
        self.random = torch.Generator().manual_seed(0)

    def see(self, x: Tensor) -> None:
        rows = self._rows(x)
        self.rows += rows.shape[1]
        for start in range(0, rows.shape[2], 4 * _BLOCK):  # Only the lower half is needed.
            end = start + 4 * _BLOCK
            self.sums[:, start:end, :end] += rows[..., start:end].mT @ rows[..., :end]

    def _rows(self, x: Tensor) -> Tensor:
        """Some of the inputs to single results, as (group, row, input)."""
        if self.layer.weight.ndim == 2:
            x = x.reshape(-1, x.shape[-1])
            places: Sequence[int] = x.shape[:1]
        else:
            window = self.layer.window()
            x = x if x.ndim == len(window) + 2 else x[None]
            x = functional.pad(x, [side for axis in reversed(window) for side in [axis[2]] * 2])
            for axis, (size, stride, _, dilation) in enumerate(window, 2):
                x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
            x, places = x.movedim(1, -1), (len(x), *x.shape[2 : len(window) + 2])
        chosen = torch.randperm(math.prod(places), generator=self.random)[: self.quota]
        rows = x[torch.unravel_index(chosen.sort().values, places)].float()
        rows = rows.reshape(len(rows), -1, self.layer.groups, self.layer.weight.shape[1])
        return rows.permute(2, 0, 1, 3).flatten(2)

    def best_weight(self, sharded: bool) -> Tensor | None:
        original, grid, groups = self.layer.weight, self.layer.grid, self.layer.groups
        sums = distributed.summed(self.sums, sharded)
        rows = sum(distributed.gathered(self.rows, sharded))
        diagonal = sums.diagonal(dim1=1, dim2=2)
        spread = diagonal.mean(1, keepdim=True)
        # The fewer rows there are for each input, the less their products can be trusted.
        damping = _DAMPING + _PRIOR * diagonal.shape[1] / max(rows, 1)
        diagonal += (diagonal + spread) / 2 * damping + (spread == 0)
        # Factoring with the inputs reversed gives the feedback without inverting anything.
        factor, failed = torch.linalg.cholesky_ex(sums.flip(1, 2).mT)
        if failed.any():  # The products overflowed.
            return None
        feedback = factor.flip(1, 2)
        feedback /= feedback.diagonal(dim1=1, dim2=2).clone()[:, None]

        scale, zero_point = (part.to(sums.device) for part in grid.over(original.shape))
        zero_point = zero_point.flatten().expand(len(original)).reshape(groups, -1)
        low, high = (grid.qmin - zero_point).float(), (grid.qmax - zero_point).float()
        paired, in_pairs = isinstance(self.layer.observer, Paired), has_pairs(original, grid.axis)
        if paired and not in_pairs:
            low, high = low.clamp(min=-PAIR_LIMIT / 2), high.clamp(max=PAIR_LIMIT / 2)
        weight = original.float().movedim(1, -1)
        exact = (weight / scale).reshape(*low.shape, -1)
        steps = _round(exact, feedback, low, high, paired and in_pairs)
        return (steps.reshape(weight.shape) * scale).movedim(-1, 1).contiguous()


def _round(weight: Tensor, feedback: Tensor, low: Tensor, high: Tensor, in_pairs: bool) -> Tensor:
    """Round (group, result, input) in units of a step. Input j passes `feedback[j, k]` on to k."""
    exact = weight.permute(2, 0, 1).contiguous()
    moved, steps = exact.clone(), torch.empty_like(exact)
    for start in range(0, len(exact), _BLOCK):
        end = min(start + _BLOCK, len(exact))
        if start:
            errors = (exact[:start] - steps[:start]).permute(1, 0, 2)
            moved[start:end] += (feedback[:, :start, start:end].mT @ errors).permute(1, 0, 2)
        for j in range(start, end):
            step = moved[j].round().clamp(low, high)
            if in_pairs and j % 2:
                step = step.clamp(-PAIR_LIMIT - steps[j - 1], PAIR_LIMIT - steps[j - 1])
            steps[j] = step
            moved[j + 1 : end].addcmul_(feedback[:, j, j + 1 : end].T[..., None], exact[j] - step)
    return steps.permute(1, 2, 0)
