"""PyTorch's own decompositions, each traced into a small graph that stands in for a converter.

The model's graph keeps its node. So reports and Q/DQ patterns are as they were, and if the small
graph cannot be converted, PyTorch runs the one op and not its pieces.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.fx.node import map_arg

from qfx.converters.builder import Unsupported
from qfx.errors import summary
from qfx.ir import private
from qfx.ir.analysis.mutation import remove_local_mutation
from qfx.ir.edit import value_of
from qfx.ir.private import (
    FakeTensor,
    TorchDispatchMode,
    decomposition_table,
    enable_python_dispatcher,
    tree_leaves,
    tree_map,
)
from qfx.ir.types import Function, Handle, Runtime

_TRACES = "qfx.decompositions"
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def decompositions(op: Runtime) -> list[Function]:
    """The op's definition in other ops, then the one that PyTorch's compilers use."""
    if not isinstance(op, private.OpOverload):
        return []
    found = [op.decompose if op._can_decompose() else None, decomposition_table.get(op)]
    return [one for one in (*found, getattr(op, "impl_aten", None)) if one is not None]


def tensor_inputs(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if isinstance(value_of(x), Tensor)]


def traced(node: Node, decomposition: Function) -> Graph:
    """A graph from the node's `tensor_inputs` to the list of its results."""
    example, known = node.meta.get(_TRACES, (None, {}))
    if example is not value_of(node):  # A part's copy of a node has the same example.
        node.meta[_TRACES] = example, known = value_of(node), {}
    if decomposition not in known:
        try:
            try:
                known[decomposition] = _trace(node, decomposition)
            except _InPlace:
                known[decomposition] = _trace(node, torch.func.functionalize(decomposition))
        except Unsupported:
            raise
        except Exception as error:  # A decomposition refuses with any exception.
            if type(error).__name__ == "_ShapeEnvGuardError":
                raise Unsupported("PyTorch branches on a size that varies") from error
            raise Unsupported(f"PyTorch fails ({summary(error)})") from error
    return known[decomposition]


def _trace(node: Node, decomposition: Function) -> Graph:
    examples = tree_leaves([value_of(x) for x in (node, *node.all_input_nodes)])
    mode: Handle = next(x.fake_mode for x in examples if isinstance(x, FakeTensor))
    recorder, given = _Recorder(mode.shape_env), dict[Node, Tensor]()
    with torch.no_grad(), mode, enable_python_dispatcher(), _for_all_sizes(mode, examples):
        for x in tensor_inputs(node):  # An engine's tensors have no strides.
            like = value_of(x)
            given[x] = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            recorder.name(given[x], recorder.graph.placeholder(x.name))
        fixed, kwargs = map_arg((node.args, node.kwargs), lambda x: given.get(x, value_of(x)))
        args = [list(x) if isinstance(x, list) else x for x in fixed]  # FX's are immutable.
        with recorder:
            results = decomposition(*args, **kwargs)
    if results is NotImplemented:
        raise Unsupported("PyTorch refuses these arguments")
    recorder.graph.output([recorder.argument(x) for x in tree_leaves(results)])
    if not remove_local_mutation(recorder.graph):
        raise _InPlace("an op writes to a view")
    return recorder.graph


@contextlib.contextmanager
def _for_all_sizes(mode: Handle, examples: list[object]) -> Iterator[None]:
    """A branch on a size that varies is an error, since a program or a file serves every size."""
    with contextlib.ExitStack() as stack:
        if (env := mode.shape_env) is not None:
            stack.enter_context(env.ignore_fresh_unbacked_symbols())
        if any(free_symbols(x) for x in examples if isinstance(x, (Tensor, *_SIZES))):
            if not hasattr(env, "error_on_new_guards"):
                raise Unsupported("this PyTorch takes no sizes that vary")
            stack.enter_context(env.error_on_new_guards())
        yield


class _InPlace(Unsupported):
    pass


class _Recorder(TorchDispatchMode):
    """Unlike `make_fx` it keeps a size as an expression, which the `Network` can compute."""

    def __init__(self, env: Handle) -> None:
        super().__init__()
        self.graph, self._env = Graph(), env
        self._nodes: dict[int, Node] = {}

    def name(self, value: object, node: Node) -> Node:
        self._nodes[id(value)], node.meta["val"] = node, value  # The node keeps the id in use.
        return node

    def argument(self, x: Runtime) -> Runtime:
        if not isinstance(x, (Tensor, *_SIZES)):
            return x
        if id(x) not in self._nodes:
            if isinstance(x, FakeTensor):
                raise Unsupported("a tensor is made without an op")
            self.name(x, self.graph.call_function(functools.partial(_same, x), name="literal"))
        return self._nodes[id(x)]

    def __torch_dispatch__(
        self, func: Runtime, types: object, args: Runtime = (), kwargs: Runtime = None
    ) -> object:
        kwargs = kwargs or {}
        # An elementwise op asks about sizes only to choose its strides.
        quiet = self._env is not None and torch.Tag.pointwise in func.tags
        with self._env.suppress_guards() if quiet else contextlib.nullcontext():
            result = func(*args, **kwargs)
        leaves = [x for x in tree_leaves(result) if isinstance(x, (Tensor, *_SIZES))]
        if any(map(free_unbacked_symbols, leaves)):
            raise Unsupported("a size or a number depends on the data")
        if any(isinstance(x, Tensor) for x in leaves):
            node = self.graph.call_function(func, *tree_map(self.argument, (args, kwargs)))
            self.name(result, node)
            for i, part in enumerate(() if isinstance(result, Tensor) else result):
                self.name(part, self.graph.call_function(operator.getitem, (node, i)))
        return result


def _same(x: object) -> object:
    return x
