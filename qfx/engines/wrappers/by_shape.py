"""One program for all the shapes for which it holds, and another only where it does not."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from torch import Tensor

from qfx.engines import forking
from qfx.engines.wrappers import Program
from qfx.ir.types import Anything

P = TypeVar("P")
Takes = Callable[[Anything], bool]
_KEPT_PROGRAMS, _KEPT_CALLS = 16, 1024


class Recent(dict[Hashable, P]):
    """The last few programs that were made, each with the test of the calls that it takes.

    As a dict, it has the one that served each call, so a call that was seen costs one lookup.
    """

    def __init__(self, limit: int = _KEPT_PROGRAMS) -> None:
        self.made = collections.deque[tuple[P, Takes]](maxlen=limit)

    def find(self, call: Hashable) -> P | None:
        if (found := self.get(call)) is None:
            found = next((program for program, takes in list(self.made) if takes(call)), None)
            if len(self) == _KEPT_CALLS:
                self.clear()
            if found is not None:
                self[call] = found
        return found

    def add(self, program: P, takes: Takes) -> P:
        self.clear()  # Nothing may keep the oldest program alive.
        self.made.append((program, takes))
        return program


class ByShape:
    """`compile` gets a call's inputs, and returns a program and the test of its shapes."""

    def __init__(self, compile: Callable[[Sequence[Tensor]], tuple[Program, Takes]]) -> None:
        self._compile, self._programs = compile, Recent[Program]()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple([x.shape for x in inputs])
        if (program := self._programs.find(shapes)) is None:
            with forking.compiling:
                if (program := self._programs.find(shapes)) is None:
                    program, takes = self._compile(inputs)
                    self._programs.add(program, lambda other: other == shapes or takes(other))
        return program(*inputs)
