"""Quantizing every tensor of a graph, but for those inside one of the NPU's fused ops."""

import dataclasses
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis.masks import masked_scores
from qfx.ir.analysis.origin import Pattern, select
from qfx.ir.edit import constant_of, is_float, value_of
from qfx.ir.numbers.annotations import annotate_for_target, annotation_of, by_hand
from qfx.ir.roles import PRODUCTS, role_of
from qfx.ir.state import State
from qfx.passes.base import Pass
from qfx.passes.npu.rewrite import ARITHMETIC
from qfx.targets import Target

aten = torch.ops.aten
_PADS = (aten.pad.default, aten.constant_pad_nd.default)
# Arithmetic, and ops that have no role, each with the number of tensors that it computes on.
_OPERANDS = {
    **dict.fromkeys([*ARITHMETIC, aten.minimum.default, aten.maximum.default], 2),
    **dict.fromkeys([aten.erf.default, aten.layer_norm.default, *_PADS], 1),
}
_RECTIFIERS = (aten.relu.default, aten.leaky_relu.default, aten.prelu.default)
_FUSES = (*PRODUCTS, "add", "max_pool", "avg_pool")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnnotateForNpu(Pass):
    """Completes `Annotate` for a target with `whole_graph`.

    Q conv → Q leaky_relu → Q sub(·, constant)  →  Q conv → leaky_relu → Q sub(·, Q constant) → Q

    A ReLU of any kind is fused into the op before it, and so is a factor from `RewriteForNpu`.
    Constant operands of arithmetic are quantized like weights. Other targets' graphs, excluded ops
    and those that handle an attention mask stay as they are.
    """

    exclude: Iterable[Pattern] = ()

    needs = ("annotated",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        target = State(graph).target
        if target is None or not target.rules.every_op:
            return False
        in_float = {*select(graph, self.exclude), *masked_scores(graph.graph)}
        for node in graph.graph.nodes:
            declined = role_of(node) and not annotation_of(node)
            if node.target in _OPERANDS and node not in in_float and not declined:
                _annotate_operands(node, _OPERANDS[node.target], target)
        for node in graph.graph.nodes:
            _fuse(node)
        return True


def _annotate_operands(node: Node, count: int, target: Target) -> None:
    operands = {i: x for i, x in enumerate(node.args[:count]) if is_float(x)}
    constants = {i: c for i, x in operands.items() if (c := constant_of(x)) is not None}
    plain = is_float(node) and value_of(node).dtype != torch.float64 and not node.kwargs
    filling = node.args[-1] if node.target in _PADS else None
    finite = all(c.isfinite().all() for c in constants.values())
    if (
        target.activation
        and plain
        and finite
        and (not isinstance(filling, float) or abs(filling) < 1e30)
    ):
        weight = dataclasses.replace(target.weight, axis=None)
        inputs = {i: weight if i in constants else target.activation for i in operands}
        share = node.target in _PADS and target.fixed_point
        annotate_for_target(node, inputs=inputs, output=target.activation, share=share)


def _fuse(node: Node) -> None:
    first = annotation_of(node)
    user = next(iter(node.users)) if len(node.users) == 1 else None
    second = annotation_of(user) if user else None
    if not (user and first and second and first.inputs) or user.args[0] is not node:
        return
    if by_hand(node) or by_hand(user):
        return
    rectifies = user.target in _RECTIFIERS or (
        role_of(user) == "clamp" and user.args[1] == 0 and user.args[2] in (1, 6)
    )
    is_factor = user.target is aten.mul.Tensor and isinstance(user.args[1], float)
    if is_factor or (rectifies and role_of(node) in _FUSES):
        annotate_for_target(node, inputs=dict(first.inputs), share=first.share)
        annotate_for_target(user, output=second.output)
