"""The passes behind each verb."""

import dataclasses
from collections.abc import Callable, Iterable

from qfx import passes
from qfx.data.batches import Batches
from qfx.errors import Error
from qfx.passes import Pass
from qfx.passes.pipeline import Step
from qfx.passes.quantize.annotate import Exclude, patterns_of
from qfx.passes.rewrite.sequences import rewrites
from qfx.targets import Target

Annotator = Callable[[Exclude], Pass]
"""In place of a target: from what to exclude, to the pass that rewrites and annotates a graph."""
Edit = Callable[[list[Step]], Iterable[Step]]
_HINT = "Write, for example, `passes=lambda steps: [MyPass(), *steps]`."


def annotation(target: Target, exclude: Exclude) -> list[Pass]:
    patterns = patterns_of(exclude)
    annotate = passes.Annotate(target, exclude=patterns)
    if not target.whole_graph:
        return [annotate]
    rewrite = passes.RewriteForNpu(target, exclude=patterns)
    return [rewrite, annotate, passes.AnnotateForNpu(exclude=patterns)]


def preparation(target: Target | Annotator, exclude: Exclude) -> list[Pass]:
    first = (
        [*rewrites(target), *annotation(target, exclude)]
        if isinstance(target, Target)
        else [target(exclude)]
    )
    return [*first, passes.ShareObservers(), passes.InsertObservers()]


def conversion(fold_weights: bool) -> list[Pass]:
    return [passes.InsertQDQ(fold_weights=fold_weights)]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that `quantize` does after capture. docs/accuracy.md has the measurements behind it."""

    target: Target | Annotator
    effort: int
    fold_weights: bool
    distributed: bool | None
    edit: Edit | None = None

    def __post_init__(self) -> None:
        if self.effort not in (0, 1, 2):
            raise Error(f"`effort` must be 0, 1 or 2, not {self.effort!r}.")
        is_pass = isinstance(self.edit, Pass | passes.Pipeline | type)
        if self.edit is not None and (is_pass or not callable(self.edit)):
            raise Error(
                f"`passes` is a function of a list of passes, not {self.edit!r:.80}. {_HINT}"
            )

    def steps(self, batches: Batches, exclude: Exclude) -> list[Step]:
        usual: list[Step] = [*self._usual(batches, exclude)]
        edited = usual if self.edit is None else self.edit(usual)
        if isinstance(edited, str) or not isinstance(edited, Iterable):
            raise Error(f"`passes` must return the passes to run, not {edited!r:.80}. {_HINT}")
        return list(edited)

    def _usual(self, batches: Batches, exclude: Exclude) -> list[Pass]:
        target, shards = self.target, self.distributed
        if not isinstance(target, Target):  # Its observers and its float ops are its own choice.
            return [*preparation(target, exclude), *self._finish(batches, self.effort)]
        if target.activation.dynamic:  # The batches give shapes, and nothing more.
            return [*preparation(target, exclude), *conversion(self.fold_weights)]
        effort = 0 if target.fx_exact else self.effort
        smooths = effort and not target.whole_graph  # Its factors would stay in float.
        return [
            *rewrites(target, equalize=effort > 0 and target.weight.axis is None),
            *annotation(target, exclude),
            *([passes.SmoothQuant(batches, distributed=shards)] if smooths else []),
            passes.ShareObservers(),
            passes.InsertObservers(),
            *([passes.ClipRanges()] if effort else []),
            *self._finish(batches, effort),
        ]

    def _finish(self, batches: Batches, effort: int) -> list[Pass]:
        recovery: list[Pass] = [
            passes.CorrectBias(batches, distributed=self.distributed),
            passes.RoundWeights(batches, distributed=self.distributed),
        ]
        return [
            passes.Calibrate(batches, distributed=self.distributed),
            *([recovery[effort - 1]] if effort else []),
            *conversion(self.fold_weights),
        ]
