"""Passes in sequence, with the graph verified after each."""

import contextlib
import copy
import dataclasses
import difflib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from qfx.errors import Error, progress
from qfx.ir.listing import listing
from qfx.ir.numbers.annotations import by_hand
from qfx.ir.verify import verify
from qfx.passes.base import Pass, check_kept

G = TypeVar("G", bound=GraphModule)
Step = Callable[[GraphModule], object]
"""A pass, or a plain function that edits a graph."""
Around = Callable[[GraphModule], contextlib.AbstractContextManager[object]]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Runs passes on a copy of a graph. It is a pass itself.

    Attributes:
        passes: Passes, or plain functions that edit the graph and return a `PassResult`, a graph
            or nothing.
        callback: Called after each pass with its name, the graph and the seconds that it took.
    """

    passes: Sequence[Step]
    _: dataclasses.KW_ONLY
    callback: Callable[[str, GraphModule, float], None] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "passes", tuple(self.passes))
        for step in self.passes:
            if isinstance(step, type):
                raise Error(f"A pipeline takes passes, not classes. Write `{step.__name__}()`.")
            if not callable(step):
                raise Error(f"A pipeline takes passes and functions, not {step!r}.")

    def __call__(self, graph: GraphModule) -> PassResult:
        if not isinstance(graph, GraphModule):
            raise Error("A pipeline takes a graph. Make one with `qfx.capture(model, example)`.")
        return self.in_place(copy.deepcopy(graph))

    def diff(self, graph: GraphModule) -> str:
        """Run the passes on a copy, and tell how long each took and which lines it changed."""
        before, report = listing(graph), []

        def record(name: str, graph: GraphModule, seconds: float) -> None:
            after = listing(graph)
            lines = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
            report.append(f"{name}: {seconds * 1e3:.1f} ms")
            report.extend(f"  {line[0]} {line[1:]}" for line in lines if line[0] != "@")
            before[:] = after

        dataclasses.replace(self, callback=record)(graph)
        return "\n".join(report)

    def in_place(self, graph: GraphModule, around: Around = contextlib.nullcontext) -> PassResult:
        """Run the passes on the graph itself, which saves copying its weights.

        `around(graph)` is entered for each step that runs code of the user's.
        """
        verify(graph)
        modified = False
        for step in self.passes:
            name = getattr(step, "__name__", type(step).__name__)
            marked = [node for node in graph.graph.nodes if by_hand(node) and node.users]
            progress.info(name)
            start = time.perf_counter()
            ours = type(step).__module__.startswith("qfx.passes")
            with contextlib.nullcontext() if ours else around(graph):
                result = step.in_place(graph, around) if isinstance(step, Pipeline) else step(graph)
            if not isinstance(result, PassResult):
                result = PassResult(result if isinstance(result, GraphModule) else graph, True)
            graph, modified = result.graph_module, modified or result.modified
            try:
                # qfx's passes keep example values up to date. A user's may leave stale ones.
                verify(graph, afresh=not type(step).__module__.startswith("qfx."))
            except Error as error:
                raise Error(f"The pass {name} broke the graph: {error}") from error
            if not isinstance(step, Pass | Pipeline):
                graph.recompile()
                check_kept(graph, marked, step)
            if self.callback:
                with around(graph):
                    self.callback(name, graph, time.perf_counter() - start)
        return PassResult(graph, modified)


def apply(passes: Sequence[Step], graph: G, *, in_place: bool = False) -> G:
    """The graph after the passes, which keep its class. It is a copy unless `in_place` is set."""
    pipeline = Pipeline(passes)
    return (pipeline.in_place(graph) if in_place else pipeline(graph)).graph_module
