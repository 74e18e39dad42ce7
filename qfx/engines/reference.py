"""Running a Q/DQ graph in PyTorch without holding its weights in float."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir import run as interpreter
from qfx.ir.edit import arguments, constant_of, value_of
from qfx.ir.numbers import blocks, qdq
from qfx.ir.ops.experts import EXPERTS, routed
from qfx.ir.types import Function, Runtime

aten = torch.ops.aten
_AT_ONCE = 2**19
_WEIGHTS: dict[object, int] = {aten.linear.default: 1, aten.embedding.default: 0, EXPERTS: 1}


def run(
    graph: GraphModule, inputs: Sequence[Runtime], step: interpreter.Step = interpreter.plain
) -> Runtime:
    """A matrix is dequantized only when a layer reads it, and some rows at a time."""

    def sparing(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
        if _has_rows(node):
            return _Matrix(node, args)
        if node.target in _WEIGHTS and isinstance(args[_WEIGHTS[node.target]], _Matrix):
            own = (
                _experts
                if node.target is EXPERTS
                else _linear
                if _WEIGHTS[node.target]
                else _lookup
            )
            compute = functools.partial(own, compute)
        return step(node, args, compute)

    return interpreter.run(graph, inputs, sparing)


def _has_rows(node: Node) -> bool:
    """Whether it is the DQ of a weight whose rows stand alone, and which only such layers read."""
    if not qdq.is_dequantize(node) or constant_of(node.args[0]) is None or value_of(node).ndim != 2:
        return False
    given = arguments(node)
    by_rows = given.get("axis") in (None, 1 if given.get("block") else 0)
    places = ((x, _WEIGHTS.get(x.target)) for x in node.users)
    readers = all(
        i is not None and x.args[i] is node and x.args.count(node) == 1 for x, i in places
    )
    vectors = any(value_of(x).ndim == 1 for x in node.all_input_nodes)
    return by_rows and readers and not (vectors and qdq.format_in(node).packed)


@dataclasses.dataclass
class _Matrix:
    node: Node
    args: Sequence[Runtime]

    def rows(self, index: "slice[int, int, None] | Tensor") -> Tensor:
        count, kwargs = len(self.args[0]), dict(self.node.kwargs)
        args = [x[index] if getattr(x, "shape", ())[:1] == (count,) else x for x in self.args]
        if kwargs.get("shape") is not None:
            kwargs["shape"] = [len(args[0]), value_of(self.node).shape[1]]
        op: Runtime = self.node.target
        if op is qdq.DQ_PER_CHANNEL:  # PyTorch's op would make three temporaries.
            op, args = blocks.dequantize, [*args[:4], None, *args[4:]]
        return op(*args, **kwargs)


def _linear(compute: Function, x: Tensor, weight: _Matrix, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = value_of(weight.node).shape
    count = max(_AT_ONCE // max(inputs, 1), 1)
    result = x.new_empty(*x.shape[:-1], outputs)  # Pieces would keep the heap from shrinking.
    for rows in (slice(start, start + count) for start in range(0, outputs, count)):
        own = bias if bias is None else bias.expand(outputs)[rows]
        result[..., rows] = compute(x, weight.rows(rows), own)
    return result


def _experts(_: Function, x: Tensor, weight: _Matrix, chosen: Tensor, count: int) -> Tensor:
    return routed(x, weight.rows, chosen, value_of(weight.node).shape[0] // count)


def _lookup(compute: Function, table: _Matrix, indices: Tensor, *_: object) -> Tensor:
    return table.rows(indices.flatten()).view(*indices.shape, value_of(table.node).shape[1])
