"""Running a calibrated graph as if it were converted, with some of its layers spared."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qfx.data.calls import Call
from qfx.ir.edit import constant_of, is_mutation, nodes_in, operand
from qfx.ir.module import Module
from qfx.ir.numbers import float4
from qfx.ir.numbers.annotations import reason_of
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.reasons import SMOOTHING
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
    corrected: bool = False


def _smoothing_of(layer: Node) -> Tensor | None:
    """The factor that SmoothQuant gave a linear layer's input, and took from its weight."""
    x = operand(layer)
    while x.op == "call_module" or (reason_of(x) == SMOOTHING and role_of(x) == "add"):
        x = operand(x)
    return (
        constant_of(x.args[1]) if reason_of(x) == SMOOTHING and role_of(layer) == "linear" else None
    )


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
        self.room, self._weights = 0, dict[object, Tensor]()
        self._grid = functools.cache(self._grid_of)

    def result(self, call: Call, spared: Mapping[Node, Specs]) -> object:
        ops = set(self.ops)

        def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
            if node in ops:
                return self.op(node, args, compute, spared.get(node))
            if node in self.observers and any(x.op == "output" for x in node.users):
                return self._read(node, args[0], node, None)
            return args[0] if node.op == "call_module" else compute(*args)

        with torch.no_grad():
            return result_of(self.graph, call, step)

    def in_float(self, call: Call) -> object:
        def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
            own = self.uncorrected(node, list(args))
            return args[0] if node.op == "call_module" else compute(*own)

        with torch.no_grad():
            return result_of(self.graph, call, step)

    def op(
        self, op: Node, args: Sequence[Runtime], compute: Function, specs: Specs | None
    ) -> Runtime:
        """One op's result from operands in float, with its own specs or else with these."""

        def read(node: object, x: Runtime) -> Runtime:
            if isinstance(node, list | tuple) and nodes_in(node):
                return [read(*pair) for pair in zip(node, x, strict=True)]
            if isinstance(node, Node) and node in self.observers:
                return self._read(node, x, op, specs)
            return x

        if is_lookup(op) and not specs and (rows := self._looked_up(op, args)) is not None:
            return rows
        own = read(op.args, args)
        result = compute(*(self.uncorrected(op, own) if specs else own))
        if specs and specs.corrected and args[0].numel():
            mean = args[0].reshape(-1, args[0].shape[-1]).mean(0)  # As `CorrectBias` will.
            return result + args[1] @ mean - own[1] @ mean
        return result

    def is_weight(self, call: Node) -> bool:
        return constant_of(operand(call)) is not None

    def _read(self, call: Node, x: Tensor, op: Node, specs: Specs | None) -> Tensor:
        is_weight = self.is_weight(call)
        spec = (
            self.observers[call].spec
            if specs is None
            else specs.weight
            if is_weight
            else specs.activation
        )
        if spec is None or not x.numel():
            return x
        # With its input in float, a weight in 8 bits is not smoothed.
        alone = is_weight and specs and not specs.activation and not spec.block_size
        factor = _smoothing_of(op) if alone else None
        if (known := self._weights.get(key := (call, spec, factor is None))) is None:
            known = self._rounded(call, x if factor is None else x * factor, op, spec)
            known = known if factor is None else known / factor
            if is_weight and self.room >= known.nbytes:
                self._weights[key], self.room = known, self.room - known.nbytes
        return known

    def _rounded(self, call: Node, x: Tensor, op: Node, spec: Spec) -> Tensor:
        observer = self.observers[call]
        if spec.per_token:
            return per_token.fake_quantize(x, spec, op).to(x.dtype)
        if spec.in_dynamic_blocks:
            return float4.rounded(x, observer.global_scale())
        if spec.dynamic or spec != observer.spec:
            values = by_scale(x.float(), spec)
            grid = Grid.for_spec(spec, *qparams(spec, values.amin(-1), values.amax(-1)))
            return grid.fake_quantize(x).to(x.dtype)
        done = observer.rounded_for(str(operand(call).target))
        return (done.reals() if done else self._grid(observer).fake_quantize(x)).to(x.dtype)

    def _looked_up(self, op: Node, args: Sequence[Runtime]) -> Tensor | None:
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
