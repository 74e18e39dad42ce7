"""The table of converters, and the walk that applies it to a graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qfx.converters import varying_groups
from qfx.converters.builder import OPS, Builder, Size, Unsupported, Value
from qfx.converters.network import Network, is_static, simplest
from qfx.errors import Error
from qfx.ir import qdq
from qfx.ir.edit import arguments, constant_of, is_pure, schema_of, value_of
from qfx.ir.origin import describe
from qfx.ir.roles import role_of
from qfx.ir.spelling import nearest, suggestion

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[Any, Callable[..., Any]] = {}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def converter(*ops: Any) -> Callable[[Converter], Converter]:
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


def _aten(name: str) -> Any:
    base, _, overload = name.partition(".")
    if (op := getattr(torch.ops.aten, base, None)) is None:
        names = [n[6:].partition(".")[0] for n in torch._C._dispatch_get_all_op_names()]
        near = nearest(base, names)
        raise Error(f"ATen has no op {base!r}. " + (f"Did you mean {near!r}?" if near else ""))
    if (overload := overload or "default") not in op.overloads():
        raise Error(f"{op} has no overload {overload!r}. {suggestion(overload, op.overloads())}")
    return getattr(op, overload)


def size_of(size: Any) -> Size:
    return size if isinstance(size, int | float) else simplest(size.node.expr)


def shape_of(example: torch.Tensor) -> tuple[Size, ...]:
    return tuple(map(size_of, example.shape))


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), _NUMBERS)


def build(graph: GraphModule, builder: Builder) -> Any:
    """Convert a whole graph, and return what the builder makes of it."""
    walk = _Walk(builder)
    results: Any = graph.graph.output_node().args[0]
    outputs = []
    try:
        for node in graph.graph.nodes:
            if node.op != "output":
                walk.values[node] = walk.convert(node)
        for node in results:
            builder.label = describe(node)
            if not isinstance(walk.values[node], Value):
                raise Unsupported("the graph returns it, and it is not a tensor")
            outputs.append(walk.net.output(walk.values[node], value_of(node).dtype))
        return builder.finish(outputs)
    except (Unsupported, Error) as error:
        raise Error(f"{builder.name} cannot take {builder.label}: {error}") from error


def dry_run(graph: GraphModule, builder: Builder) -> tuple[dict[Node, str], set[Node]]:
    """Why each node that cannot be converted cannot be, and the nodes that are constants."""
    walk, reasons = _Walk(builder), {}
    for node in graph.graph.nodes:
        try:
            if node.op != "output":
                walk.values[node] = walk.convert(node)
        except Unsupported as reason:
            walk.stand_in(node)
            if node.op not in ("placeholder", "get_attr"):
                reasons[node] = str(reason)
        except Error as error:
            raise Error(f"{builder.name} cannot take {builder.label}: {error}") from error
    return reasons, {node for node, value in walk.values.items() if _data(value) is not None}


def _data(value: Any) -> Any:
    """The tensor or tensors that a value is known to hold."""
    if isinstance(value, list):
        parts = [_data(part) for part in value]
        return None if any(part is None for part in parts) else parts
    return value.constant if isinstance(value, Value) else None


class _Checked(Network):
    """Refuses a converter's misspelt op, which a builder would take for one that it lacks."""

    def unary(self, op: str, x: Value) -> Value:
        return self._spelt("unary", op, super().unary, op, x)

    def binary(self, op: str, a: Any, b: Any) -> Value:
        return self._spelt("binary", op, super().binary, op, a, b)

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        return self._spelt("reduce", op, super().reduce, op, x, axes)

    def fused(
        self, primitive: Callable[..., Any], shape: Sequence[Size], *args: Any
    ) -> Value | None:
        result = super().fused(primitive, shape, *args)
        lacking = result is None and primitive == self.builder.activation
        if lacking and nearest(args[0], OPS["activation"]) not in (None, args[0]):
            raise _unknown("activation", args[0])
        return result

    def _spelt(self, primitive: str, op: str, call: Callable[..., Value], *args: Any) -> Value:
        if op in OPS[primitive]:
            return call(*args)
        # Our ONNX builders pass any name on, so ONNX itself must know it.
        ours = getattr(self.builder, primitive).__module__.startswith("qfx.")
        if ours and not _in_onnx(f"Reduce{op.capitalize()}" if primitive == "reduce" else op):
            raise _unknown(primitive, op)
        try:
            return call(*args)
        except (Unsupported, LookupError, AttributeError) as error:
            if isinstance(error, Unsupported) and not nearest(op, OPS[primitive]):
                raise  # It may be another builder's own.
            raise _unknown(primitive, op) from error


