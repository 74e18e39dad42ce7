"""The table of converters, and the walk that applies it to a graph."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg

from qfx.converters.builder import Builder, H, N, Size, Unsupported, Value
from qfx.converters.network import Network, is_static, simplest
from qfx.errors import Error
from qfx.ir import qdq
from qfx.ir.edit import arguments, constant_of, is_pure, literal, results_of, schema_of, value_of
from qfx.ir.origin import describe
from qfx.ir.spelling import nearest, suggestion
from qfx.ir.types import Function, Op, Runtime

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
        names = [n[6:].partition(".")[0] for n in torch._C._dispatch_get_all_op_names()]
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


def build(graph: GraphModule, builder: Builder[H, N]) -> N:
    """Convert a whole graph, and return what the builder makes of it."""
    walk, outputs = _Walk(builder), []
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
    walk, reasons = _Walk(builder), {}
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


@contextlib.contextmanager
def _naming_the_node(builder: Builder[H, N]) -> Iterator[None]:
    try:
        yield
    except (Unsupported, Error) as error:
        raise Error(f"{builder.name} cannot take {builder.label}: {error}") from error


def _data(value: object) -> Runtime:
    """The tensor or tensors that a value is known to hold, or None."""
    if isinstance(value, list):
        parts = [part.constant for part in value]
        return None if any(part is None for part in parts) else parts
    return value.constant if isinstance(value, Value) else None


class _Walk:
    """Converts nodes in order, and keeps their results."""

    def __init__(self, builder: Builder) -> None:
        self.net = Network(builder)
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

    def convert(self, node: Node) -> Value | list[Value] | Size | float:
        net, example = self.net, value_of(node)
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
        if node.target not in CONVERTERS:
            raise Unsupported(f"qfx has no converter for {node.target}")
        if node.target is qdq.CHOOSE:  # Its results never become tensors in the engine.
            return CONVERTERS[node.target](net, *self._converted(node.args))
        first = example if isinstance(example, torch.Tensor) else example[0]
        if not self._sizes_known(first):
            raise Unsupported("the shape of its result depends on the data")
        if 0 in shape_of(first):
            raise Unsupported("its result is empty")
        net.shape, net.dtype = shape_of(first), net.compute_type(first.dtype)
        given = arguments(node).values() if schema_of(node) else node.args
        try:
            result = CONVERTERS[node.target](net, *self._converted(given))
        except AttributeError as error:
            if error.obj is not net and error.obj is not net.builder:
                raise
            hint = suggestion(str(error.name), [n for n in dir(error.obj) if n[0] != "_"])
            raise Error(f"There is no primitive {error.name!r}. {hint}") from error
        if isinstance(result, Value):
            return self._checked(result, example)
        if any(literal(user, 1) >= len(result) for user in node.users):
            raise Unsupported("only its first result can be converted")
        return [self._checked(*pair) for pair in zip(result, example, strict=False)]

    def _converted(self, args: Iterable[Argument]) -> list[Runtime]:
        return map_arg(list(args), self.values.__getitem__)

    def _checked(self, value: Value, example: torch.Tensor) -> Value:
        """Check a converter's shape, and adopt the graph's size expressions, which are simpler."""
        shape = shape_of(example)
        pairs = zip(value.shape, shape, strict=False)
        if value.rank != len(shape) or any(is_static(a, b) and a != b for a, b in pairs):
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
