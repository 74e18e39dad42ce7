"""Choosing among the forms of a program by timing them on this machine."""

import functools
import hashlib
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from torch import Tensor
from torch.fx import GraphModule

from qfx.engines import forking
from qfx.engines.base import Engine
from qfx.engines.cache import cached
from qfx.engines.timing import LEAST_GAIN, interleaved
from qfx.engines.verify import is_constant, unexplained_sqnr
from qfx.engines.wrappers import Program
from qfx.errors import EngineFailure, muted, progress
from qfx.formats.atomic import PathLike

_ROUNDS, _SECONDS = 7, 0.04
E = TypeVar("E", bound="Tunable")


class Tunable(Protocol):
    def program(self, part: GraphModule) -> Program: ...

    def trial(self, part: GraphModule) -> Program:
        """A program that is not checked, and of which nothing is kept on disk."""

    def cache_entry(self, part: GraphModule) -> tuple[PathLike, str] | None:
        """The folder and the key under which the choice is kept."""


class Tuned(Generic[E]):
    """The first call times each change against the best so far. One stays if it is right too.

    Args:
        changes: Those of the engine's options to try, by name. Its argument says whether they
            must round no more than the engine does, since a warm-up cannot show what that costs.
    """

    def __init__(
        self,
        part: GraphModule,
        engine: E,
        changes: Callable[[bool], Mapping[str, Callable[[E], E]]],
    ) -> None:
        self._part, self._first, self._changes, self._due = part, engine, changes, True
        self._use(engine)

    def _use(self, engine: E) -> None:
        self.engine, self.current = engine, engine.program(self._part)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._due:
            with forking.compiling:
                if self._due:
                    self._use(self._fastest(inputs))
                self._due = False
        try:
            return self.current(*inputs)
        except EngineFailure:
            if self.engine is self._first:
                raise
        self._use(self._first)
        return self.current(*inputs)

    def _fastest(self, inputs: Sequence[Tensor]) -> E:
        changes = self._changes(all(map(is_constant, inputs)))
        search = functools.partial(self._search, changes, inputs)
        if entry := self._first.cache_entry(self._part):
            tried = hashlib.sha256(repr([entry[1], *changes]).encode()).hexdigest()
            names = cached(entry[0], f"{tried}.tuned", search, json.loads)
        else:
            names = search()[0]
        return functools.reduce(lambda form, name: changes[name](form), names, self._first)

    @muted()
    def _search(
        self, changes: Mapping[str, Callable[[E], E]], inputs: Sequence[Tensor]
    ) -> tuple[list[str], bytes]:
        def started(form: E) -> Callable[[], Sequence[Tensor]] | None:
            try:
                (call := functools.partial(form.trial(self._part), *inputs))()
            except EngineFailure:
                return None
            return call

        form, best, kept = self._first, started(self._first) if changes else None, list[str]()
        for name, change in changes.items():
            progress.info("Timing %s", name)
            other = started(change(form))
            faster = other and (best is None or _is_faster(other, best))
            if faster and other and unexplained_sqnr(self._part, inputs, other()) is None:
                form, best, kept = change(form), other, [*kept, name]
        return kept, json.dumps(kept).encode()


def engine_of(program: Program, engine: Engine) -> Engine:
    """The form that tuning has chosen for one of an engine's programs."""
    return program.engine if isinstance(program, Tuned) else engine


def _is_faster(new: Callable[[], object], old: Callable[[], object]) -> bool:
    """In three rounds of four."""
    times = interleaved({"new": new, "old": old}, rounds=_ROUNDS, seconds=_SECONDS)
    gains = (before / after for after, before in zip(*times.values(), strict=True))
    return statistics.quantiles(gains)[0] > LEAST_GAIN