def _in_onnx(op: str) -> bool:
    from onnx import defs

    return defs.has(op[:1].upper() + op[1:])


def _unknown(primitive: str, op: str) -> Error:
    return Error(f"`{primitive}` has no op {op!r}. {suggestion(op, OPS[primitive])}")


def _converter_of(node: Node) -> Callable[..., Any]:
    role = role_of(node)
    if role in ("conv", "conv_transpose") and isinstance(arguments(node).get("groups"), Node):
        return varying_groups.conv if role == "conv" else varying_groups.conv_transpose
    return CONVERTERS[node.target]


class _Walk:
    def __init__(self, builder: Builder) -> None:
        self.net = _Checked(builder)
        self.values: dict[Node, Any] = {}

    def stand_in(self, node: Node) -> None:
        """Let the nodes after one that stays in PyTorch take its result as an input."""
        example = value_of(node)
        try:
            if isinstance(example, torch.Tensor) and self._sizes_known(example):
                self.values[node] = self._input(node)
        except Unsupported:
            pass  # Then its users stay in PyTorch too.

    def _sizes_known(self, example: torch.Tensor) -> bool:
        return all(map(self.net.knows, shape_of(example)))

    def _input(self, node: Node) -> Value:
        example = value_of(node)
        if not isinstance(example, torch.Tensor) or 0 in shape_of(example):
            raise Unsupported("it is not a tensor with elements")
        return self.net.input(node.name, shape_of(example), example.dtype)

    def convert(self, node: Node) -> Any:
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
            return self.values[node.args[0]][node.args[1]]  # type: ignore[index]
        if (folded := self._fold(node)) is not None:
            return folded
        if node.target not in CONVERTERS:
            raise Unsupported(f"qfx has no converter for {node.target}")
        if node.target is qdq.CHOOSE:  # Its results are no tensors of the engine's.
            return CONVERTERS[node.target](net, *map_arg(list(node.args), self.values.__getitem__))
        first = example if isinstance(example, torch.Tensor) else example[0]
        if not self._sizes_known(first):
            raise Unsupported("the shape of its result depends on the data")
        if 0 in shape_of(first):
            raise Unsupported("its result is empty")
        net.shape, net.dtype = shape_of(first), net.compute_type(first.dtype)
        given = arguments(node).values() if schema_of(node) else node.args
        try:
            result = _converter_of(node)(net, *map_arg(list(given), self.values.__getitem__))
        except AttributeError as error:
            if error.obj is not net and error.obj is not net.builder:
                raise
            hint = suggestion(str(error.name), [n for n in dir(error.obj) if n[0] != "_"])
            raise Error(f"There is no primitive {error.name!r}. {hint}") from error
        if isinstance(result, Value):
            return self._checked(result, example)
        if any(user.args[1] >= len(result) for user in node.users):  # type: ignore[operator]
            raise Unsupported("only its first result can be converted")
        return [self._checked(*pair) for pair in zip(result, example, strict=False)]

    def _checked(self, value: Value, example: torch.Tensor) -> Value:
        """The graph's own expressions for the sizes are the simplest, so go on with those."""
        shape = shape_of(example)
        pairs = zip(value.shape, shape, strict=False)
        if value.rank != len(shape) or any(is_static(a, b) and a != b for a, b in pairs):
            raise Error(f"its converter made shape {value.shape} instead of {shape}.")
        value = self.net.cast(value, example.dtype)
        return value if value.shape == shape else Value(lambda: value.handle, shape, value.dtype)

    def _fold(self, node: Node) -> Any:
        known = {}
        for x in node.all_input_nodes:
            value = self.values[x]
            known[x] = value if isinstance(value, int | float) else _data(value)
            if known[x] is None or isinstance(value, sympy.Basic):
                return None
        if qdq.is_dequantize(node):
            return None
        kwargs = {**node.kwargs, **({"device": "cpu"} if "device" in node.kwargs else {})}
        result = node.target(*map_arg(node.args, known.get), **map_arg(kwargs, known.get))  # type: ignore[operator]
        if isinstance(result, torch.Tensor):
            return self.net.constant(result)
        return [self.net.constant(part) for part in result]
