"""Specializing a graph to its input shapes, and partitioning it for an engine."""

import dataclasses
import functools

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from qfx.converters.partition import partition
from qfx.engines.base import Engine
from qfx.engines.part import Part, Shapes
from qfx.engines.safeguards import Safeguards
from qfx.ir import qdq
from qfx.ir.edit import is_pure, value_of
from qfx.ir.module import Module


def specialize(graph: Module, shapes: Shapes | None, device: torch.device) -> Module:
    """A copy that shares the weights, for these input shapes or, with None, for all of them."""
    special, inputs = graph.sharing_weights(), list(graph.signature.inputs)
    if shapes is not None:
        pairs = zip(inputs, shapes, strict=True)
        inputs = [dataclasses.replace(x, shape=tuple(shape), dynamic=()) for x, shape in pairs]
    special.infer_shapes(inputs, device)
    values = {node: value_of(node) for node in special.graph.nodes}
    numbers = {n: x for n, x in values.items() if isinstance(x, int | float) and is_pure(n)}
    for user in {user for node in numbers for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: numbers.get(x, x))
    for node in numbers:
        special.graph.erase_node(node)
    return special


class Plan:
    """The engine's parts of a specialized graph, with PyTorch between them.

    Attributes:
        run: From the graph's flat inputs to its flat outputs.
        in_pytorch: Why each node that the engine does not run is left out.
    """

    def __init__(self, graph: Module, shapes: Shapes | None, engine: Engine, exact: bool) -> None:
        """With `exact`, integers that may be too large for the engine stay in PyTorch."""
        special = functools.partial(specialize, shapes=shapes, device=engine.device())
        self.safeguards = Safeguards(graph, special, engine, exact)
        graph = self.safeguards.graph
        reasons, constants = engine.unsupported(graph)
        risks = {x: why for x, why in self.safeguards.in_pytorch.items() if x not in constants}
        outer, parts, self.in_pytorch = partition(graph, risks | reasons, constants)
        self.graph, self.run = graph, functools.partial(self.safeguards, outer.forward)
        self.parts = [Part(part, engine) for part in parts.values()]
        for name, part in zip(parts, self.parts, strict=True):
            outer.add_module(name, part)

    def ops_of(self, part: Part) -> list[Node]:
        """The graph's nodes that a part computes, without its Q and DQ unless those are all."""
        names = {node.name for node in part.graph.graph.nodes if node.op == "call_function"}
        nodes = [node for node in self.graph.graph.nodes if node.name in names]
        return [node for node in nodes if not qdq.is_qdq(node)] or nodes

    def drop(self, part: Part, reason: str) -> None:
        """Count a part that failed as PyTorch's."""
        self.in_pytorch = self.in_pytorch | dict.fromkeys(self.ops_of(part), reason)
        self.parts = [other for other in self.parts if other is not part]
