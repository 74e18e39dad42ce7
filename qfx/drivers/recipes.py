"""The passes behind each verb."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch.fx import GraphModule

from qfx import passes
from qfx.data.batches import Batches
from qfx.drivers.quality import Repairs, checked
from qfx.drivers.read_only import ReadOnly, Written
from qfx.drivers.writing import with_own_text
from qfx.errors import Error
from qfx.ir.module import Module
from qfx.ir.numbers.target import Repair
from qfx.ir.state import State
from qfx.ir.weights import own, shared_copy, storages_of
from qfx.passes import Pass
from qfx.passes.distributed import is_sharded
from qfx.passes.pipeline import Step, apply
from qfx.passes.quantize.annotate import Exclude, patterns_of
from qfx.passes.quantize.held_out import HeldOut
from qfx.passes.quantize.overrides import Overrides, resolved
from qfx.passes.quantize.widen import Widen
from qfx.passes.recover.quotient import settle
from qfx.passes.rewrite.sequences import rewrites
from qfx.targets import Target

Annotator = Callable[[Exclude], Pass]
"""In place of a target: from what to exclude, to the pass that rewrites and annotates a graph."""
Edit = Callable[[list[Step]], Iterable[Step]]
_HINT = "Write, for example, `passes=lambda steps: [MyPass(), *steps]`."


def annotation(target: Target, exclude: Exclude, overrides: Overrides | None = None) -> list[Pass]:
    patterns = patterns_of(exclude)
    annotate = passes.Annotate(target, exclude=patterns, overrides=overrides)
    if not target.rules.every_op:
        return [annotate]
    patterns += tuple(overrides or ())  # Each of them is None, or `Annotate` refuses it.
    rewrite = passes.RewriteForNpu(target, exclude=patterns)
    return [rewrite, annotate, passes.AnnotateForNpu(exclude=patterns)]


def preparation(
    target: Target | Annotator, exclude: Exclude, overrides: Overrides | None = None
) -> list[Pass]:
    if isinstance(target, Target):
        first = [*rewrites(target), *annotation(target, exclude, overrides)]
    elif any((given := resolved(overrides)).values()):
        raise Error("A quantizer chooses its own specs. Give it those that `overrides` has.")
    else:
        first = [target((*patterns_of(exclude), *given))]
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
    overrides: Overrides | None = None
    longer: Batches | None = None  # For `RoundWeights`: the data, with text that the model wrote.

    def __post_init__(self) -> None:
        if self.effort not in (0, 1, 2):
            raise Error(f"`effort` must be 0, 1 or 2, not {self.effort!r}.")
        is_pass = isinstance(self.edit, Pass | passes.Pipeline | type)
        if self.edit is not None and (is_pass or not callable(self.edit)):
            raise Error(
                f"`passes` is a function of a list of passes, not {self.edit!r:.80}. {_HINT}"
            )

    def run(self, graph: Module, batches: Batches, exclude: Exclude) -> Module:
        """A new graph with its own weights. Those of `graph` are the model's, and only read."""
        target = self.target
        if not (self.effort and isinstance(target, Target) and target.flow != "reference"):
            return self.unchecked(graph, batches, exclude)
        writes = self.effort == 2 and target.weight.format.packed and not self.longer
        if writes and (longer := with_own_text(graph, batches)):
            return dataclasses.replace(self, longer=longer).run(graph, batches, exclude)
        last: list[Step] = []

        def prepare(repairs: Repairs) -> tuple[Module, HeldOut]:
            steps, held_out = self._steps(batches, exclude), HeldOut()
            ends = (i for i, step in enumerate(steps) if isinstance(step, passes.InsertQDQ))
            first, last[:] = steps[: (end := next(ends, len(steps)))], steps[end:]
            corrects = any(isinstance(step, passes.CorrectBias) for step in first)
            if Repair.BIAS in repairs.values() and not corrects:
                first.append(passes.CorrectBias(batches, distributed=self.distributed))
            prepared = _applied(first, graph, repairs=repairs, held_out=held_out)
            held_out.calls = held_out.calls or list(batches.first(1, graph))
            return prepared, held_out

        # A user's passes may mean to change what the graph computes.
        prepared = checked(None if self.edit else graph, prepare, is_sharded(self.distributed))
        return _finished(last, prepared, graph)

    def unchecked(
        self, graph: Module, batches: Batches, exclude: Exclude, wider: Sequence[str] = ()
    ) -> Module:
        return _finished([], _applied(self._steps(batches, exclude, wider), graph), graph)

    def _steps(self, batches: Batches, exclude: Exclude, wider: Sequence[str] = ()) -> list[Step]:
        usual: list[Step] = []
        for step in self._usual(batches, exclude):
            widens = wider and isinstance(step, passes.Annotate)
            usual += [step, Widen(tuple(wider))] if widens else [step]
        edited = usual if self.edit is None else self.edit(usual)
        if isinstance(edited, str) or not isinstance(edited, Iterable):
            raise Error(f"`passes` must return the passes to run, not {edited!r:.80}. {_HINT}")
        edited = list(edited)
        # A pass that is put first may need a canonical graph, as those after it do.
        early = edited[: edited.index(usual[0])] if usual[0] in edited else []
        needs = any("canonical" in getattr(step, "needs", ()) for step in early)
        return [passes.Canonicalize(), *edited] if needs else edited

    def _usual(self, batches: Batches, exclude: Exclude) -> Iterator[Pass]:
        target, overrides = self.target, resolved(self.overrides)
        if not isinstance(target, Target):  # Its observers and its float ops are its own choice.
            yield from preparation(target, exclude, overrides)
            yield from self._finish(batches, self.effort, calibrates=True)
            return
        targets = [target, *filter(None, overrides.values())]
        calibrates, effort = any(x.calibrated for x in targets), self._effort(targets)
        yield from rewrites(target, equalize=effort > 0 and target.weight.axis is None)
        yield from annotation(target, exclude, overrides)
        if effort and target.flow == "usual":  # On an NPU its factors would stay in float.
            samples = passes.SmoothQuant.samples // (1 if calibrates else 2)  # No extremes needed.
            yield passes.SmoothQuant(batches, distributed=self.distributed, samples=samples)
        yield passes.ShareObservers()
        yield passes.InsertObservers()
        if effort and calibrates:
            yield passes.ClipRanges()
        yield from self._finish(batches, effort, calibrates)

    def _effort(self, targets: Sequence[Target]) -> int:
        """The effort that is worth spending.

        1. The reference flow recovers nothing, as PyTorch's does not.
        2. If the weights are most of the error, only rounding them with care helps, which is 2.
        3. Dynamic int8 has no ranges to improve, and weights that are good as they are.
        """
        if not self.effort or targets[0].flow == "reference":
            return 0
        if any(map(_needs_rounding, targets)):
            return 2
        return self.effort if any(x.calibrated for x in targets) else 0

    def _finish(self, batches: Batches, effort: int, calibrates: bool) -> Iterator[Pass]:
        shards, few = self.distributed, passes.CorrectBias.samples
        if calibrates:
            yield passes.Calibrate(batches, distributed=shards)
        if effort == 1:
            yield passes.RoundWeights(batches, distributed=shards, samples=few, depth=2)
            yield passes.CorrectBias(batches, distributed=shards)
        elif effort == 2 and self.longer:
            yield passes.RoundWeights(self.longer, distributed=shards, samples=2**10, room=2**32)
        elif effort == 2:
            yield passes.RoundWeights(batches, distributed=shards)
        yield from conversion(self.fold_weights)


