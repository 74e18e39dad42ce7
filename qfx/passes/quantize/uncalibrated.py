"""Finding what calibration says nothing about, such as an expert that no sample was routed to."""

import collections
import dataclasses

import torch
from torch.fx import GraphModule, Node

from qfx.errors import warn
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import constant_of, is_float, lay_out, nodes_in, op_of, value_of
from qfx.ir.numbers.annotations import Group, set_reason
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.roles import WEIGHTED, is_product, role_of
from qfx.ir.state import State
from qfx.observers.base import Seen
from qfx.passes.base import observer_calls

aten = torch.ops.aten
_REASONS = {
    Seen.NO_ROWS: "calibration reached it with no rows",
    Seen.ZEROS: "calibration reached it with only zeros",
    Seen.ONE_ROW: "calibration reached it with the same values every time",
}
_DOWNSTREAM = "calibration reached it only through a layer that has no range"
_SHAPE_ONLY = {aten.sym_size, aten.zeros_like, aten.ones_like, aten.full_like}
_SHAPE_ONLY |= {aten.new_zeros, aten.new_ones, aten.new_full}


@dataclasses.dataclass(frozen=True)
class Uncalibrated:
    """The nodes that calibration gave no usable range, each with the reason.

    Attributes:
        calls: The observers' calls that saw nothing of the range that other data would have.
        layers: The layers and matmuls that read those.
    """

    calls: dict[Node, str]
    layers: dict[Node, str]


def find(graph: GraphModule) -> Uncalibrated:
    """After an uncalibrated layer, a tensor holds only its bias until calibrated data joins it.

    Zeros that no input can change, such as a recurrence's first state, have their true range.
    """
    observers = observer_calls(graph)
    sites = collections.defaultdict(list)
    for node, observer in observers.items():
        sites[observer].append(node)
    # Zeros behind a norm are its bias. One row is no sign of that if all the data is one row.
    varied = any(observer.saw_change for observer in sites)
    blank = {
        node: seen
        for observer, nodes in sites.items()
        for node, seen in zip(nodes, observer.seen_at(len(nodes)), strict=True)
        if seen < Seen.ONE_ROW or (seen == Seen.ONE_ROW and varied and _feeds_layer(node))
    }
    found = Uncalibrated({}, {})
    if not blank:
        return found
    blank |= {node.all_input_nodes[0]: seen for node, seen in blank.items()}
    varying, behind = set[Node](), set[Node]()
    for node in graph.graph.nodes:
        inputs = [x for x in node.all_input_nodes if x in varying]
        operands = nodes_in(node.args[:2]) if is_product(node) else []
        zero_weight = any(x in observers and x in blank and x not in varying for x in operands)
        state = node.op == "placeholder" or (node.op == "get_attr" and constant_of(node) is None)
        if not state and (not inputs or zero_weight or op_of(node) in _SHAPE_ONLY):
            continue
        varying.add(node)
        values = [x for x in inputs if is_float(x) or isinstance(value_of(x), list | tuple)]
        zeros = [blank[x] for x in operands if x in blank and x in varying]
        unseen = all(x in behind or x in blank for x in values)
        zeros = [seen for seen in zeros if seen != Seen.ONE_ROW or unseen]
        scaled = role_of(node) == "mul" and any(x in behind and _is_result(x) for x in values)
        if zeros or scaled or (unseen and behind.intersection(values)):
            behind.add(node)
        if node in observers and not observers[node].frozen and (node in blank or node in behind):
            found.calls[node] = _REASONS[blank[node]] if node in blank else _DOWNSTREAM
        if reasons := [found.calls[x] for x in operands if x in found.calls]:
            found.layers[node] = reasons[0]
    return found


def _feeds_layer(call: Node) -> bool:
    return any(role_of(user) in WEIGHTED and user.args[0] is call for user in call.users)


def _is_result(x: Node) -> bool:
    """Whether this is a layer's result at its full size, unlike a gate such as its sigmoid."""
    while x.op == "call_module" or role_of(x) in ("relu", "gate", "dropout", "reshape"):
        x = x.all_input_nodes[0]
    return role_of(x) in WEIGHTED


def keep_in_float(graph: GraphModule) -> None:
    """Remove the uncalibrated observers and the others of their layers, with a warning."""
    found, rules = find(graph), State(graph).rules
    readers = {user: why for call, why in found.calls.items() for user in call.users}
    # Elsewhere only layers matter, but an NPU cannot run any op that has a float operand.
    named = readers if rules.every_op else found.layers
    named = {node: why for node, why in named.items() if node.op == "call_function"}
    if not rules.spares_unreached:
        outcome = "PyTorch's reference flows quantize such ops all the same, and so does this "
        _warn(
            named, outcome + "target: they will be wrong on other data, unless you `exclude` them."
        )
        return
    if any(isinstance(observer.spec, Group) for observer in observer_calls(graph).values()):
        _warn(
            named, "The quantizer has them quantized all the same: they may be wrong on other data."
        )
        return
    for layer, reason in found.layers.items():
        set_reason(layer, Reason(Cause.UNCALIBRATED, reason))
        for call in [x for x in layer.all_input_nodes if x.op == "call_module"]:
            [source] = call.all_input_nodes
            layer.replace_input_with(call, source)
            if constant_of(source) is not None:
                lay_out(source, torch.contiguous_format)
            if not call.users and call not in found.calls:
                graph.graph.erase_node(call)
    for call in found.calls:
        call.replace_all_uses_with(call.all_input_nodes[0])
        graph.graph.erase_node(call)
    where = ", and so off the NPU" if rules.every_op else ""
    _warn(named, f"Such ops have no range, and stay in float{where}.")


def _warn(ops: dict[Node, str], outcome: str) -> None:
    if ops:
        lines = [f"{describe(node)}: {reason}." for node, reason in list(ops.items())[:6]]
        more = f" So it is with {len(ops) - 6} more." if len(ops) > 6 else ""
        warn(f"{' '.join(lines)}{more} {outcome} Add calibration data that reaches them.")
