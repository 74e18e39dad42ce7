"""The table of converters, and the walk that applies it to a graph."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_arg

from qfx.converters.builder import Builder, H, N, Size, Unsupported, Value
from qfx.converters.decompose import decompositions, tensor_inputs, traced
from qfx.converters.network import Network, is_static, simplest
from qfx.errors import Error
from qfx.ir import private
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import arguments, constant_of, is_pure, literal, results_of, schema_of, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.formats import FLOAT8
from qfx.ir.private import Op, tree_leaves
from qfx.ir.spelling import nearest, suggestion
from qfx.ir.types import Function, Runtime

Converter = TypeVar("Converter", bound=Function)
CONVERTERS: dict[object, Function] = {}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def converter(*ops: str | Op) -> Callable[[Converter], Converter]:
    """Register a converter for op overloads, or for ATen's by name: "relu add.Tensor".

    It is called with the `Network`, then all of the op's arguments in the schema's order, with
    `Value`s for tensors. It returns a `Value`, or a list of them, or raises `Unsupported`.
    """

    def register(function: Converter) -> Converter:
        for op in ops:
            for one in map(_aten, op.split()) if isinstance(op, str) else [op]:
                CONVERTERS[one] = function
        return function

    return register


def _aten(name: str) -> Op:
    base, _, overload = name.partition(".")
    if (op := getattr(torch.ops.aten, base, None)) is None:
        names = [n[6:].partition(".")[0] for n in private.all_op_names()]
        near = nearest(base, names)
        raise Error(f"ATen has no op {base!r}. " + (f"Did you mean {near!r}?" if near else ""))
    if (overload := overload or "default") not in op.overloads():
        raise Error(f"{op} has no overload {overload!r}. {suggestion(overload, op.overloads())}")
    return getattr(op, overload)


def size_of(size: Runtime) -> Size:
    return size if isinstance(size, int | float) else simplest(size.node.expr)


def shape_of(example: torch.Tensor) -> tuple[Size, ...]:
    return tuple(map(size_of, example.shape))


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), _NUMBERS)


def _is_float8(node: Node) -> bool:
    return getattr(value_of(node), "dtype", None) in FLOAT8


def build(graph: GraphModule, builder: Builder[H, N]) -> N:
    """Convert a whole graph, and return what the builder makes of it."""
    walk, outputs = _Walk(Network(builder)), []
    with _naming_the_node(builder):
        for node in graph.graph.nodes:
            if node.op != "output":
                walk.values[node] = walk.convert(node)
        for node in results_of(graph):
            builder.label = describe(node)
            if not isinstance(value := walk.values[node], Value):
                raise Unsupported("the graph returns it, and it is not a tensor")
            outputs.append(walk.net.output(value, value_of(node).dtype))
        return builder.finish(outputs)


def dry_run(graph: GraphModule, builder: Builder[H, N]) -> tuple[dict[Node, str], set[Node]]:
    """The nodes that cannot be converted, each with the reason, and the nodes that are constant."""
    walk, reasons = _Walk(Network(builder)), {}
    with _naming_the_node(builder):
        for node in graph.graph.nodes:
            try:
                if node.op != "output":
                    walk.values[node] = walk.convert(node)
            except Unsupported as reason:
                walk.stand_in(node)
                if node.op not in ("placeholder", "get_attr"):
                    reasons[node] = str(reason)
    return reasons, {node for node, value in walk.values.items() if _data(value) is not None}


def inlined(net: Network, op: Op, body: Graph, given: Sequence[Value]) -> list[Value]:
    """Convert the body of an op, whose nodes have their examples."""
    inner = _Walk(net, (op,))
    inner.values = dict(zip(body.find_nodes(op="placeholder"), given, strict=True))
    for node in (x for x in body.nodes if x.op == "call_function"):
        inner.values[node] = inner.convert(node)
    return [inner.values[node] for node in literal(body.output_node(), 0)]


@contextlib.contextmanager
def _naming_the_node(builder: Builder[H, N]) -> Iterator[None]:
    try:
        yield
    except (Unsupported, Error) as error:
        raise Error(f"{builder.name} cannot take {builder.label}: {error}") from error


def _data(value: object) -> Runtime:
    """The tensor or tensors that a value is known to hold, or None."""
    if isinstance(value, list):
        parts = [part and part.constant for part in value]
        return None if any(part is None for part in parts) else parts
    return value.constant if isinstance(value, Value) else None


def _fits(shape: Sequence[Size], other: Sequence[Size]) -> bool:
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and not any(is_static(a, b) and a != b for a, b in pairs)


def _returned(graph: Graph) -> list[Node | None]:
    return literal(graph.output_node(), 0)


class _Walk:
    """Converts nodes in order, and keeps their results.

    Attributes:
        within: The ops whose decompositions it is in, outermost first.
        needed: In a decomposition, the nodes that the results in use depend on.
    """

    def __init__(self, net: Network, within: tuple[object, ...] = ()) -> None:
        self.net, self.within, self.needed = net, within, set[Node]()
        self.values: dict[Node, Runtime] = {}  # In the place of each tensor is a `Value`.

    def stand_in(self, node: Node) -> None:
        """Let the nodes after one that stays in PyTorch take its result as an input."""
        example = value_of(node)
        with contextlib.suppress(Unsupported):  # Then its users stay in PyTorch too.
            if isinstance(example, torch.Tensor) and self._sizes_known(example):
                self.values[node] = self._input(node)

    def _sizes_known(self, example: torch.Tensor) -> bool:
        return all(map(self.net.knows, shape_of(example)))

    def _input(self, node: Node) -> Value:
        example = value_of(node)
        if not isinstance(example, torch.Tensor) or 0 in shape_of(example):
            raise Unsupported("it is not a tensor with elements")
        return self.net.input(node.name, shape_of(example), example.dtype)

    def convert(self, node: Node) -> Value | Sequence[Value | None] | Size | float:
        net, example = self.net, value_of(node)
        if not self.within:
            net.builder.label = describe(node)
        if (tensor := constant_of(node)) is not None:
            return net.constant(tensor)
        if node.op in ("placeholder", "get_attr"):
            return self._input(node)
        if not is_pure(node):
            raise Unsupported("it is random, has a side effect or holds control flow")
        if is_number(node):
            if not net.knows(size_of(example)):
                raise Unsupported("it turns a tensor into a Python number")
            return size_of(example)
        if missing := [x for x in node.all_input_nodes if x not in self.values]:
            raise Unsupported(f"it reads {describe(missing[0])}, which the engine cannot be given")
        if node.target is operator.getitem:
            return operator.getitem(*self._converted(node.args))
        if (folded := self._fold(node)) is not None:
            return folded
        if not qdq.is_qdq(node) and any(map(_is_float8, [node, *node.all_input_nodes])):
            raise Unsupported("it works on FP8 values, which engines take only in a Q or a DQ")
        if node.target is qdq.CHOOSE:  # Its results never become tensors in the engine.
            return CONVERTERS[node.target](net, *self._converted(node.args))
        first = next((x for x in tree_leaves(example) if isinstance(x, torch.Tensor)), None)
        if first is None:
            raise Unsupported("its result is not a tensor")
        if not self._sizes_known(first):
            raise Unsupported("the shape of its result depends on the data")
        if 0 in shape_of(first):
            if self.within and first is example and is_static(*shape_of(first)):
                return net.constant(torch.empty(shape_of(first), dtype=first.dtype))
            raise Unsupported("its result is empty")
        net.node, net.shape, net.dtype = node, shape_of(first), net.compute_type(first.dtype)
        net.reads = reads = set() if first is example else self._reads(node)
        if any(torch.is_tensor(example[i]) and 0 in shape_of(example[i]) for i in reads):
            raise Unsupported("one of its results is empty")
        has_converter = node.target in CONVERTERS
        result = self._by_converter(node) if has_converter else self._by_decomposition(node, reads)
        if isinstance(result, Value):
            return self._checked(result, example)
        if any(i >= len(result) for i in reads):
            raise Unsupported("only its first result can be converted")
        pairs = enumerate(zip(result, example, strict=False))
        return [self._checked(x, like) if i in reads else None for i, (x, like) in pairs]

    def _reads(self, node: Node) -> set[int]:
        """The positions of the results that are used, of an op that has several."""
        users = [user for user in node.users if not self.within or user in self.needed]
        count = len(value_of(node))
        if all(user.target is operator.getitem for user in users):
            return {literal(user, 1) % count for user in users}
        return set(range(count))

    def _by_converter(self, node: Node) -> Runtime:
        net, given = self.net, arguments(node).values() if schema_of(node) else node.args
        try:
            return CONVERTERS[node.target](net, *self._converted(given))
        except AttributeError as error:
            if error.obj is not net and error.obj is not net.builder:
                raise
            hint = suggestion(str(error.name), [n for n in dir(error.obj) if n[0] != "_"])
            raise Error(f"There is no primitive {error.name!r}. {hint}") from error

    def _by_decomposition(self, node: Node, reads: Collection[int]) -> Runtime:
        """The first of PyTorch's decompositions that converts whole, recursively."""
        reasons = []
        for one in decompositions(node.target) if self.within.count(node.target) < 2 else ():
            try:
                return self._inline(node, traced(node, one), reads)
            except Unsupported as reason:
                reasons.append(f"{reason}" if self.within else f"in its decomposition, {reason}")
        raise Unsupported(next(iter(reasons), f"qfx has no converter for {node.target}"))

    def _inline(self, node: Node, graph: Graph, reads: Collection[int]) -> Runtime:
        single = isinstance(value_of(node), torch.Tensor)
        results = [x if single or i in reads else None for i, x in enumerate(_returned(graph))]
        for x, like in zip(results, tree_leaves(value_of(node)), strict=False):
            if x and not _fits(shape_of(value_of(x)), shape_of(like)):
                raise Unsupported("a result has another shape")
        inner = _Walk(self.net, (*self.within, node.target))
        given = (self.values[x] for x in tensor_inputs(node))
        inner.values = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        inner.needed = set(filter(None, results))
        for x in reversed(graph.nodes):
            inner.needed.update(x.all_input_nodes if x in inner.needed else ())
        for x in graph.nodes:
            if x in inner.needed and x not in inner.values:
                inner.values[x] = inner.convert(x)
        values = inner._converted(results)
        return values[0] if single else values

    def _converted(self, args: Iterable[Argument]) -> list[Runtime]:
        return map_arg(list(args), self.values.__getitem__)

    def _checked(self, value: Value, example: torch.Tensor) -> Value:
        """Check a converter's shape, and adopt the graph's size expressions, which are simpler."""
        shape = shape_of(example)
        if not _fits(value.shape, shape):
            raise Error(f"its converter made shape {value.shape} instead of {shape}.")
        value = self.net.cast(value, example.dtype)
        return value if value.shape == shape else Value(lambda: value.handle, shape, value.dtype)

    def _fold(self, node: Node) -> Value | list[Value] | None:
        """Constant folding. A DQ is not folded, or the engine would get float weights."""
        inputs = {x: self.values[x] for x in node.all_input_nodes}
        known = {x: v if isinstance(v, int | float) else _data(v) for x, v in inputs.items()}
        if qdq.is_dequantize(node) or any(value is None for value in known.values()):
            return None
        assert callable(node.target)
        kwargs = {**node.kwargs, **({"device": "cpu"} if "device" in node.kwargs else {})}
        result = node.target(*map_arg(node.args, known.get), **map_arg(kwargs, known.get))
        if isinstance(result, torch.Tensor):
            return self.net.constant(result)
        return [self.net.constant(part) for part in result]