def _applied(
    steps: Sequence[Step],
    graph: Module,
    repairs: Repairs | None = None,
    held_out: HeldOut | None = None,
) -> Module:
    """A copy that shares the graph's weights, unless one of the user's steps writes to them."""

    def applied(draft: Module) -> Module:
        state = State(draft)
        state.settles, state.repairs, state.held_out = True, repairs or {}, held_out
        return _in_place(steps, draft, graph)

    try:
        return applied(shared_copy(graph, floats=True))
    except Written:
        return applied(copy.deepcopy(graph))


def _finished(steps: Sequence[Step], draft: Module, graph: Module) -> Module:
    """A user's step after the conversion gets the graph's own weights."""
    ours = list(itertools.takewhile(lambda step: isinstance(step, passes.InsertQDQ), steps))
    settle(draft := _in_place(ours, draft, graph) if ours else draft)
    state = State(draft)
    state.settles, state.repairs, state.held_out = False, {}, None
    own(draft, storages_of(graph))
    return apply(steps[len(ours) :], draft, in_place=True) if steps[len(ours) :] else draft


def _in_place(steps: Sequence[Step], draft: Module, graph: Module) -> Module:
    def read_only(edited: GraphModule) -> ReadOnly:
        settle(edited)
        return ReadOnly(storages_of(graph))

    return passes.Pipeline(steps).in_place(draft, read_only).graph_module


def _needs_rounding(target: Target) -> bool:
    """Whether the weights are all or most of the error, which only their rounding can lessen."""
    return target.activation is None or target.weight.format.packed
