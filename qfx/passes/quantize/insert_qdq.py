"""Replacing calibrated observers with quantize and dequantize ops."""

import collections
import dataclasses
import functools
import operator

import torch
from torch.fx import GraphModule, Node

from qfx.ir.edit import (
    add_call,
    add_constant,
    attribute,
    constant_of,
    lay_out,
    operand,
    replace,
    value_of,
)
from qfx.ir.numbers import float4, qdq
from qfx.ir.numbers.annotations import Group, set_annotation
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.pairs import add_dequantize, add_parameters, typed
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.observers import Observer
from qfx.observers.base import qparams
from qfx.passes.base import Pass, observer_calls
from qfx.passes.npu.limit_shifts import Grids
from qfx.passes.quantize import per_token, uncalibrated
from qfx.passes.quantize.bias_grids import with_biases
from qfx.targets import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class InsertQDQ(Pass):
    """conv(observer_0(x), observer_1(w))    →    conv(DQ(Q(x)), DQ(quantized weight))

    The target may also have biases quantized, and scales held to the limits of a fixed-point NPU.
    A dynamic spec gives DQ(Q(x, *choose_qparams(x))), and one with `per_token` gives
    layer(DQ(Q(x / s))) × s. One in FP4 gives round_to_float4(x).
    A layer that calibration says nothing about stays in float.

    Attributes:
        fold_weights: Whether weights are stored as integers. If not, they stay in float behind a
            Q, as in PyTorch's reference flow.
    """

    fold_weights: bool = True

    needs = ("observed", "calibrated")

    def run(self, graph: GraphModule) -> bool:
        uncalibrated.keep_in_float(graph)
        observers = observer_calls(graph)
        target, rules = State(graph).target, State(graph).rules
        for node in [node for node in observers if observers[node].spec.dynamic]:
            if (spec := (observer := observers.pop(node)).spec).per_token:
                per_token.insert(node, spec)
            elif spec.in_dynamic_blocks:
                replace(node, _in_float4(node, observer))
            else:
                replace(node, _dynamic(node, spec))
        if not rules.every_op:
            self._blocks(graph, observers)
        grid_of = functools.cache(roomy_grid if rules.roomy_grids else Observer.grid)
        grids: Grids = {node: grid_of(observer) for node, observer in observers.items()}
        if target and rules.every_op:
            grids |= _probability_grids(observers, target)
        grids = with_biases(graph.graph, grids, target) if target else grids
        for node in list(graph.graph.nodes):
            if bias := grids.get((node, "bias")):
                node.update_arg(2, self._pair(node, operand(node, 2), bias))
            elif node in grids:
                self._replace(node, attribute(graph, node), grids[node])
        for node in graph.graph.nodes:
            set_annotation(node, None)
        State(graph).observed = False
        return True

    def _blocks(self, graph: GraphModule, observers: dict[Node, Observer]) -> None:
        """No other grid depends on one with blocks. They are large, so each is freed at once."""
        calls = collections.Counter(node.target for node in observers)
        for node in [node for node in observers if observers[node].spec.block_size]:
            name, observer = str(node.target), observers.pop(node)
            self._replace(node, observer, roomy_grid(observer))
            if calls[name] == 1:
                graph.delete_submodule(name)

    def _replace(self, node: Node, observer: Observer, grid: Grid) -> None:
        node.meta["nn_module_stack"] = operand(node).meta.get("nn_module_stack", {})
        rounded = observer.rounded_for(str(operand(node).target))
        replace(node, self._pair(node, operand(node), grid, rounded))

    def _pair(
        self, node: Node, source: Node, grid: Grid, rounded: Compressed | None = None
    ) -> Node:
        """DQ(Q(source)), just ahead of `node`. A constant may have been `rounded` already."""
        name = str(source.target) if source.op == "get_attr" else source.name
        if grid.axis is not None:
            grid = dataclasses.replace(grid, axis=grid.axis % value_of(source).ndim)
        parameters, constant = add_parameters(node, name, grid), constant_of(source)
        quantized: Node | torch.Tensor
        if constant is not None and self.fold_weights:
            quantized = rounded.on(grid) if rounded else grid.quantize(constant)
        else:
            reals = source
            if constant is not None and rounded is not None:
                reals = add_constant(node, f"{name}_rounded", rounded.reals().to(constant.dtype))
            elif constant is not None:
                lay_out(source, torch.contiguous_format)
            quantized = add_call(node, grid.ops[0], reals, *parameters)
        return add_dequantize(node, name, quantized, grid, parameters, value_of(source))


def roomy_grid(observer: Observer) -> Grid:
    """Any scale suits a tensor that is always zero, and a tiny one leaves no room for a bias."""
    grid = observer.grid()
    settled = isinstance(observer.spec, Group) or observer.frozen
    if settled or observer.low.any() or observer.high.any():
        return grid
    return dataclasses.replace(grid, scale=grid.scale.clamp(min=2.0**-7))


def _dynamic(node: Node, spec: Spec) -> Node:
    [source] = node.all_input_nodes
    node.meta["nn_module_stack"] = source.meta.get("nn_module_stack", {})
    chosen = add_call(node, qdq.CHOOSE, source, spec.qmin, spec.qmax, spec.eps, spec.dtype)
    scale, zero_point = (add_call(node, operator.getitem, chosen, i) for i in range(2))
    parameters = (scale, zero_point, spec.qmin, spec.qmax, spec.dtype)
    integers = add_call(node, qdq.Q_DYNAMIC, source, *parameters)
    return typed(add_call(node, qdq.DQ_DYNAMIC, integers, *parameters), value_of(source))


def _in_float4(node: Node, observer: Observer) -> Node:
    node.meta["nn_module_stack"] = operand(node).meta.get("nn_module_stack", {})
    return add_call(node, float4.ROUND, operand(node), observer.global_scale())


def _probability_grids(observers: dict[Node, Observer], target: Target) -> Grids:
    """A softmax gets all of 0 to 1, since other data may make the model more certain."""
    grids = {}
    for node, observer in observers.items():
        if role_of(operand(node)) == "softmax" and 0 <= observer.low <= observer.high <= 1:
            scale, zero_point = qparams(observer.spec, torch.tensor(0.0), torch.tensor(1.0))
            scale = 2 ** scale.log2().round() if target.fixed_point else scale
            grids[observer] = Grid.for_spec(observer.spec, scale, zero_point)
    return {node: grids[observer] for node, observer in observers.items() if observer in grids}
