"""A recurrence for any number of tokens, from the model's code for one.

That code is traced with all tokens as rows of one batch, and with each state between two marks.
Only what leads from one mark to the other must then go token by token, and becomes a `scan`.
"""

import functools
import operator
from collections.abc import Collection

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from qfx.errors import Error
from qfx.ir.analysis import shapes
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import add_call, literal, op_of, operand, prune, reachable, readers, value_of
from qfx.ir.ops import scan
from qfx.ir.types import Runtime

aten = torch.ops.aten
_CHECK = aten._assert_tensor_metadata.default
_LIBRARY = torch.library.Library("qfx_marks", "DEF")
_LIBRARY.define("before(Tensor state, SymInt tokens) -> Tensor")
_LIBRARY.define("after(Tensor state, Tensor new) -> Tensor")
torch.library.register_fake(
    "qfx_marks::before", lambda x, n: x.new_empty(x.shape[0] * n, *x.shape[1:]), lib=_LIBRARY
)
torch.library.register_fake("qfx_marks::after", lambda x, _: x.new_empty(x.shape), lib=_LIBRARY)
BEFORE, AFTER = torch.ops.qfx_marks.before.default, torch.ops.qfx_marks.after.default
"""The state that each token starts from, as (rows × tokens, …), and what the last one leaves."""


def close(graph: GraphModule) -> None:
    """Put a loop in the place of each pair of marks."""
    if not (ends := graph.graph.find_nodes(op="call_function", target=AFTER)):
        return
    for check in graph.graph.find_nodes(op="call_function", target=_CHECK):
        graph.graph.erase_node(check)  # Each would have its operand kept for every token.
    for end in sorted(ends, key=lambda node: operand(node, 1)):
        starts = [x for x in operand(end).users if x.target is BEFORE]
        if starts:
            _Loop(starts[0], end).insert()
        else:
            raise Error(f"{describe(end)} writes a state that it never reads.")
        shapes.complete(graph)
    prune(graph)


def _tensors(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if not isinstance(value_of(x), torch.SymInt)]


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


class _Loop:
    def __init__(self, start: Node, end: Node) -> None:
        self._start, self._end, self._new = start, end, operand(end, 1)
        self._rows = _expression(value_of(start).shape[0])
        self._later = reachable([start], readers)
        self._core = (self._later & reachable([self._new], _tensors)) - {start}
        if odd := next((x for x in sorted(self._core) if not scan.may_hold(x.target)), None):
            raise Error(f"{describe(odd)} lies inside a loop over tokens, which cannot hold it.")
        if value_of(start).ndim > 2:
            self._take_in_large_tensors()

    def _take_in_large_tensors(self) -> None:
        """Outside, one that is as large as the state would be held for every token at once."""
        inside = {self._start, *self._core}
        others = self._start.graph.find_nodes(op="call_function", target=BEFORE)
        theirs = reachable((x for x in others if x is not self._start), readers)
        for node in sorted(self._later - inside - theirs):
            sources = _tensors(node)
            ready = all(x in inside or x not in self._later for x in sources)
            large = any(x in inside and self._is_large(x) for x in sources)
            if ready and large and scan.may_hold(node.target):
                inside.add(node)
        for node in sorted(reachable(inside, _tensors) - inside - theirs, reverse=True):
            if scan.may_hold(node.target) and self._is_large(node) and inside >= {*readers(node)}:
                inside.add(node)
        self._core = inside - {self._start}

    def _is_large(self, node: Node) -> bool:
        size, own = (sympy.Mul(*map(_expression, value_of(x).shape)) for x in (node, self._start))
        return bool((ratio := size / own).is_Number and ratio >= 1)

    def _per_row(self, size: int | torch.SymInt, node: Node) -> int:
        if not (ratio := _expression(size) / self._rows).is_Integer:
            raise Error(f"{describe(node)} mixes the rows of a batch inside a loop over tokens.")
        return int(ratio)

    def _split(self, node: Node) -> list[int]:
        """A tensor's shape for one token of one row."""
        first, *rest = value_of(node).shape
        if not all(isinstance(size, int) for size in rest):
            raise Error(f"{describe(node)} does not have its rows first, in a loop over tokens.")
        return [self._per_row(first, node), *rest]

    def insert(self) -> None:
        inside = [self._start, *sorted(self._core)]
        read = (x for node in inside[1:] for x in _tensors(node))
        given = [x for x in dict.fromkeys([*read, self._new]) if x not in inside]
        steps = [x for x in given if not all(isinstance(n, int) for n in value_of(x).shape)]
        fixed = [x for x in given if x not in steps]
        made = [x for x in inside if x.users.keys() - {*inside, self._end}]
        body = scan.text_of(self._body(steps, fixed, made))

        state, tokens = operand(self._start), literal(self._start, 1)
        after = max([self._start, *given]).next
        call = functools.partial(_add_like, self._end, after)
        rows = call(aten.sym_size.int, state, 0)
        steps = [call(aten.reshape.default, x, [rows, tokens, *self._split(x)]) for x in steps]
        loop = call(scan.SCAN, body, [state], steps, fixed)
        self._end.replace_all_uses_with(call(operator.getitem, loop, 0))
        for i, node in enumerate(made, 1):
            first, *rest = self._split(node)
            count = call(operator.mul, call(operator.mul, rows, tokens), first)
            result = call(aten.reshape.default, call(operator.getitem, loop, i), [count, *rest])
            result.meta["val"] = value_of(node)
            node.replace_all_uses_with(result, lambda user: user not in (*inside, self._end))
        for node in (self._end, *reversed(inside)):
            node.graph.erase_node(node)
        _move_after(after.prev, reachable([loop], lambda x: x.users), loop)

    def _body(self, steps: Collection[Node], fixed: Collection[Node], made: list[Node]) -> Graph:
        body = Graph()
        copies: dict[Node, Runtime] = {
            x: body.placeholder(x.name) for x in (self._start, *steps, *fixed)
        }
        rows = body.call_function(aten.sym_size.int, (copies[self._start], 0))
        for x in steps:
            copies[x] = body.call_function(aten.flatten.using_ints, (copies[x], 0, 1))

        def copy(x: Node) -> Runtime:
            if x not in copies:  # A size.
                copies[x] = body.call_function(operator.mul, (rows, self._per_row(value_of(x), x)))
            return copies[x]

        for node in sorted(self._core):
            copies[node] = body.node_copy(node, copy)
            if op_of(node) in (aten.to, aten._to_copy):  # A body names no device.
                cast = copies[node]
                cast.target, cast.kwargs = aten.to.dtype, {}
                cast.args = cast.args[0], value_of(node).dtype
            elif node.target is aten.view.default:
                copies[node].target = aten.reshape.default
        split: list[Runtime] = [(copies[x], [rows, *self._split(x)]) for x in made]
        body.output(
            [copies[self._new], *(body.call_function(aten.reshape.default, x) for x in split)]
        )
        return body


def _add_like(origin: Node, before: Node, op: Runtime, *args: Runtime) -> Node:
    node = add_call(before, op, *args)
    node.meta = {"nn_module_stack": origin.meta["nn_module_stack"]}
    return node


def _move_after(last: Node, nodes: Collection[Node], first: Node) -> None:
    """Those of the nodes that stand before `first` go after `last`, in their order."""
    for node in sorted((x for x in nodes if x < first), reverse=True):
        last.append(node)
