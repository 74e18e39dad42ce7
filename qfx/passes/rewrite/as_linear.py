"""Products by a stored matrix, as the linear layers that they are."""

import dataclasses

import torch
from torch.fx import GraphModule, Node

from qfx.ir.edit import add_call, add_constant, constant_of, is_float, operand, replace
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.roles import is_lookup, role_of
from qfx.passes.base import Pass
from qfx.passes.weights import free


@dataclasses.dataclass(frozen=True)
class AsLinear(Pass):
    """matmul(x, w)  →  linear(x, wᵀ), so that folding and accuracy recovery apply to it

    ONNX files write every linear layer so. If `wᵀ` equals an embedding table, the layer reads that
    table, which is then stored once. A product stays if it is annotated or `w` is not a constant.
    """

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        tables = [operand(node) for node in graph.graph.nodes if is_lookup(node)]
        weights: dict[Node, Node] = {}
        for node in filter(_is_by_matrix, list(graph.graph.nodes)):
            x, stored = operand(node), operand(node, 1)
            if stored not in weights:
                weights[stored] = _transposed(stored, tables, node)
            replace(node, add_call(node, torch.ops.aten.linear.default, x, weights[stored], None))
            free(stored)
        return bool(weights)


def _is_by_matrix(node: Node) -> bool:
    plain = role_of(node) == "matmul" and is_float(node) and not annotation_of(node)
    return plain and getattr(constant_of(node.args[1]), "ndim", 0) == 2


def _transposed(stored: Node, tables: list[Node], before: Node) -> Node:
    weight = constant_of(stored)
    assert weight is not None
    for table in tables:
        rows = constant_of(table)
        alike = rows is not None and rows.dtype == weight.dtype and torch.equal(rows, weight.T)
        if alike and table < before:
            return table
    return add_constant(before, f"{stored.target}_transposed", weight.T.contiguous())
