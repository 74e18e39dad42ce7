"""One program for all the shapes for which it holds, and another only where it does not."""

from collections.abc import Callable, Sequence

from torch import Tensor

from qfx.engines import forking
from qfx.engines.cache import Recent
from qfx.engines.guards import Guards
from qfx.engines.wrappers import Program

_KEPT_PROGRAMS = 16

Compile = Callable[[Sequence[Tensor]], tuple[Program, Guards]]
"""From a call's inputs to a program that takes them, and the shapes that it takes."""


class ByShape:
    def __init__(self, compile: Compile) -> None:
        self._compile, self._programs = compile, Recent[tuple[Program, Guards]](_KEPT_PROGRAMS)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple([x.shape for x in inputs])
        if (found := self._programs.get(shapes)) is None:
            with forking.compiling:
                found = self._programs.find(None, lambda made: made[1].hold_for(shapes))
                if found is None:
                    self._programs.add(None, found := self._compile(inputs))
                self._programs.serve(shapes, found)
        return found[0](*inputs)
