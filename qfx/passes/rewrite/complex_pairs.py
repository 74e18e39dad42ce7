"""Complex products between real tensors, as in some rotary embeddings, in real arithmetic."""

import functools
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from qfx.ir.edit import add_call, op_of, operand, replace, value_of

aten = torch.ops.aten
_ALIKE = (aten.unsqueeze, aten.slice, aten.select, aten.reshape, aten.view, aten.transpose)
_UNCHANGED = (aten.alias, aten.clone, aten.contiguous, aten.to, aten._to_copy)
Pair = tuple[Node, Node]


def without_complex(graph: Graph) -> None:
    """Replace each `view_as_real` before which all complex ops are known."""

    @functools.cache
    def known(x: Node) -> Pair:
        return _parts(x, known)

    for end in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        if _is_known(operand(end)):
            replace(end, add_call(end, aten.stack.default, list(known(operand(end))), -1))


def _is_complex(x: object) -> bool:
    return torch.is_tensor(value_of(x)) and value_of(x).is_complex()


def _is_known(x: Node) -> bool:
    if op_of(x) in (aten.view_as_complex, aten.polar):
        return True
    same = op_of(x) in (*_ALIKE, *_UNCHANGED) and value_of(x).dtype == value_of(x.args[0]).dtype
    plain = same or (x.target is aten.mul.Tensor and not isinstance(x.args[1], complex))
    return plain and all(map(_is_known, filter(_is_complex, x.all_input_nodes)))


def _parts(x: Node, known: Callable[[Node], Pair]) -> Pair:
    call, times = functools.partial(add_call, x), functools.partial(add_call, x, aten.mul.Tensor)
    if op_of(x) is aten.view_as_complex:
        return call(aten.select.int, operand(x), -1, 0), call(aten.select.int, operand(x), -1, 1)
    if op_of(x) is aten.polar:
        size, angle = x.args
        return times(size, call(aten.cos.default, angle)), times(
            size, call(aten.sin.default, angle)
        )
    first = next(filter(_is_complex, x.all_input_nodes))
    a, b = known(first)
    if op_of(x) in _UNCHANGED:
        return a, b
    if op_of(x) in _ALIKE:
        assert callable(x.target)
        return call(x.target, a, *x.args[1:]), call(x.target, b, *x.args[1:])
    other = x.args[x.args[0] is first]
    if not (isinstance(other, Node) and _is_complex(other)):
        return times(a, other), times(b, other)
    c, d = known(other)
    real = call(aten.sub.Tensor, times(a, c), times(b, d))
    return real, call(aten.add.Tensor, times(a, d), times(b, c))
