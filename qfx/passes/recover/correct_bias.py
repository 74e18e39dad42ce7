"""Bias correction."""

import dataclasses

import torch
from torch import Tensor
from torch.fx import GraphModule

from qfx.ir.analysis.served import may_have_bias
from qfx.ir.numbers.target import Repair
from qfx.ir.state import State
from qfx.passes import distributed
from qfx.passes.recover.layers import Layer, has_zero_row, layers
from qfx.passes.running import DataPass, watch


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorrectBias(DataPass):
    """conv(x, w, b)  →  conv(x, w, b − e), where `e` is the mean error of quantizing `x` and `w`

    Errors from earlier layers are left alone: undoing those at each layer measures worse, and
    diverges where activations are noisy. `e` shrinks by as much as it may be chance. A layer stays
    as it is if its weight or bias is computed, if its input is in float or has rows of zeros, or if
    `RoundWeights` has rounded it, and so corrected it. A repair may ask for one with a float input.
    In a graph that is to fit a checkpoint, no layer gets a bias that it did not have.

    Attributes:
        batches, inputs, distributed: The calibration data, as for `qfx.quantize`.
        samples: About how many samples it runs.
    """

    samples: int = 16

    needs = ("observed", "calibrated")

    def run(self, graph: GraphModule) -> bool:
        batches = self._data(graph).first(self.samples, graph)
        asked = {name for name, x in State(graph).repairs.items() if x is Repair.BIAS}
        means = [
            Means(layer)
            for layer in layers(graph)
            if (not layer.rounded() if layer.input_grid else layer.node.name in asked)
        ]
        watch(graph, batches, [(one.layer.input, one.see) for one in means])
        sharded = distributed.is_sharded(self.distributed)
        for one in means:
            one.correct(one.layer.quantized_weight(), sharded)
        return bool(means)


class Means:
    """For each sample, the mean of what each of a layer's weights is multiplied by."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.padded = layer, False
        self.exact, self.quantized = list[Tensor](), list[Tensor]()

    def see(self, x: Tensor) -> None:
        self.padded |= self.layer.weight.ndim == 2 and x.ndim > 2 and has_zero_row(x)
        self.exact.append(self._of(x.float()))
        grid = self.layer.input_grid
        self.quantized.append(self._of(grid.fake_quantize(x)) if grid else self.exact[-1])

    def _of(self, x: Tensor) -> Tensor:
        window = self.layer.window() if self.layer.weight.ndim > 2 else []
        if not window:
            return x.reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1]).mean(1)
        x = (x if x.ndim == len(window) + 2 else x[None]).movedim(1, -1)
        for axis, options in enumerate(window, 1):
            shares = _shares(x.shape[axis], *options).to(x.device)
            x = (shares @ x.flatten(axis + 1)).unflatten(-1, x.shape[axis + 1 :])
        return x.movedim(-1, 1).flatten(1)

    def correct(self, weight: Tensor, sharded: bool) -> None:
        """Shift the layer's bias, for when `weight` takes the place of its float weight."""

        def results(means: list[Tensor], weight: Tensor) -> Tensor:
            rows = torch.cat(means or [weight.new_empty(0, self.layer.groups * weight[0].numel())])
            weight = weight.float().reshape(self.layer.groups, -1, weight[0].numel())
            return torch.einsum("ngk,gok->ngo", rows.unflatten(1, weight.shape[::2]), weight)

        gaps = results(self.exact, self.layer.weight) - results(self.quantized, weight)
        gaps = gaps.flatten(1).double()
        moments = torch.stack([(gaps**power).sum(0) for power in range(3)])
        count, total, squares = distributed.summed(moments, sharded)
        mean = total / count
        padded = any(distributed.gathered(self.padded, sharded))
        if padded or count[0] < 2 or not (mean.isfinite().all() and may_have_bias(self.layer.node)):
            return
        chance = (squares / count - mean**2).clamp(min=1e-30) / (count - 1)
        # Channels differ in size, so compare each with its own noise, and pool those ratios.
        ratio = (mean.square() / chance).clamp(max=100).mean()
        self.layer.shift_bias(mean * (1 - 1 / ratio).clamp(min=0))


def _shares(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Tensor:
    """(place in the window, input position): the share of the windows in which the two meet."""
    starts = torch.arange(0, size + 2 * padding - dilation * (kernel - 1), stride) - padding
    seen = starts[:, None] + torch.arange(kernel) * dilation
    shares = torch.zeros(kernel, size + 2 * padding, dtype=torch.float32)
    shares.scatter_(1, seen.T + padding, 1.0)
    return shares[:, padding : padding + size] / len(starts)
