"""Telling an engine's fault from its rounding.

An engine rounds a few ties the other way, and in a deep graph that grows until every value is
rounded anew. So its results are held against the graph's own, with its rounding left to chance.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from qfx.ir import qdq

_CLOSE = 10 ** (-30 / 20)  # Within 30 dB a fault is no larger than int8's own noise.
_NEGLIGIBLE = 1e-6  # What float arithmetic leaves of a value that should be 0.
_MARGIN = 2
_TRIALS = 32  # A result of one number needs this many. Most need one, or none.


def unexplained_sqnr(
    part: GraphModule, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> float | None:
    """An output's dB against the graph's, if it is further off than rounding can explain."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected = part(*inputs)
        errors = list(map(_error, expected, outputs))
        sizes = [_error(x, torch.zeros_like(x)) for x in expected]
        off = [i for i, error in enumerate(errors) if error > max(_CLOSE * sizes[i], _NEGLIGIBLE)]
        for trial in range(_TRIALS):
            if not off:
                break
            moved = _Dithered(part, trial).run(*inputs)
            off = [i for i in off if errors[i] > _MARGIN * _error(expected[i], moved[i])]
    return 20 * float(torch.tensor(sizes[off[0]] / errors[off[0]]).log10()) if off else None


def _error(expected: Tensor, actual: Tensor) -> float:
    """The root mean square difference. A value that a mask or an overflow made has none."""
    expected, actual = expected.double(), actual.double()
    gaps = (expected - actual).nan_to_num(torch.inf).where(expected.abs() < 1e30, 0)
    return float(gaps.norm()) / max(gaps.numel(), 1) ** 0.5


class _Dithered(Interpreter):
    """Adds up to half a step of noise before each Q.

    All trials but the first also move floats by their last bit, which takes longer.
    """

    def __init__(self, graph: GraphModule, trial: int) -> None:
        super().__init__(graph)
        self.trial, self.generator = trial, torch.Generator().manual_seed(trial)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in qdq.QUANTIZE:
            x = args[0]
            step = torch.as_tensor(args[1], dtype=torch.float32, device=x.device)
            if target is qdq.Q_PER_CHANNEL:
                step = step.reshape(-1, *[1] * (x.ndim - 1 - args[3] % x.ndim))
            return target(self._noise(x).sub_(0.5).mul_(step).add_(x), *args[1:], **kwargs)
        value = target(*args, **kwargs)
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if self.trial and is_float and target not in qdq.DEQUANTIZE:
            return value.where(self._noise(value) < 0.5, value.nextafter(value.new_zeros(())))
        return value

    def _noise(self, like: Tensor) -> Tensor:
        noise = torch.rand(like.shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return noise.to(like.device)
