"""Finding attention that is written out, which some engines run as one float kernel."""

import torch
from torch.fx import Graph, Node

from qfx.ir.edit import constant_of, is_float, op_of, readers, value_of
from qfx.ir.roles import WEIGHTED, role_of

aten = torch.ops.aten
_PLAIN = (aten.to, aten._to_copy, aten.type_as, aten.clone, aten.masked_fill, aten.where)


def attention_products(graph: Graph) -> set[Node]:
    """Both products of each attention that is written out, unless the graph has no others.

    matmul → scale, mask → softmax → matmul
    """
    found: set[Node] = set()
    for node in graph.nodes:
        if role_of(node) != "softmax" or node.args[1] not in (-1, value_of(node).ndim - 1):
            continue
        weights, users = node, readers(node)
        while len(users) == 1 and _is_elementwise(users[0]):
            weights, users = users[0], readers(users[0])
        if len(users) == 1 and _is_product(users[0]) and users[0].args[0] is weights:
            scores = _products_before(node)
            found |= {users[0], *scores} if scores else set()
    layers = {node for node in graph.nodes if role_of(node) in (*WEIGHTED, "matmul")}
    return found if layers - found else set()


def _is_product(node: Node) -> bool:
    return role_of(node) == "matmul" and all(constant_of(x) is None for x in node.all_input_nodes)


def _is_elementwise(node: Node) -> bool:
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return pointwise or op_of(node) in _PLAIN or role_of(node) in ("reshape", "dropout")


def _products_before(softmax: Node) -> set[Node]:
    seen, pending = set[Node](), [softmax]
    while pending:
        sources = set(filter(is_float, pending.pop().all_input_nodes)) - seen
        seen |= sources
        pending += filter(_is_elementwise, sources)
    return set(filter(_is_product, seen))
