"""Running two models on the same data, and measuring how far their outputs differ."""

import math
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor, nn

from qfx.capturing.eval_mode import evaluating
from qfx.data.batches import Batches, blaming
from qfx.data.calls import Call

DIFFERENT_SHAPES = "The two models' outputs differ in shape. Pass a model and its copy."


def in_pieces(x: Tensor) -> Iterator[Tensor]:
    """Along the last axis, in float64. On a CPU, each is small enough to stay in its cache."""
    most = 2**16 if x.is_cpu else 2**26
    return map(Tensor.double, x.split(max(most // max(x.shape[:-1].numel(), 1), 64), -1))


class Noise:
    """The running sums of squares of a signal and its error, which give the SQNR."""

    def __init__(self) -> None:
        self.signal = self.error = 0.0

    def add(self, expected: Sequence[object], actual: Sequence[object]) -> "Noise":
        """Take in the float tensors among two models' outputs."""
        for a, b in zip(expected, actual, strict=True):
            if isinstance(a, Tensor) and a.is_floating_point():
                assert isinstance(b, Tensor)
                pair = torch.broadcast_tensors(a, b.to(a.device))
                for a, b in zip(*(in_pieces(x.flatten()) for x in pair), strict=True):
                    same = (a == b) | (a.isnan() & b.isnan())  # Such as a mask's infinities.
                    self.signal += float(a.nan_to_num(0, 0, 0).square().sum())
                    self.error += float((a - b).masked_fill(same, 0).square().sum())
        return self

    @property
    def sqnr(self) -> float:
        """In dB: infinite where there is no error, and minus infinite where it is not finite."""
        if self.error == 0:
            return math.inf
        usable = self.signal > 0 and math.isfinite(self.error)
        return 10 * math.log10(self.signal / self.error) if usable else -math.inf


def paired_results(
    model: nn.Module | None, other: nn.Module, batches: Batches
) -> Generator[tuple[Call, object, object], None, None]:
    """Yield each call, `model`'s result (None without one) and `other`'s.

    Both are in eval mode, without gradients, until the loop over this ends.
    """
    with evaluating(nn.ModuleList([other] if model is None else [model, other])):
        for index, call in enumerate(batches):
            with blaming(f"{batches.purpose.title()} batch {index}"):
                expected = None if model is None else call.map(torch.clone)(model)
                actual = call.map(torch.clone)(other)
            yield call, expected, actual
