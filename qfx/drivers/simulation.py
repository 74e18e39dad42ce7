"""Running a calibrated graph as if it were converted, with some of its layers spared."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qfx.data.calls import Call
from qfx.ir.edit import constant_of, is_mutation, nodes_in, operand, value_of
from qfx.ir.module import Module
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import WEIGHTED, is_lookup, role_of
from qfx.ir.run import Step, plain, run
from qfx.ir.types import Function, Runtime
from qfx.observers import Observer
from qfx.observers.base import by_scale, qparams
from qfx.passes.base import observer_calls
from qfx.passes.quantize import per_token, uncalibrated
from qfx.passes.quantize.held_out import HeldOut


class Specs(NamedTuple):
    """What a spared op has in place of its own. With None, that tensor is in float."""

    activation: Spec | None = None
    weight: Spec | None = None


def is_correctable(op: Node) -> bool:
    return role_of(op) == "linear" and value_of(op.args[1]).ndim == 2


def result_of(graph: Module, call: Call, step: Step = plain) -> object:
    """The graph's own result, which has no cache. Nothing is written to."""

    def reading(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
        return None if is_mutation(node) else step(node, args, compute)

    outputs = run(graph, graph.signature.flatten(call.args, dict(call.kwargs)), reading)
    return graph.signature.result.build(iter(outputs))


class Simulation:
    """Each op rounds what it reads from an observer.

    Attributes:
        ops: Those that read a quantized tensor.
        room: The bytes in which it may keep rounded weights for the next run.
    """

    def __init__(self, prepared: Module, held_out: HeldOut) -> None:
        self.graph, self._without = prepared, held_out.without
        unranged = uncalibrated.find(prepared)
        self.observers = {
            call: x for call, x in observer_calls(prepared).items() if call not in unranged.calls
        }
        readers = {user for call in self.observers for user in call.users}
        self.ops = sorted(x for x in readers - unranged.layers.keys() if x.op == "call_function")
        self.room, self._weights = 0, dict[tuple[Node, Spec], Tensor]()
        self._grid = functools.cache(self._grid_of)

    def result(self, call: Call, spared: Mapping[Node, Specs]) -> object:
        ops = set(self.ops)

        def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
            if node.op == "call_module":
                returned = node in self.observers and any(x.op == "output" for x in node.users)
                return self.rounded(node, args[0], node) if returned else args[0]
            if node not in ops:
                return compute(*args)
            specs = spared.get(node)
            if is_lookup(node) and not specs and (rows := self.looked_up(node, args)) is not None:
                return rows
            own = self.map(node, args, lambda call, x: self.rounded(call, x, node, specs))
            if not specs:
                return compute(*own)
            result = compute(*self.uncorrected(node, own))
            if specs.weight and is_correctable(node) and args[0].numel():  # As `CorrectBias` will.
                mean = args[0].reshape(-1, args[0].shape[-1]).mean(0)
                return result + args[1] @ mean - own[1] @ mean
            return result

        with torch.no_grad():
            return result_of(self.graph, call, step)

    def map(
        self, op: Node, args: Sequence[Runtime], change: Callable[[Node, Tensor], Tensor]
    ) -> list[Runtime]:
        """An op's arguments, with each quantized one changed."""

        def changed(node: object, x: Runtime) -> Runtime:
            if isinstance(node, list | tuple) and nodes_in(node):
                return [changed(*pair) for pair in zip(node, x, strict=True)]
            return change(node, x) if isinstance(node, Node) and node in self.observers else x

        return [changed(*pair) for pair in zip(op.args, args, strict=True)]

    def is_weight(self, call: Node) -> bool:
        return constant_of(operand(call)) is not None

    def rounded(self, call: Node, x: Tensor, op: Node, specs: Specs | None = None) -> Tensor:
        """What an observer's call gives this op, with its own spec or else with one of `specs`."""
        spec = self.observers[call].spec if specs is None else specs[self.is_weight(call)]
        if spec is None or not x.numel():
            return x
        if (known := self._weights.get((call, spec))) is None:
            known = self._rounded(call, x, op, spec)
            if self.is_weight(call) and self.room >= known.nbytes:
                self._weights[call, spec], self.room = known, self.room - known.nbytes
        return known

    def _rounded(self, call: Node, x: Tensor, op: Node, spec: Spec) -> Tensor:
        observer = self.observers[call]
        if spec.per_token:
            return per_token.fake_quantize(x, spec, op).to(x.dtype)
        if spec.dynamic or spec != observer.spec:
            values = by_scale(x.float(), spec)
            grid = Grid.for_spec(spec, *qparams(spec, values.amin(-1), values.amax(-1)))
            return grid.fake_quantize(x).to(x.dtype)
        done = observer.rounded_for(str(operand(call).target))
        return (done.reals() if done else self._grid(observer).fake_quantize(x)).to(x.dtype)

    def looked_up(self, op: Node, args: Sequence[Runtime]) -> Tensor | None:
        """Only the rows of a large table that are read, if each has a scale of its own."""
        observer = self.observers.get(operand(op))
        if not observer or observer.rounded or op.target is not torch.ops.aten.embedding.default:
            return None
        (table, ids), grid = args[:2], self._grid(observer)
        if grid.axis != 0 or grid.block:
            return None
        rows = ids.flatten()
        own = Grid.for_spec(observer.spec, grid.scale[rows], grid.zero_point[rows])
        return own.fake_quantize(table[rows]).to(table.dtype).view(*ids.shape, table.shape[1])

    def uncorrected(self, op: Node, args: list[Runtime]) -> list[Runtime]:
        """Without the shift of the bias that made up for the layer's own rounding."""
        observer = self.observers.get(operand(op, 1)) if role_of(op) in WEIGHTED else None
        shift = observer and observer.shifts.get(op.name)
        return args if shift is None else [*args[:2], args[2] - shift, *args[3:]]

    def _grid_of(self, observer: Observer) -> Grid:
        other = self._without.get(observer)
        return (
            other if other and other.calls and other.low.le(other.high).all() else observer
        ).grid()
