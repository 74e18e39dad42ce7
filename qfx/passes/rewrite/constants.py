"""Canonicalize's constant folding."""

import operator
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from qfx.ir import private
from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import add_constant, constant_of, is_pure, nodes_in, op_of, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.private import tree_leaves
from qfx.ir.types import Runtime

aten = torch.ops.aten
# Their results' sizes depend on the data, but are bounded by their operands'.
_SELECTIONS = {aten.index, aten.masked_select, aten.nonzero, aten.argwhere, aten.where}
_SELECTIONS |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}


def fold_constant(node: Node) -> None:
    """Store the result of an op on constants, unless that would make the model larger."""
    constants = {x: c for x in node.all_input_nodes if (c := constant_of(x)) is not None}
    if not constants or len(constants) < len(node.all_input_nodes) or not is_pure(node):
        return
    if qdq.is_qdq(node) or any(map(annotation_of, [node, *constants])):
        return
    limit = max(sum(tensor.numel() for tensor in constants.values()), 4096)
    if _would_exceed(node, constants, limit):
        return
    result = _compute(node, constants)
    picks = {user: result[user.args[1]] for user in node.users if user.target is operator.getitem}
    parts = picks or {node: result}
    if all(isinstance(x, Tensor) and x.numel() <= limit for x in parts.values()):
        for old, tensor in parts.items():
            if not any(user.op == "output" for user in old.users):
                copy = tensor.clone(memory_format=torch.contiguous_format)
                old.replace_all_uses_with(add_constant(node, f"{name_of(node)}.folded", copy))


def _would_exceed(node: Node, constants: Mapping[Node, Tensor], limit: int) -> bool:
    """Found without running the op: a few bytes of a file can ask for a result of any size."""
    sizes = _sizes(value_of(node))
    if not sizes or not all(isinstance(size, int) for size in sizes):
        # The node is new, or its example dates from before its operands were folded.
        try:
            with private.FakeTensorMode(allow_non_fake_inputs=True):
                sizes = _sizes(_compute(node, constants))
        except (private.DynamicOutputShapeException, private.DataDependentOutputException):
            operands = [constants[x] for x in nodes_in(node.args)]
            if op_of(node) is not aten.repeat_interleave:
                return op_of(node) not in _SELECTIONS or len(operands) > 2  # Indices broadcast.
            return bool(operands[0].numel() * operands[-1].double().mean() > limit)
    return any(size > limit for size in sizes)


def _sizes(result: object) -> list[int]:
    return [x.numel() for x in tree_leaves(result) if isinstance(x, Tensor)]


@torch.no_grad()
def _compute(node: Node, constants: Mapping[Node, Tensor]) -> Runtime:
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), constants.__getitem__)
    return node.target(*args, **kwargs)
