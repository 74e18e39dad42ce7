"""Putting observers on the annotated edges."""

import collections
import dataclasses
import operator
from typing import cast

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg

from qfx.ir.analysis.origin import describe
from qfx.ir.analysis.served import siblings
from qfx.ir.edit import constant_of, is_pointwise, lay_out, nodes_in, store, value_of
from qfx.ir.numbers.annotations import (
    Group,
    Point,
    groups_of,
    input_edges,
    input_points,
    output_point,
    points,
    set_groups,
)
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.observers import Observer, group_observer, make_observer
from qfx.passes.base import Pass
from qfx.passes.running import is_plain_conv

aten = torch.ops.aten
_ANY_LAYOUT: set[object] = {aten.sym_size.int, aten.pad.default, aten.layer_norm.default}
_ANY_LAYOUT |= {aten.chunk.default, operator.getitem}


@dataclasses.dataclass(frozen=True)
class InsertObservers(Pass):
    """conv(x, w) → relu    →    conv(observer_0(x), observer_1(w)) → relu → observer_2

    Tensors that `ShareObservers` grouped call the same observer, and an edge without an annotation
    gets none. A constant with an observer of its own is observed here, once. Until `InsertQDQ`, a
    CNN's weights are channels last in memory, which makes calibration on the CPU faster.
    """

    needs = ("annotated",)
    precedes = ("observed",)
    leaves = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        groups: dict[int | Point | Group, list[Point]] = collections.defaultdict(list)
        for node, spec in dict.fromkeys(points(graph.graph)):
            key = spec if isinstance(spec, Group) else groups_of(node).get(spec, (node, spec))
            groups[key].append((node, spec))
        made: dict[Group, Observer] = {}
        names: dict[Point, str] = {}
        for number, members in enumerate(groups.values()):
            (node, spec), *others = members
            observer = (
                group_observer(spec, made) if isinstance(spec, Group) else make_observer(spec)
            )
            prefix = "the output of " if node.op == "call_function" else ""
            observer.watching = prefix + describe(node)
            observer.calls_per_batch = len(members)
            if not others and observer.idempotent and (constant := constant_of(node)) is not None:
                observer.observe_once(constant)
            name = store(graph, f"observers.{number}", observer)
            names |= dict.fromkeys(members, name)

        _share_global_scales(graph, names)
        calls: dict[Point, Node] = {}
        producers: dict[Node, Node] = {}

        def observe(spec: Spec, source: Node) -> Node:
            point = producers.get(source, source), spec
            if point not in calls:
                # Right behind the producer, so that a shared observer sees tensors in FX's order.
                producer = last_input if source.op == "placeholder" else source
                with graph.graph.inserting_after(producer):
                    calls[point] = graph.graph.call_module(names[point], (source,))
                calls[point].meta["val"] = value_of(source)
            return calls[point]

        last_input = graph.graph.find_nodes(op="placeholder")[-1]
        for node in list(graph.graph.nodes):
            operands: dict[int, list[Node]] = {}
            for position, index, spec in input_edges(node):
                if position not in operands:
                    operands[position] = nodes_in(node.args[position])
                operands[position][index] = observe(spec, operands[position][index])
            for position, observed in operands.items():
                node.update_arg(position, _with_nodes(node.args[position], observed))
            if point := output_point(node):
                call = observe(point[1], node)
                node.replace_all_uses_with(call, lambda user, call=call: user is not call)
                producers[call] = node
            if groups_of(node):
                set_groups(node, {})
        if made:
            _observe_inputs_in_order(graph, calls)
        target = State(graph).target
        if target and target.rules.channels_last and all(map(_takes_any_layout, graph.graph.nodes)):
            for (node, _), call in calls.items():
                is_kernel = all(user.target is aten.conv2d.default for user in call.users)
                if is_kernel and len(node.users) == 1 and constant_of(node) is not None:
                    lay_out(node, torch.channels_last)
        State(graph).observed = True
        return True


def _share_global_scales(graph: GraphModule, names: dict[Point, str]) -> None:
    """Servers join the layers that read one input, and then have one for all their weights."""
    for layers in siblings(graph.graph):
        own = (point for layer in layers for point in input_points(layer) if point[1].axis == 0)
        found = [cast(Observer, graph.get_submodule(names[point])) for point in own]
        found = [x for x in found if x.spec.has_global_scale and x.frozen]
        for observer in found:
            observer.shared_peak = max(float(x.peak()) for x in found)


def _with_nodes(argument: Argument, nodes: list[Node]) -> Argument:
    pending = iter(nodes)
    return map_arg(argument, lambda _: next(pending))


def _observe_inputs_in_order(graph: GraphModule, calls: dict[Point, Node]) -> None:
    """After the weights and one by one, as in torchao: a shared histogram depends on the order."""
    first = next(node for node in graph.graph.nodes if node.op in ("call_function", "output"))
    for x in graph.graph.find_nodes(op="placeholder"):
        for call in sorted(call for (source, _), call in calls.items() if source is x):
            first.prepend(call)


def _takes_any_layout(node: Node) -> bool:
    """Ops such as `as_strided`, and a user's own, may count on a contiguous operand."""
    if role_of(node) in ("conv", "conv_transpose"):
        return is_plain_conv(node)
    known = node.op != "call_function" or role_of(node) or node.target in _ANY_LAYOUT
    on_sizes = all(isinstance(value_of(x), torch.SymInt) for x in node.all_input_nodes)
    return bool(known) or on_sizes or is_pointwise(node)
