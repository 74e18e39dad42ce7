"""Finding attention that is written out, which some engines run as one float kernel."""

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from qfx.ir.edit import constant_of, is_float, is_pointwise, op_of, reachable, readers, value_of
from qfx.ir.roles import is_product, role_of

aten = torch.ops.aten
_PLAIN = (aten.to, aten._to_copy, aten.type_as, aten.clone, aten.masked_fill, aten.where)


def attention_products(graph: Graph, *, with_scores: bool = True) -> set[Node]:
    """The products of each attention that is written out, unless the graph has no others.

    matmul → scale, mask → softmax → matmul
    """
    found: set[Node] = set()
    for node in graph.nodes:
        if role_of(node) != "softmax" or node.args[1] not in (-1, value_of(node).ndim - 1):
            continue
        weights, users = node, readers(node)
        while len(users) == 1 and _is_elementwise(users[0]):
            weights, users = users[0], readers(users[0])
        if len(users) == 1 and _multiplies_activations(users[0]) and users[0].args[0] is weights:
            scores = _products_before(node)
            if scores:
                found |= {users[0], *scores} if with_scores else {users[0]}
    layers = set(filter(is_product, graph.nodes))
    return found if layers - found else set()


def _multiplies_activations(node: Node) -> bool:
    return role_of(node) == "matmul" and all(constant_of(x) is None for x in node.all_input_nodes)


def _is_elementwise(node: Node) -> bool:
    return is_pointwise(node) or op_of(node) in _PLAIN or role_of(node) in ("reshape", "dropout")


def _products_before(softmax: Node) -> set[Node]:
    def sources(node: Node) -> Iterable[Node]:
        passes = node is softmax or _is_elementwise(node)
        return filter(is_float, node.all_input_nodes if passes else ())

    return set(filter(_multiplies_activations, reachable([softmax], sources)))
