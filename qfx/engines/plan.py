"""A graph made ready to run on an engine, for one input shape or for all."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qfx.converters import Network
from qfx.converters.partition import partition
from qfx.converters.table import shape_of
from qfx.engines import forking
from qfx.engines.base import Engine, EngineFailure, Runner
from qfx.engines.verify import unexplained_sqnr
from qfx.errors import Error
from qfx.ir import qdq
from qfx.ir.edit import is_pure, value_of
from qfx.ir.module import Module
from qfx.ir.origin import describe

Shapes = tuple[Sequence[int], ...]
Report = Callable[[dict[Node, str]], None]

_VERIFIED_SHAPES = 3  # A program with dynamic shapes chooses its kernels for each.


def specialize(graph: Module, shapes: Shapes | None, device: torch.device) -> Module:
    """A copy that shares the weights, for these input shapes or, with None, for all of them."""
    special = Module(graph, copy.deepcopy(graph.graph))
    special.meta = graph.meta
    inputs = list(graph.signature.inputs)
    if shapes is not None:
        pairs = zip(inputs, shapes, strict=True)
        inputs = [dataclasses.replace(x, shape=tuple(shape), dynamic=()) for x, shape in pairs]
    special.infer_shapes(inputs, device)
    numbers = {
        node: value_of(node)
        for node in special.graph.nodes
        if isinstance(value_of(node), int | float) and is_pure(node)
    }
    for user in {user for node in numbers for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: numbers.get(x, x))
    for node in numbers:
        special.graph.erase_node(node)
    return special


class Plan:
    """The engine's parts of a specialized graph, with PyTorch between them.

    Attributes:
        in_pytorch: Why each node that the engine does not run is left out.
    """

    def __init__(self, graph: Module, engine: Engine, report: Report) -> None:
        self.graph, self._report = graph, report
        self.parts: list[Part] = []

        def wrap(part: GraphModule) -> Part:
            self.parts.append(Part(part, engine, self._give_up))
            return self.parts[-1]

        outer, self.in_pytorch = partition(graph, engine.builder(), wrap)
        self._outer, self.run = outer, outer.forward

    def _give_up(self, part: "Part", reason: str) -> None:
        names = {node.name for node in part.graph.graph.nodes if node.op == "call_function"}
        nodes = [n for n in self.graph.graph.nodes if n.name in names]
        nodes = [node for node in nodes if not qdq.is_qdq(node)] or nodes
        self._report({nodes[-1]: reason})
        self.in_pytorch = self.in_pytorch | dict.fromkeys(nodes, reason)
        self.parts = [other for other in self.parts if other is not part]

    def holds_for(self, shapes: Shapes) -> bool:
        """Whether the shape rules took the same branches as they would for these inputs."""
        examples = [value_of(node) for node in self.graph.graph.find_nodes(op="placeholder")]
        # PyTorch assumes that no dynamic size is 1, but only to choose strides.
        sizes = {
            symbolic.node._expr: sympy.Integer(max(size, 2))
            for example, shape in zip(examples, shapes, strict=True)
            for symbolic, size in zip(example.shape, shape, strict=True)
            if isinstance(symbolic, torch.SymInt)
        }
        guards = examples[0].fake_mode.shape_env.guards
        holds = all(guard.expr.xreplace(sizes) is sympy.true for guard in guards)
        return holds and all(0 not in shape for shape in shapes)


class Part(nn.Module):
    """A subgraph that the engine runs. It is compiled when it is first called.

    If the engine fails, or a result that is verified is wrong, it calls `give_up`, and from then on
    runs in PyTorch.
    """

    def __init__(
        self, graph: GraphModule, engine: Engine, give_up: Callable[["Part", str], None]
    ) -> None:
        super().__init__()
        self._give_up, self._given_up = give_up, False
        self.graph, self._engine, self._device = graph, engine, engine.device()
        self._runner: Runner | None = None
        boundary_type = Network(engine.builder()).boundary_type
        inputs = graph.graph.find_nodes(op="placeholder")
        results: Any = graph.graph.output_node().args[0]
        self._input_types = [boundary_type(value_of(node).dtype) for node in inputs]
        self._types = [value_of(node).dtype for node in results]
        self._results = [(shape_of(x), boundary_type(x.dtype)) for x in map(value_of, results)]
        self._symbols = {
            size: (i, axis)
            for i, node in enumerate(inputs)
            for axis, size in enumerate(shape_of(value_of(node)))
            if isinstance(size, sympy.Symbol)
        }
        self._tables = [(i, table) for i, node in enumerate(inputs) for table in _lookups(node)]
        self._to_verify = engine.verify * (_VERIFIED_SHAPES if self._symbols else 1)
        self._verified: set[tuple[Shapes, bool]] = set()

    def runner(self) -> Runner:
        with forking.compiling:
            if self._runner is None:
                self._runner = self._engine.compile(self.graph)
            return self._runner

    def forward(self, *given: torch.Tensor) -> list[torch.Tensor]:
        for i, lookup in self._tables:
            _check_indices(given[i], lookup)
        if self._given_up:
            return self._in_pytorch(given)
        inputs = [
            (x if x.dtype == dtype else x.to(dtype)).contiguous()
            for x, dtype in zip(given, self._input_types, strict=True)
        ]
        outputs = [
            torch.empty(self._sizes(shape, given), dtype=dtype, device=self._device)
            for shape, dtype in self._results
        ]
        try:
            (self._runner or self.runner())(inputs, outputs)
        except EngineFailure as failure:
            return self._fall_back(given, str(failure).rstrip("."))
        pairs = zip(outputs, self._types, strict=True)
        outputs = [x if x.dtype == dtype else x.to(dtype) for x, dtype in pairs]
        return self._verify(given, outputs) if self._to_verify > 0 else outputs

    __call__ = forward  # Hooks have no use here, and looking for them takes time.

    def _verify(
        self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Inputs of one value, as in a warm-up, hide most faults. So another check follows them."""
        key = tuple(x.shape for x in inputs), all(map(_is_constant, inputs))
        if key in self._verified or any(x.is_floating_point() and x.isnan().any() for x in inputs):
            return outputs
        if (sqnr := unexplained_sqnr(self.graph, inputs, outputs)) is not None:
            return self._fall_back(
                inputs,
                f"{self._engine.name} computed the part that holds it wrongly, at {sqnr:.1f} dB "
                "from the graph. Another `engine` may run it",
            )
        self._verified.add(key)
        self._to_verify -= not key[1] or len(self._verified) > _VERIFIED_SHAPES
        return outputs

    def _fall_back(self, inputs: Sequence[torch.Tensor], reason: str) -> list[torch.Tensor]:
        outputs = self._in_pytorch(inputs)  # If this raises too, the inputs are at fault.
        self._give_up(self, reason)
        self._given_up = True
        return outputs

    @torch.no_grad()
    def _in_pytorch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(self.graph(*inputs))

    def _sizes(self, shape: Sequence[Any], inputs: Sequence[torch.Tensor]) -> Sequence[int]:
        if not self._symbols:
            return shape
        sizes = {s: sympy.Integer(inputs[i].shape[axis]) for s, (i, axis) in self._symbols.items()}
        return [size if isinstance(size, int) else int(size.xreplace(sizes)) for size in shape]


def _is_constant(x: torch.Tensor) -> bool:
    return x.numel() > 1 and bool((x == x[(0,) * x.ndim]).all())


def _lookups(node: Node) -> list[Node]:
    """The embeddings that take a node's values as indices."""
    aten, found = torch.ops.aten, []
    for user in node.users:
        if user.target is aten.embedding.default and user.args[1] is node:
            found.append(user)
        elif user.target is aten.reshape.default and not value_of(user).is_floating_point():
            found += _lookups(user)
    return found


def _check_indices(indices: torch.Tensor, lookup: Node) -> None:
    """Engines answer an index that is out of range with zeros. On a GPU, checking would stall."""
    if indices.is_cpu:
        rows, (low, high) = value_of(lookup.args[0]).shape[0], map(int, indices.aminmax())
        if low < 0 or high >= rows:
            raise Error(
                f"{describe(lookup)} has {rows} rows, but got indices from {low} to {high}. "
                "Check that the tokenizer is the model's own."
            )
