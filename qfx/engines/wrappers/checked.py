"""Comparing a program's first results with the graph's."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from qfx.engines import forking
from qfx.engines.verify import Rounding, is_constant, unexplained_sqnr
from qfx.engines.wrappers import Program
from qfx.errors import EngineFailure, warn
from qfx.ir.analysis.origin import describe
from qfx.ir.calls.cache import unpacked
from qfx.ir.edit import is_random, value_of

_Key = tuple[Hashable, bool]
_SHAPES = 3  # A program with dynamic shapes chooses its kernels for each.


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A program, and what it is held to.

    Attributes:
        risk: From the inputs to why the program is unsafe for ones like them, if it is.
        label: What tells it from the others, for reports.
    """

    program: Program
    rounding: Rounding = Rounding()  # noqa: RUF009  It is frozen.
    risk: Callable[[Sequence[Tensor]], str | None] = lambda _: None
    label: str = ""


class Checked:
    """Runs the first of some programs that has not failed or been wrong."""

    def __init__(
        self, part: GraphModule, engine: str, attempts: Iterable[Attempt], shapes: int = _SHAPES
    ) -> None:
        self._part, self._engine, self._attempts = part, engine, collections.deque(attempts)
        inputs = map(value_of, part.graph.find_nodes(op="placeholder"))
        self._shapes = shapes if any(map(has_free_symbols, inputs)) else 1
        self._to_check, self._checked = self._shapes, set[Hashable]()
        self.remarks: list[str] = []
        if random := next(filter(is_random, part.graph.nodes), None):
            self._attempts, self._to_check = collections.deque([self._attempts[-1]]), 0
            self.remarks.append(f"it is not checked, because {describe(random)} is random")

    @property
    def current(self) -> Program:
        return self._attempts[0].program

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        attempt = self._attempts[0]
        try:
            if self._to_check > 0 and (key := self._key(inputs)):
                return self._checking(attempt, inputs, key)
            return attempt.program(*inputs)
        except EngineFailure as failure:
            if attempt is self._attempts[-1]:
                raise
            if attempt is self._attempts[0]:  # Another thread may have dropped it.
                self._attempts.popleft()
                self.remarks.append(f"not in {attempt.label}, because {failure}")
                self._to_check, self._checked = self._shapes, set()
        return self(*inputs)

    def _key(self, inputs: Sequence[Tensor]) -> _Key | None:
        """The shapes, and whether the call is a warm-up, unless it would show nothing new."""
        shapes = tuple(x.shape for x in inputs)
        if (shapes, False) in self._checked or is_recording(inputs := unpacked(inputs)):
            return None
        key = shapes, all(map(is_constant, inputs))
        if key in self._checked or any(x.is_floating_point() and x.isnan().any() for x in inputs):
            return None
        return key

    def _checking(self, attempt: Attempt, inputs: Sequence[Tensor], key: _Key) -> Sequence[Tensor]:
        """A warm-up does not use up a check, and nor do inputs that the graph makes NaN of."""
        # No CUDA graph is recorded while this lock is held.
        given = unpacked(inputs)
        lock = forking.compiling if any(x.is_cuda for x in given) else contextlib.nullcontext()
        with lock, self._if_there_is_room(key):
            if risk := attempt.risk(given):
                raise EngineFailure(risk)
        outputs = attempt.program(*inputs)
        with lock, self._if_there_is_room(key):
            sqnr = unexplained_sqnr(self._part, given, unpacked(outputs), attempt.rounding)
            self._judge(attempt, key, sqnr)
        return outputs

    @contextlib.contextmanager
    def _if_there_is_room(self, key: _Key) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._checked.add(key)
            warn(f"{self._engine}'s result is not checked, as the GPU has no room for that.")

    def _judge(self, attempt: Attempt, key: _Key, sqnr: float | None) -> None:
        if sqnr is None:
            self._checked.add(key)
            self._to_check -= not key[1] or len(self._checked) > _SHAPES
        elif not math.isnan(sqnr) and attempt is not self._attempts[-1]:
            raise EngineFailure(f"its result was {sqnr:.1f} dB from the graph's")
        elif not math.isnan(sqnr):
            raise EngineFailure(
                f"{self._engine} computed the part that holds it wrongly, at {sqnr:.1f} dB from "
                "the graph. Another `engine` may run it"
            )


def is_recording(inputs: Sequence[Tensor]) -> bool:
    """Whether the caller is recording a CUDA graph, so that nothing may wait for the GPU."""
    return any(x.is_cuda for x in inputs) and torch.cuda.is_current_stream_capturing()
