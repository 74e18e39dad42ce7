"""The passes behind each verb."""

import dataclasses

from qfx import passes
from qfx.data.batches import Batches
from qfx.errors import Error
from qfx.passes import Pass
from qfx.passes.quantize.annotate import Exclude, patterns_of
from qfx.passes.rewrite.sequences import rewrites
from qfx.targets import Target


def annotation(target: Target, exclude: Exclude) -> list[Pass]:
    patterns = patterns_of(exclude)
    annotate = passes.Annotate(target, exclude=patterns)
    if not target.whole_graph:
        return [annotate]
    rewrite = passes.RewriteForNpu(target, exclude=patterns)
    return [rewrite, annotate, passes.AnnotateForNpu(exclude=patterns)]


def preparation(target: Target, exclude: Exclude) -> list[Pass]:
    annotate = annotation(target, exclude)
    return [*rewrites(target), *annotate, passes.ShareObservers(), passes.InsertObservers()]


def conversion(fold_weights: bool) -> list[Pass]:
    return [passes.InsertQDQ(fold_weights=fold_weights)]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that `quantize` does after capture. docs/accuracy.md has the measurements behind it."""

    target: Target
    effort: int
    fold_weights: bool
    distributed: bool | None

    def __post_init__(self) -> None:
        if self.effort not in (0, 1, 2):
            raise Error(f"`effort` must be 0, 1 or 2, not {self.effort!r}.")

    def steps(self, batches: Batches, exclude: Exclude) -> list[Pass]:
        target, shards = self.target, self.distributed
        if target.activation.dynamic:  # The batches give shapes, and nothing more.
            return [*preparation(target, exclude), *conversion(self.fold_weights)]
        effort = 0 if target.fx_exact else self.effort
        smooths = effort and not target.whole_graph  # Its factors would stay in float.
        recovery: list[Pass] = [
            passes.CorrectBias(batches, distributed=shards),
            passes.RoundWeights(batches, distributed=shards),
        ]
        return [
            *rewrites(target, equalize=effort > 0 and target.weight.axis is None),
            *annotation(target, exclude),
            *([passes.SmoothQuant(batches, distributed=shards)] if smooths else []),
            passes.ShareObservers(),
            passes.InsertObservers(),
            *([passes.ClipRanges()] if effort else []),
            passes.Calibrate(batches, distributed=shards),
            *([recovery[effort - 1]] if effort else []),
            *conversion(self.fold_weights),
        ]
