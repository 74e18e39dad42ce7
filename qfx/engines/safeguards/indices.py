"""Indices out of range, which PyTorch refuses, and to which engines answer with any numbers."""

import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qfx.errors import Error, summary
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import (
    add_call,
    arguments,
    constant_of,
    is_pure,
    op_of,
    operand,
    reachable,
    schema_of,
    size_at,
    value_of,
)
from qfx.ir.roles import is_lookup
from qfx.ir.types import Function, Runtime

aten = torch.ops.aten
_FLAT = (aten.take, aten.put)
_FROM_THE_END = (aten.index_fill, aten.take_along_dim, *_FLAT)


class _Use(NamedTuple):
    """Indices into an axis of a tensor, or with None into all its elements.

    Some ops take `negative` ones, which count from the end.
    """

    indices: Node
    of: Node
    axis: int | None
    negative: bool


def _uses(node: Node) -> Iterator[_Use]:
    given = arguments(node) if schema_of(node) and node.args else {}
    indices = given.get("index", given.get("indices"))
    if isinstance(indices, list | tuple):
        axis = 0
        for x in indices:
            masks = x and value_of(x).dtype in (torch.bool, torch.uint8)
            if isinstance(x, Node) and not masks:
                yield _Use(x, operand(node), axis, True)
            axis += value_of(x).ndim if masks else 1
    elif isinstance(indices, Node) and torch.is_tensor(value_of(indices)):
        if is_lookup(node):
            yield _Use(indices, operand(node), 0, False)
        elif "dim" in given or op_of(node) in _FLAT:
            yield _Use(indices, operand(node), given.get("dim"), op_of(node) in _FROM_THE_END)


def limit(x: Node) -> int | None:
    """The rows of the smallest table in which these very values are looked up."""
    sizes = [value_of(user.args[0]).shape[0] for user in x.users if _looks_up(user, x)]
    sizes += [limit(user) for user in x.users if user.target is aten.reshape.default]
    return min((size for size in sizes if isinstance(size, int)), default=None)


def _looks_up(node: Node, x: Node) -> bool:
    return is_lookup(node) and node.args[1] is x


def clamp(graph: GraphModule, checked: Collection[Node]) -> list[Node]:
    """Bring all indices into range, and return for each tensor of them whether that changed it.

    `checked` are the inputs that are within their `limit`.
    """
    nodes, alarms = list(graph.graph.nodes), []
    varying = reachable((x for x in nodes if _varies(x)), lambda x: x.users)
    safe = reachable(checked, lambda x: (y for y in x.users if y.target is aten.reshape.default))
    for node in nodes:
        for x, tensor, axis, negative in _uses(node):
            if is_lookup(node) and x in safe:
                continue
            if axis is None or not value_of(tensor).ndim:
                tensor, axis = add_call(node, aten.reshape.default, tensor, [-1]), 0
                tensor.meta["val"] = value_of(operand(node)).reshape(-1)
            size = value_of(tensor).shape[axis]
            if x not in varying and isinstance(size, int) and _fits(_value(x), size, negative):
                continue
            inside = _clamped(node, x, size_at(node, tensor, axis), negative)
            alarms.append(
                add_call(node, aten.any.default, add_call(node, aten.ne.Tensor, x, inside))
            )
            _replace(node, x, inside)
    return alarms


def _varies(node: Node) -> bool:
    return constant_of(node) is None and not is_pure(node)


def _value(node: Node) -> Runtime:
    @functools.cache
    def of(x: Node) -> Runtime:
        if not callable(x.target):
            return constant_of(x)
        return x.target(*map_arg(x.args, of), **map_arg(x.kwargs, of))

    return of(node)


def _fits(indices: torch.Tensor, size: int, negative: bool) -> bool:
    return bool(((indices >= -size * negative) & (indices < size)).all())


def _clamped(before: Node, x: Node, size: int | Node, negative: bool) -> Node:
    def compute(op: Function, *args: Runtime) -> Runtime:
        return op(*args) if isinstance(size, int) else add_call(before, op, *args)

    low = compute(operator.mul, size, -1) if negative else 0
    return add_call(before, aten.clamp.default, x, low, compute(operator.sub, size, 1))


def _replace(node: Node, old: Node, new: Node) -> None:
    """Among the indices alone, and there only once: a tensor may index itself, or two axes."""
    names = list(arguments(node))
    at = names.index("index" if "index" in names else "indices")
    given = node.args[at]
    if isinstance(given, list | tuple):
        first = given.index(old)
        node.update_arg(at, [*given[:first], new, *given[first + 1 :]])
    else:
        node.update_arg(at, new)


def checking(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
    """A step that names the op whose index is out of range."""
    try:
        return compute(*args)
    except (IndexError, RuntimeError) as error:
        if is_lookup(node):
            low, high = map(int, args[1].aminmax())
            raise Error(
                f"{describe(node)} has {len(args[0])} rows, but got indices from {low} to {high}. "
                "Check that the tokenizer is the model's own, and that the input is not too long."
            ) from error
        if any(_uses(node)):
            raise Error(f"{describe(node)} got {summary(error)}. Check the inputs.") from error
        raise
