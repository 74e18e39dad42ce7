"""Compiling and running one part of a graph on an engine."""

from collections.abc import Sequence

import sympy
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qfx.converters import Network
from qfx.converters.builder import Size
from qfx.converters.table import shape_of
from qfx.engines import forking
from qfx.engines.base import Engine, EngineFailure, Runner
from qfx.engines.verify import unexplained_sqnr
from qfx.errors import Error
from qfx.ir.edit import results_of, value_of
from qfx.ir.origin import describe

Shapes = tuple[Sequence[int], ...]

_VERIFIED_SHAPES = 3  # A program with dynamic shapes chooses its kernels for each.


class Part(nn.Module):
    """A subgraph that the engine runs. It is compiled when it is first called.

    Attributes:
        failure: Why PyTorch runs the part after all: the engine failed, or its result was wrong.
    """

    def __init__(self, graph: GraphModule, engine: Engine) -> None:
        super().__init__()
        self.failure: str | None = None
        self.graph, self._engine, self._device = graph, engine, engine.device()
        self._runner: Runner | None = None
        boundary_type = Network(engine.builder()).boundary_type
        inputs, results = graph.graph.find_nodes(op="placeholder"), results_of(graph)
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

    def forward(self, *given: Tensor) -> list[Tensor]:
        for i, lookup in self._tables:
            _check_indices(given[i], lookup)
        if self.failure is not None:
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

    def _verify(self, inputs: Sequence[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Constant inputs, as in a warm-up, hide most faults, so they do not use up a check."""
        key = tuple(x.shape for x in inputs), all(map(_is_constant, inputs))
        if key in self._verified or any(x.is_floating_point() and x.isnan().any() for x in inputs):
            return outputs
        if (sqnr := unexplained_sqnr(self.graph, inputs, outputs)) is not None:
            fault = f"{self._engine.name} computed the part that holds it wrongly, at {sqnr:.1f} dB"
            return self._fall_back(inputs, f"{fault} from the graph. Another `engine` may run it")
        self._verified.add(key)
        self._to_verify -= not key[1] or len(self._verified) > _VERIFIED_SHAPES
        return outputs

    def _fall_back(self, inputs: Sequence[Tensor], reason: str) -> list[Tensor]:
        outputs = self._in_pytorch(inputs)  # If this raises too, the inputs are at fault.
        self.failure = reason
        return outputs

    @torch.no_grad()
    def _in_pytorch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(self.graph(*inputs))

    def _sizes(self, shape: Sequence[Size], inputs: Sequence[Tensor]) -> Sequence[int]:
        if not self._symbols:
            return shape
        sizes = {s: sympy.Integer(inputs[i].shape[axis]) for s, (i, axis) in self._symbols.items()}
        return [size if isinstance(size, int) else int(size.xreplace(sizes)) for size in shape]


def _is_constant(x: Tensor) -> bool:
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


def _check_indices(indices: Tensor, lookup: Node) -> None:
    """Engines answer an index that is out of range with zeros. On a GPU, checking would stall."""
    if indices.is_cpu:
        rows, (low, high) = value_of(lookup.args[0]).shape[0], map(int, indices.aminmax())
        if low < 0 or high >= rows:
            raise Error(
                f"{describe(lookup)} has {rows} rows, but got indices from {low} to {high}. "
                "Check that the tokenizer is the model's own."
            )
