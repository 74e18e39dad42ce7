"""GPTQ's method for one layer: each rounding error is passed on to the weights not yet rounded."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.grid import Grid
from qfx.observers.paired import PAIR_LIMIT, Paired, has_pairs
from qfx.observers.search import Search
from qfx.passes import distributed
from qfx.passes.recover.drift import Drift
from qfx.passes.recover.layers import Layer

_BLOCK, _STRIP = 32, 256
_LEAST_ROWS, _ROWS_PER_INPUT = 8192, 4
_AT_ONCE = 4096  # Rows in one product.
_MOST_VALUES = 2**23  # Of a weight that are rounded together, which takes six copies of them.
_INPUTS_PER_ROW = 16  # With fewer rows than this allows, the data is an example and no more.
_DAMPING = 0.01
_PRIOR, _PRIOR_IN_4_BITS, _PRIOR_OF_DRIFT = 0.3, 1.0, 4.0


def rounds_in_pairs(layer: Layer) -> bool:
    return isinstance(layer.observer, Paired) and has_pairs(layer.weight, layer.observer.spec.axis)


def _rows(layer: Layer, x: Tensor, count: int, random: torch.Generator) -> Tensor:
    """Some of the inputs to single results, as (group, row, input).

    A conv's inputs are ordered by place in the window first, so that channels stay neighbours.
    """
    if layer.weight.ndim == 2:
        x = x.reshape(-1, x.shape[-1])
        places: Sequence[int] = x.shape[:1]
    else:
        window = layer.window()
        x = x if x.ndim == len(window) + 2 else x[None]
        x = functional.pad(x, [side for axis in reversed(window) for side in [axis[2]] * 2])
        for axis, (size, stride, _, dilation) in enumerate(window, 2):
            x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        x, places = x.movedim(1, -1), (len(x), *x.shape[2 : len(window) + 2])
    if (total := math.prod(places)) > count:
        chosen = torch.randperm(total, generator=random)[:count]
        x = x[torch.unravel_index(chosen.sort().values, places)]
    rows = x.float().reshape(
        min(total, count), layer.weight.shape[2:].numel(), layer.groups, layer.weight.shape[1]
    )
    return rows.permute(2, 0, 1, 3).flatten(2)


def _some_rows(layer: Layer, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
    size, random = layer.weight.shape[1:].numel(), torch.Generator().manual_seed(0)
    quota = math.ceil(max(_LEAST_ROWS, _ROWS_PER_INPUT * size) / max(len(inputs), 1))
    for first in range(0, len(inputs), together := math.ceil(_AT_ONCE / quota)):
        yield torch.cat(
            [_rows(layer, x, quota, random) for x in inputs[first : first + together]], 1
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Feedback:
    """How a layer's rounding errors are passed on.

    Attributes:
        order: The inputs, in the order that they are rounded. The other two are in that order.
        shares: (group, j, k): how much of the error at input j is added to input k.
        costs: (group, j): the squared error in the results that is left of one at input j.
    """

    order: Tensor
    shares: Tensor
    costs: Tensor

    @staticmethod
    def of(
        layer: Layer, inputs: Sequence[Tensor], sharded: bool, drift: Drift | None = None
    ) -> "Feedback | None":
        """With a `drift`, it takes all the rows, and has that find its corrections."""
        size, count = layer.weight.shape[1:].numel(), 0
        sums = torch.zeros(layer.groups, size, size, device=layer.weight.device)
        for rows in drift.rows(inputs, _AT_ONCE) if drift else _some_rows(layer, inputs):
            count += rows.shape[1]
            for start in range(0, size, _STRIP):  # The other half is the same.
                end = start + _STRIP
                sums[:, start:end, :end].baddbmm_(rows[..., start:end].mT, rows[..., :end])
        sums = sums.tril_().add_(sums.tril(-1).mT)
        sums, count = distributed.summed(sums, sharded), sum(distributed.gathered(count, sharded))
        if count * _INPUTS_PER_ROW < size:
            return None
        diagonal = sums.diagonal(dim1=1, dim2=2)
        typical = diagonal.median(1, keepdim=True).values.maximum(diagonal.mean(1, True) / 1000)

        def damping(prior: float) -> Tensor:
            """The fewer rows there are for each input, the less their products can be trusted."""
            return (diagonal + typical) / 2 * (_DAMPING + prior * size / count) + (typical == 0)

        if drift:
            drift.solve(sums[0].diagonal_scatter((diagonal + damping(_PRIOR_OF_DRIFT))[0]), sharded)
        narrow = layer.weight.ndim == 2 and layer.observer.spec.format.packed
        diagonal += damping(_PRIOR_IN_4_BITS if narrow else _PRIOR)
        width = 2 if rounds_in_pairs(layer) else 1  # The two of a pair must stay together.
        first = diagonal.sum(0).view(-1, width).sum(1).argsort(descending=True, stable=True)
        order = (first[:, None] * width + torch.arange(width, device=first.device)).flatten()
        # Factoring with the inputs reversed gives the feedback without inverting anything.
        sums = sums[:, order.flip(0)[:, None], order.flip(0)]
        factor, failed = torch.linalg.cholesky_ex(sums)
        del sums
        factor = factor.flip(1, 2)
        ends = factor.diagonal(dim1=1, dim2=2).clone()
        # A failure means that the products overflowed.
        return None if failed.any() else Feedback(order, factor.div_(ends[:, None]), ends.square())

    def rounded(self, layer: Layer, weight: Tensor) -> Compressed:
        """`weight` is the layer's, perhaps corrected."""
        if isinstance(layer.observer, Search):
            layer.observer.fit(weight, self._as_weight(self.costs.T[..., None], weight))
        grid = layer.observer.grid()
        paired, in_pairs = isinstance(layer.observer, Paired), rounds_in_pairs(layer)
        reach = PAIR_LIMIT // 2 if paired and not in_pairs else math.inf
        bounds = max(grid.qmin, -reach), min(grid.qmax, reach)
        values = torch.empty(weight.shape, dtype=grid.format.storage, device=weight.device)
        apart = layer.groups == 1 and not (grid.block and grid.axis == 0)
        for rows, own in grid.in_rows(weight, _MOST_VALUES if apart else weight.numel()):
            some = weight[rows]
            exact, scale, zero = (self._by_input(x, some) for x in (some, *own.over(some.shape)))
            values[rows] = self._as_weight(
                self._round(exact, scale, zero, bounds, grid, in_pairs), some
            )
        return Compressed(grid.format.pack(values), weight.shape, grid)

    def _by_input(self, x: Tensor, weight: Tensor) -> Tensor:
        """From the weight's shape to (input, group, result)."""
        x, groups = x.to(weight.device, torch.float32), len(self.costs)
        if not x.ndim or x[0].numel() == 1:
            each = x.flatten().expand(len(weight)).reshape(groups, -1)
            return each.expand(len(self.order), -1, -1)
        rows = x.movedim(1, -1).reshape(groups, len(weight) // groups, -1)
        return rows.permute(2, 0, 1).contiguous()[self.order]

    def _as_weight(self, x: Tensor, weight: Tensor) -> Tensor:
        rows = x[self.order.argsort()].permute(1, 2, 0)
        rows = rows.expand(-1, len(weight) // len(self.costs), -1)
        return rows.reshape(len(weight), *weight.shape[2:], weight.shape[1]).movedim(-1, 1)

    @torch.inference_mode()  # A quarter of the time of these small ops is bookkeeping.
    def _round(
        self,
        exact: Tensor,
        scale: Tensor,
        zero_point: Tensor,
        bounds: tuple[float, float],
        grid: Grid,
        in_pairs: bool,
    ) -> Tensor:
        """The quantized values. Each tensor is (input, group, result)."""
        moved, errors, values = exact.clone(), torch.empty_like(exact), torch.empty_like(exact)
        for start in range(0, len(exact), _BLOCK):
            end = min(start + _BLOCK, len(exact))
            passed_on = self.shares[:, :start, start:end].mT @ errors[:start].transpose(0, 1)
            moved[start:end] += passed_on.transpose(0, 1)
            shares = self.shares[:, start:end, start:end].permute(1, 2, 0)[..., None]
            rows = (
                x[start:end].unbind() for x in (exact, moved, scale, zero_point, errors, values)
            )
            for j, (wanted, now, step, zero, error, value) in enumerate(zip(*rows, strict=True)):
                torch.add(grid.format.round(now / step), zero, out=value).clamp_(*bounds)
                if in_pairs and j % 2:
                    other = values[start + j - 1]
                    value.clamp_(-PAIR_LIMIT - other, PAIR_LIMIT - other)
                torch.addcmul(wanted, zero - value, step, out=error)
                moved[start + j + 1 : end].addcmul_(shares[j, j + 1 :], error)
        return values
