"""Products by a stored matrix, as the linear layers that they are."""

import dataclasses
import functools

import torch
from torch.fx import GraphModule, Node

from qfx.ir.edit import (
    add_call,
    add_constant,
    constant_of,
    is_float,
    operand,
    replace,
    size_at,
    value_of,
)
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.ops.experts import EXPERTS
from qfx.ir.roles import is_lookup, role_of
from qfx.passes.base import Pass
from qfx.passes.weights import free

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class AsLinear(Pass):
    """matmul(x, w)  →  linear(x, wᵀ), so that folding and accuracy recovery apply to it

    ONNX files write every linear layer so. If `wᵀ` equals an embedding table, the layer reads that
    table, which is then stored once. A product stays if it is annotated or `w` is not a constant.

    Attributes:
        stacks: Whether a product by a stack of matrices becomes experts, which are all chosen.
    """

    stacks: bool = False

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        tables = [operand(node) for node in graph.graph.nodes if is_lookup(node)]
        weights: dict[Node, Node] = {}
        for node in filter(_is_by_matrix, list(graph.graph.nodes)):
            x, stored = operand(node), operand(node, 1)
            if stored not in weights:
                weights[stored] = _transposed(stored, tables, node)
            replace(node, add_call(node, aten.linear.default, x, weights[stored], None))
            free(stored)
        stacks = list(filter(_is_by_stack, graph.graph.nodes)) if self.stacks else []
        for node in stacks:
            _as_experts(node)
        return bool(weights or stacks)


def _is_by_stack(node: Node) -> bool:
    if role_of(node) != "matmul" or not is_float(node) or annotation_of(node):
        return False
    x, stack = value_of(node.args[0]), constant_of(node.args[1])
    return stack is not None and x.ndim == stack.ndim == 3 and str(x.shape[0]) == str(len(stack))


def _as_experts(node: Node) -> None:
    x, stored, call = operand(node), operand(node, 1), functools.partial(add_call, node)
    stack = constant_of(stored)
    assert stack is not None
    weight = add_constant(node, f"{stored.target}_stacked", stack.mT.flatten(0, 1).contiguous())
    every = add_constant(
        node, f"{stored.target}_all", torch.arange(len(stack), device=stack.device)
    )
    chosen = call(aten.expand.default, every, [size_at(node, x, 1), len(stack)])
    result = call(EXPERTS, call(aten.transpose.int, x, 0, 1), weight, chosen, len(stack))
    replace(node, call(aten.transpose.int, result, 0, 1))
    free(stored)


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
