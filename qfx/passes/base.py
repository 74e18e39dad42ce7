"""What a pass is, and the facts about a graph that passes need and leave."""

import abc
from collections.abc import Callable
from typing import ClassVar

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from qfx.errors import Error, warn
from qfx.ir.analysis import shapes
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import attribute, prune
from qfx.ir.numbers import qdq
from qfx.ir.numbers.annotations import annotation_of, by_hand
from qfx.ir.state import State
from qfx.observers import Observer


def observers(graph: GraphModule) -> list[Observer]:
    return [module for module in graph.modules() if isinstance(module, Observer)]


def observer_calls(graph: GraphModule) -> dict[Node, Observer]:
    calls = (node for node in graph.graph.nodes if node.op == "call_module")
    return {node: x for node in calls if isinstance(x := attribute(graph, node), Observer)}


# Each fact, with the step that establishes it, and its test.
FACTS: dict[str, tuple[str, Callable[[GraphModule], bool]]] = {
    "canonical": ("Canonicalize", lambda graph: State(graph).canonical),
    "annotated": ("Annotate", lambda graph: any(map(annotation_of, graph.graph.nodes))),
    "observed": ("InsertObservers (or `qfx.prepare`)", lambda graph: State(graph).observed),
    "calibrated": (
        "Calibrate (or call the prepared graph on calibration data)",
        lambda graph: State(graph).observed and all(o.calls for o in observers(graph)),
    ),
    "quantized": ("InsertQDQ", lambda graph: any(map(qdq.is_dequantize, graph.graph.nodes))),
}


# What must hold too, for it to be too late for a pass that precedes the fact. Annotations made by
# hand come first, and the rewrites work around them. Weights alone need no calibration.
_TOO_LATE: dict[str, Callable[[GraphModule], bool]] = {
    "annotated": lambda graph: any(annotation_of(x) and not by_hand(x) for x in graph.graph.nodes),
    "calibrated": lambda graph: not all(observer.frozen for observer in observers(graph)),
}


def check_kept(graph: GraphModule, marked: list[Node], step: object) -> None:
    """Raise or warn if a pass removed one of the `marked` nodes, which were annotated by hand."""
    live = {node for node in graph.graph.nodes if node.users} if marked else set()
    lost = [node for node in marked if node not in live and by_hand(node)]
    if not lost or State(graph).observed or any(map(by_hand, live.difference(marked))):
        return
    message = (
        f"{getattr(step, '__name__', 'A pass')} replaces {describe(lost[0])}, which is annotated "
        "by hand. Run that pass first, and annotate the nodes that it leaves."
    )
    if type(step).__module__.startswith("qfx."):
        raise Error(message)
    warn(message)  # The user's own pass may mean to.


class Pass(abc.ABC):
    """A rewrite that edits a graph in place. Subclasses are frozen dataclasses of their options.

    Attributes:
        needs: The facts that must hold before it runs, in the order that they come about.
        precedes: The facts that must not hold yet.
        leaves: The facts that hold after it.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    precedes: ClassVar[tuple[str, ...]] = ()
    leaves: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def run(self, graph: GraphModule) -> bool:
        """Edit the graph, and say whether anything changed. Dead nodes may be left behind."""

    def __call__(self, graph: GraphModule) -> PassResult:
        name = self.__name__
        if not isinstance(graph, GraphModule):
            raise Error(f"{name} takes a graph. Make one with `qfx.capture(model, example)`.")
        for fact in self.precedes:
            step, holds = FACTS[fact]
            if holds(graph) and _TOO_LATE.get(fact, holds)(graph):
                raise Error(
                    f"{name} cannot run on a graph that is already {fact}. Run it before {step}, "
                    "on the float graph."
                )
        for fact in self.needs:
            step, holds = FACTS[fact]
            if not holds(graph):
                raise Error(f"{name} needs a graph that is {fact}. Run {step} first.")
        shapes.complete(graph)
        marked = [node for node in graph.graph.nodes if by_hand(node) and node.users]
        modified = self.run(graph)
        if modified:
            prune(graph)
            shapes.complete(graph)
            check_kept(graph, marked, self)
        for fact in self.leaves:
            if not FACTS[fact][1](graph):
                raise Error(f"{name} should have left the graph {fact}, but did not.")
        return PassResult(graph, modified)

    @property
    def __name__(self) -> str:
        """Torch's PassManager logs a pass by this."""
        cls: type = type(self)
        return cls.__name__
