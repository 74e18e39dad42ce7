"""The role of each op: the one table that targets and reports speak in terms of."""

import math
from collections.abc import Collection

import torch
from torch.fx import Node

from qfx.errors import Error
from qfx.ir.analysis import work
from qfx.ir.edit import op_of, value_of
from qfx.ir.ops.experts import EXPERTS
from qfx.ir.spelling import nearest

_OPS = {
    "conv": "conv1d conv2d conv3d",
    "conv_transpose": "conv_transpose1d conv_transpose2d conv_transpose3d",
    "linear": "linear",
    "matmul": "matmul mm bmm",
    "attention": "scaled_dot_product_attention",
    "add": "add",
    "mul": "mul",
    "cat": "cat stack",
    "max_pool": "max_pool1d max_pool2d max_pool3d",
    "avg_pool": "avg_pool1d avg_pool2d avg_pool3d mean "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    "batch_norm": "batch_norm",
    "relu": "relu",
    "clamp": "hardtanh clamp",
    "activation": "sigmoid tanh hardsigmoid hardswish leaky_relu elu prelu",
    "gate": "gelu silu mish",
    "softmax": "softmax",
    "dropout": "dropout",
    "reshape": "reshape view flatten permute transpose squeeze unsqueeze contiguous detach "
    "repeat narrow pixel_shuffle pixel_unshuffle",
    "select": "select slice",
    "resize": "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d",
}


class _Roles(dict[object, str]):
    """Takes a new role, for a target of the user's own, but not a slip of the pen."""

    def __setitem__(self, op: object, role: str) -> None:
        near = nearest(role, _OPS) if isinstance(role, str) and role not in _OPS else None
        if near and abs(len(role) - len(near)) <= 1 and not role[-1].isdigit():
            raise Error(f"There is no role {role!r}. Did you mean {near!r}?")
        super().__setitem__(getattr(op, "overloadpacket", op), role)


ROLES: dict[object, str] = _Roles(
    {getattr(torch.ops.aten, op): role for role, ops in _OPS.items() for op in ops.split()}
    | {EXPERTS.overloadpacket: "experts"}
)
"""From an op, with all its overloads, to its role."""

_BUILT_IN = frozenset(ROLES)

WEIGHTED = ("conv", "conv_transpose", "linear")
"""Roles whose ops take an input, a weight and a bias, in that order."""

PRODUCTS = (*WEIGHTED, "matmul", "experts")
"""Roles whose ops multiply their first two operands, and so have quantized kernels."""


def role_of(node: Node) -> str | None:
    return ROLES.get(op_of(node))


def is_product(node: Node) -> bool:
    return role_of(node) in PRODUCTS


def is_lookup(node: Node) -> bool:
    """Whether an op picks rows from the embedding table that is its first argument."""
    return op_of(node) in (torch.ops.aten.embedding, torch.ops.aten.embedding_bag)


def check_role(node: Node, named: Collection[str]) -> None:
    """Refuse a role that is much like one of ours, unless a target has `named` it."""
    role = role_of(node)
    if (
        role
        and op_of(node) not in _BUILT_IN
        and role not in (*_OPS, *named)
        and (near := nearest(role, _OPS, 0.7))
    ):
        raise Error(
            f"{op_of(node)} has the role {role!r}, which the target does not know. "
            f"Did you mean {near!r}?"
        )


def channel_axis(node: Node) -> int:
    """The axis of a node's second operand that runs over its output channels."""
    if role_of(node) == "matmul":
        return value_of(node.args[1]).ndim - 1
    return 1 if role_of(node) == "conv_transpose" else 0


def multiply_adds(node: Node, shape: work.Shape) -> int:
    """How many multiply-adds a node does, given a function from node to shape."""
    role, op = role_of(node), op_of(node)
    args = node.args
    if "multiply_adds" in node.meta:  # A fused op has those of its layers, for the example.
        return node.meta["multiply_adds"]
    if role in ("conv", "linear", "experts"):
        weight = shape(args[1])
        return math.prod(shape(node)) * math.prod(weight[1:] or weight)
    if role == "conv_transpose":
        return math.prod(shape(args[0])) * math.prod(shape(args[1])[1:])
    if role == "matmul":
        return math.prod(shape(node)) * shape(args[0])[-1]
    if role == "attention":
        return (math.prod(shape(args[0])) + math.prod(shape(node))) * shape(args[1])[-2]
    return 0 if op in _BUILT_IN else work.count(node, shape, multiply_adds)
