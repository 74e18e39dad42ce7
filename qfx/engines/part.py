"""Compiling and running one part of a graph on an engine."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from qfx.engines import forking
from qfx.engines.base import Engine
from qfx.engines.crowd import Crowd
from qfx.engines.tuning import tuned
from qfx.engines.wrappers.bound import Bound, Runner
from qfx.errors import EngineFailure
from qfx.ir.types import Handle

Shapes = tuple[Sequence[int], ...]


class Part(nn.Module):
    """A subgraph that the engine runs, or PyTorch if the engine fails.

    Attributes:
        engine: With `tune`, the first call puts the fastest form in its place.
        failure: Why PyTorch runs the part after all: the engine failed, or its result was wrong.
    """

    def __init__(self, graph: GraphModule, engine: Engine) -> None:
        super().__init__()
        self.failure: str | None = None
        self.graph, self.crowd, self._to_tune = graph, Crowd(), engine.tune
        self._untuned: Engine | None = None
        self._use(engine)

    def _use(self, engine: Engine) -> None:
        self.engine, self.program = engine, engine.program(self.graph)

    def _on(self, engine: Engine) -> "Part":
        return Part(self.graph, engine)

    def runner(self) -> Runner:
        """What an engine with a builder has compiled."""
        program: Handle = self.program
        while not isinstance(program, Bound):
            program = program.current
        return program.runner()

    def forward(self, *given: Tensor) -> Sequence[Tensor]:
        if self.failure is not None:
            return self._in_pytorch(given)
        if self._to_tune:
            self._tune(given)
        crowd = self.crowd
        crowd.calls.append(None)
        try:
            if len(crowd.calls) > 1 and (shared := crowd.part_for(self.engine, given, self._on)):
                return shared(*given)
            return self._run(given)
        finally:
            crowd.calls.pop()

    __call__ = forward  # Hooks have no use here, and looking for them takes time.

    def _tune(self, inputs: Sequence[Tensor]) -> None:
        with forking.compiling:
            if self._to_tune and (found := tuned(self.engine, self.graph, inputs, self._on)):
                first, fastest = found
                self._untuned = None if fastest is first else first
                self._use(fastest)
            self._to_tune = False

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        try:
            return self.program(*inputs)
        except EngineFailure as failure:
            reason = str(failure).rstrip(".")
        if first := self._untuned:
            self._use(first)
            self._untuned = None
            return self._run(inputs)
        outputs = self._in_pytorch(inputs)  # If this raises too, the inputs are at fault.
        self.failure = reason
        return outputs

    @torch.no_grad()
    def _in_pytorch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(self.graph(*inputs))
