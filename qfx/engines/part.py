"""Compiling and running one part of a graph on an engine."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qfx.engines import forking
from qfx.engines.base import Engine
from qfx.engines.crowd import Crowd
from qfx.engines.tuning import tuned
from qfx.engines.wrappers.bound import Bound, Runner
from qfx.engines.wrappers.checked import Checked
from qfx.errors import EngineFailure, Error
from qfx.ir.edit import value_of
from qfx.ir.origin import describe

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
        inputs = graph.graph.find_nodes(op="placeholder")
        self._tables = [(i, table) for i, node in enumerate(inputs) for table in lookups(node)]

    def _use(self, engine: Engine) -> None:
        self.engine, self.program = engine, engine.program(self.graph)

    def _on(self, engine: Engine) -> "Part":
        return Part(self.graph, engine)

    def runner(self) -> Runner:
        """What an engine with a builder has compiled."""
        bound = self.program.current if isinstance(self.program, Checked) else self.program
        assert isinstance(bound, Bound)
        return bound.runner()

    def forward(self, *given: Tensor) -> Sequence[Tensor]:
        for i, lookup in self._tables:
            check_indices(given[i], lookup)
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


def lookups(node: Node) -> list[Node]:
    """The embeddings that take a node's values as indices."""
    aten, found = torch.ops.aten, []
    for user in node.users:
        if user.target is aten.embedding.default and user.args[1] is node:
            found.append(user)
        elif user.target is aten.reshape.default and not value_of(user).is_floating_point():
            found += lookups(user)
    return found


def check_indices(indices: Tensor, lookup: Node) -> None:
    """Engines answer an index that is out of range with zeros. On a GPU, checking would stall."""
    if indices.is_cpu:
        rows, (low, high) = value_of(lookup.args[0]).shape[0], map(int, indices.aminmax())
        if low < 0 or high >= rows:
            raise Error(
                f"{describe(lookup)} has {rows} rows, but got indices from {low} to {high}. "
                "Check that the tokenizer is the model's own."
            )
