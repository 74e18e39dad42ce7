"""One product for the layers that read one input."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.edit import arguments, constant_of, operand, reachable, replace, value_of
from qfx.ir.numbers import fused
from qfx.ir.numbers.fused import Layer
from qfx.passes.base import Pass
from qfx.passes.fuse.edits import call, constant, only_user, order_of
from qfx.passes.fuse.epilogues import absorb

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class JoinLayers(Pass):
    """Among fused layers with one input and the same window:

    layer(x, q), layer(x, k), layer(x, v)  →  three slices of layer(x, [q, k, v])
    layer(x, gate, silu) × layer(x, up)    →  layer(x, [gate, up], silu, gated)

    The second then takes in its own smoothing and Q. A layer that feeds another fused layer is not
    joined, as its slice would have to be copied.
    """

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        gates = [
            _join_gate(x)
            for x in graph.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        ]
        alike: dict[Hashable, list[Node]] = collections.defaultdict(list)
        for node in graph.graph.find_nodes(op="call_function", target=fused.LAYER):
            if _is_plain(node) and not _feeds_layer(node):
                alike[_kind(node), _whatever_weight(fused.layer_of(node))].append(node)
        groups = [sorted(nodes) for nodes in alike.values() if len(nodes) > 1]
        for nodes in groups:
            joined, start = _joined(nodes, fused.layer_of(nodes[0])), 0
            for node in nodes:
                end = start + value_of(node).shape[-1]
                replace(node, call(node, aten.slice.Tensor, joined, -1, start, end))
                start = end
        return any(gates) or bool(groups)


def _is_plain(node: Node) -> bool:
    if node.target is not fused.LAYER:
        return False
    options, given = fused.layer_of(node), arguments(node)
    whole = value_of(given["weight"]).shape[0] == 1
    return whole and not (options.computed or options.gated or given["residual"])


def _feeds_layer(node: Node) -> bool:
    views = reachable([node], lambda x: [user for user in x.users if order_of(user)])
    return any(user.target is fused.LAYER for view in views for user in view.users)


def _kind(node: Node) -> Hashable:
    return operand(node), value_of(node.args[1]).dtype


def _whatever_weight(options: Layer) -> Layer:
    return dataclasses.replace(options, asymmetric=False)


def _join_gate(product: Node) -> bool:
    paths = [_path_from_layer(x) for x in product.args]
    paths.sort(key=lambda path: not (path and fused.layer_of(path[0]).activation))
    if not all(paths) or paths[0] == paths[1]:
        return False
    (gate, *views), (up, *others) = paths
    options, theirs = fused.layer_of(gate), fused.layer_of(up)
    bare = dataclasses.replace(options, activation=None, bounds=Layer.bounds, slope=0.0)
    same = _kind(gate) == _kind(up) and _whatever_weight(bare) == _whatever_weight(theirs)
    same &= value_of(gate.args[1]).shape == value_of(up.args[1]).shape
    if not same or not options.activation or options.rescaled:
        return False
    if list(map(order_of, views)) != list(map(order_of, others)):
        return False
    joined = _joined([gate, up], dataclasses.replace(options, gated=True))
    replace(product, paths[0][-1])
    replace(gate, joined)
    for node in reversed(paths[1]):
        node.graph.erase_node(node)
    absorb(joined)
    return True


def _path_from_layer(x: object) -> list[Node]:
    """A layer and the permutes that lead to `x`, if nothing else reads them."""
    path: list[Node] = []
    while isinstance(x, Node) and only_user(x):
        path.insert(0, x)
        if not order_of(x):
            return path if _is_plain(x) else []
        x = operand(x)
    return []


def _joined(nodes: Sequence[Node], options: Layer) -> Node:
    """If it is gated, the layers' channels alternate."""
    first = min(nodes)

    def together(name: str) -> Node | None:
        parts = [x for node in nodes if (x := constant_of(arguments(node)[name])) is not None]
        return constant(first, name, _along_outputs(parts, options.gated)) if parts else None

    asymmetric = any(fused.layer_of(node).asymmetric for node in nodes)
    options = dataclasses.replace(options, asymmetric=asymmetric)
    operands = map(together, ("weight", "channels", "blocks"))
    joined = call(first, fused.LAYER, operand(first), *operands, None, str(options))
    joined.meta["multiply_adds"] = sum(node.meta["multiply_adds"] for node in nodes)
    return joined


def _along_outputs(parts: list[Tensor], alternating: bool) -> Tensor:
    return torch.stack(parts, 2).flatten(1, 2) if alternating else torch.cat(parts, 1)
