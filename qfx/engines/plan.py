"""Specializing a graph to its input shapes, and partitioning it for an engine."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qfx.converters.partition import partition
from qfx.engines.base import Engine
from qfx.engines.safeguards import Safeguards
from qfx.engines.sizes import Shapes
from qfx.engines.wrappers import Program
from qfx.errors import EngineFailure
from qfx.ir.calls.cache import Held, unpacked
from qfx.ir.edit import is_pure, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.types import Runtime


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


class Part(nn.Module):
    """A subgraph that `program` runs until that fails or is wrong, and `otherwise` from then on."""

    def __init__(self, graph: GraphModule, program: Program, otherwise: Program) -> None:
        super().__init__()
        self.graph, self.program, self._otherwise = graph, program, otherwise
        self.failure: str | None = None

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        if (failure := self.failure) is None:
            try:
                return self.program(*inputs)
            except EngineFailure as error:
                failure = str(error).rstrip(".")
        with torch.no_grad():  # If this raises too, the inputs are at fault.
            outputs = self._otherwise(*unpacked(inputs))
        self.failure = failure
        return outputs

    __call__ = forward  # Hooks have no use here, and looking for them takes time.


class Plan:
    """The engine's parts of a specialized graph, with PyTorch between them.

    Attributes:
        in_pytorch: Why each node that the engine does not run is left out.
        stateful: The whole graph as one part, if the engine can hold its state.
    """

    def __init__(self, graph: Module, shapes: Shapes | None, engine: Engine, exact: bool) -> None:
        """With `exact`, integers that may be too large for the engine stay in PyTorch."""
        self._device, signature = engine.device(), graph.signature
        special = functools.partial(specialize, shapes=shapes, device=self._device)
        self._safeguards = Safeguards(graph, special, engine, exact)
        self.graph = graph = self._safeguards.graph
        reasons, constants = engine.unsupported(graph)
        risks = {x: why for x, why in self._safeguards.in_pytorch.items() if x not in constants}
        outer, parts, self.in_pytorch = partition(graph, risks | reasons, constants)
        self.parts = [Part(part, engine.program(part), part.forward) for part in parts.values()]
        for name, part in zip(parts, self.parts, strict=True):
            outer.add_module(name, part)
        self._forward: Program = outer.forward
        self.stateful: Part | None = None
        if shapes is None and signature.cache_name and not self.in_pytorch:
            program = engine.stateful(graph, len(signature.state))
            self.stateful = Part(graph, program, outer.forward) if program else None

    def __call__(self, *inputs: Runtime) -> Sequence[Runtime]:
        for x in inputs:
            if isinstance(x, Held):
                assert self.stateful
                return self._safeguards(self.stateful, *inputs)
            if x.device != self._device:
                outputs = self(*(y.to(self._device) for y in unpacked(inputs)))
                return [y.to(inputs[0].device) if torch.is_tensor(y) else y for y in outputs]
        return self._safeguards(self._forward, *inputs)

    def keeps_state_of(self, inputs: Sequence[Runtime]) -> bool:
        if not (self.stateful and isinstance(inputs[-1], Held)):
            return False
        return getattr(self.stateful.program, "takes", bool)(inputs)

    def ops_of(self, part: Part) -> list[Node]:
        """The graph's nodes that a part computes, without its Q and DQ unless those are all."""
        names = {node.name for node in part.graph.graph.nodes if node.op == "call_function"}
        nodes = [node for node in self.graph.graph.nodes if node.name in names]
        return [node for node in nodes if not qdq.is_qdq(node)] or nodes

    def drop(self, part: Part, reason: str) -> None:
        """Count a part that failed as PyTorch's."""
        self.in_pytorch = self.in_pytorch | dict.fromkeys(self.ops_of(part), reason)
        self.parts = [other for other in self.parts if other is not part]
