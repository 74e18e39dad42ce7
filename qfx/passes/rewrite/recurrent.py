"""Canonicalize's rewrite of recurrent layers as linear ones, which every engine has in int8."""

import functools
import operator
from collections.abc import Callable

import torch
from torch.fx import Node

from qfx.ir import private
from qfx.ir.edit import add_call, arguments, literal, replace, value_of
from qfx.ir.private import Op

aten = torch.ops.aten
MOST_STEPS = 256
"""Over all layers and directions. Each step is a dozen nodes, so longer ones stay whole."""

Call = functools.partial[Node]
State = list[Node]
Cell = Callable[[Call, Node, Node, State], State]


def _gates(call: Call, x: Node, count: int) -> list[Node]:
    parts = call(aten.chunk.default, x, count, -1)
    return [call(operator.getitem, parts, i) for i in range(count)]


def _lstm(call: Call, x: Node, h: Node, state: State) -> State:
    admit, keep, candidate, emit = _gates(call, call(aten.add.Tensor, x, h), 4)
    kept = call(aten.mul.Tensor, call(aten.sigmoid.default, keep), state[1])
    candidate = call(aten.tanh.default, candidate)
    new = call(aten.mul.Tensor, call(aten.sigmoid.default, admit), candidate)
    cell = call(aten.add.Tensor, kept, new)
    squashed = call(aten.tanh.default, cell)
    return [call(aten.mul.Tensor, call(aten.sigmoid.default, emit), squashed), cell]


def _gru(call: Call, x: Node, h: Node, state: State) -> State:
    xs, hs = _gates(call, x, 3), _gates(call, h, 3)
    reset, keep = (call(aten.sigmoid.default, call(aten.add.Tensor, xs[i], hs[i])) for i in (0, 1))
    new = call(aten.add.Tensor, xs[2], call(aten.mul.Tensor, reset, hs[2]))
    new = call(aten.tanh.default, new)
    kept = call(aten.mul.Tensor, keep, call(aten.sub.Tensor, state[0], new))
    return [call(aten.add.Tensor, new, kept)]


def _plain(op: Op, call: Call, x: Node, h: Node, state: State) -> State:
    return [call(op, call(aten.add.Tensor, x, h))]


def _unroll(cell: Cell, node: Node) -> None:
    """One linear for a layer's input at all steps, then one for its state at each step."""
    given = arguments(node)
    x, time, directions = given["input"], int(given["batch_first"]), 1 + given["bidirectional"]
    steps, runs = value_of(x).shape[time], given["num_layers"] * directions
    if not isinstance(steps, int) or steps * runs > MOST_STEPS or given["train"]:
        return
    call, each = functools.partial(add_call, node), len(given["params"]) // runs
    initial = given["hx"] if isinstance(given["hx"], list | tuple) else [given["hx"]]
    finals, halves = [], []
    for run in range(runs):
        own, recurrent, *rest = given["params"][run * each : (run + 1) * each]
        biases = [rest.pop(0) if given["has_biases"] else None for _ in range(2)]
        inputs = call(aten.linear.default, x, own, biases[0])
        state, outputs = [call(aten.select.int, part, 0, run) for part in initial], {}
        for step in range(steps)[:: -1 if run % directions else 1]:
            h = call(aten.linear.default, state[0], recurrent, biases[1])
            state = cell(call, call(aten.select.int, inputs, time, step), h, state)
            if rest:
                state[0] = call(aten.linear.default, state[0], rest[0], None)
            outputs[step] = state[0]
        finals.append(state)
        halves.append(call(aten.stack.default, [outputs[step] for step in range(steps)], time))
        if len(halves) == directions:
            x, halves = call(aten.cat.default, halves, -1) if halves[1:] else halves[0], []
    stacked = [call(aten.stack.default, list(parts), 0) for parts in zip(*finals, strict=True)]
    for user in list(node.users):
        replace(user, [x, *stacked][literal(user, 1)])
    node.graph.erase_node(node)


def _step(cell: Cell, node: Node) -> None:
    given = arguments(node)
    call, several = functools.partial(add_call, node), isinstance(given["hx"], list | tuple)
    state = list(given["hx"]) if several else [given["hx"]]
    x = call(aten.linear.default, given["input"], given["w_ih"], given["b_ih"])
    state = cell(call, x, call(aten.linear.default, state[0], given["w_hh"], given["b_hh"]), state)
    for user in list(node.users) if several else ():
        replace(user, state[literal(user, 1)])
    replace(node, state[0])


_CELLS: dict[Op, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: functools.partial(_plain, aten.tanh.default),
    aten.rnn_relu.input: functools.partial(_plain, aten.relu.default),
}
UNROLLINGS = {op: functools.partial(_unroll, cell) for op, cell in _CELLS.items()}
UNROLLINGS |= {
    getattr(aten, f"{private.name_of(op)}_cell").default: functools.partial(_step, cell)
    for op, cell in _CELLS.items()
}
