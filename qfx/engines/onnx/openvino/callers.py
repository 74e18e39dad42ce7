"""Serving calls that overlap from a second program, which shares the cores out among them."""

import threading
from collections.abc import Callable, Sequence

from torch import Tensor

from qfx.engines import forking
from qfx.engines.wrappers import Program
from qfx.errors import EngineFailure, muted

_OVERLAPS = 16  # Before the second program is worth its memory.


class ByCallers:
    """A program for one caller takes all the cores, and other callers would wait for it.

    Args:
        shared: The program for so many callers, if they would gain from one.
    """

    def __init__(self, program: Program, shared: Callable[[int], Program | None]) -> None:
        self.current, self._make, self._started = program, shared, threading.Lock()
        self._calls, self._overlaps, self._most = list[None](), 0, 0  # A list needs no lock.
        self._shared: Program | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self._calls.append(None)
        try:
            if len(self._calls) > 1 and (shared := self._for(len(self._calls), inputs)):
                try:
                    return shared(*inputs)
                except EngineFailure:
                    self._shared = None
            return self.current(*inputs)
        finally:
            self._calls.pop()

    def _for(self, callers: int, inputs: Sequence[Tensor]) -> Program | None:
        if self._started.locked():  # A few callers would leave most of its streams idle.
            return self._shared if 2 * callers > self._most else None
        self._overlaps, self._most = self._overlaps + 1, max(self._most, callers)
        if self._overlaps >= _OVERLAPS and self._started.acquire(blocking=False):
            copies = [x.detach().clone() for x in inputs]
            forking.in_background(lambda: self._compile(copies), "Calls that overlap take turns")
        return None

    @muted()
    def _compile(self, inputs: list[Tensor]) -> None:
        if shared := self._make(self._most):
            shared(*inputs)
            self._shared = shared
