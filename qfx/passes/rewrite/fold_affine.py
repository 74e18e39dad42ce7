"""Folding a constant scale and shift, such as a frozen batch norm's, into the layer before them."""

import dataclasses

import torch
from torch.fx import GraphModule, Node

from qfx.ir.edit import constant_of, replace, value_of
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.passes.base import Pass
from qfx.passes.rewrite.fold_batch_norm import FoldBatchNorm
from qfx.passes.weights import constant_parameters, folded_prefix, set_parameters

aten = torch.ops.aten
_SHIFTS: dict[object, int] = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_SCALES: dict[object, int] = {aten.mul.Tensor: 1, aten.div.Tensor: -1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldAffine(Pass):
    """conv(x, w, b) × s + t  →  conv(x, w × s, b × s + t), and the same for a linear layer.

    `s` and `t` are constant tensors with one value for each channel. Detectors write their batch
    norms so. An op stays when something else reads the layer's result, when it is annotated, or
    when its constant is not finite or would divide by zero.

    Attributes:
        keep_modules: Whether a model of transformers keeps its linear layers as they are, so that
            a checkpoint can hold them.
    """

    keep_modules: bool = False

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        kept = self.keep_modules and State(graph).parameters is not None
        roles = ("conv",) if kept else ("conv", "linear")
        layers = [node for node in graph.graph.nodes if role_of(node) in roles]
        changed = False
        while sum(map(_fold_all, layers)):
            changed = True
            FoldBatchNorm().run(graph)  # A batch norm may now be next to its layer.
        return changed


def _fold_all(layer: Node) -> bool:
    if not (parameters := constant_parameters(layer)) or parameters[0].ndim < 2:
        return False
    weight, bias = parameters
    bias, folded = weight.new_zeros(len(weight)) if bias is None else bias, False
    while (values := _per_channel_operand(layer, weight)) is not None:
        [user] = layer.users
        if user.target in _SCALES:
            factors = values ** _SCALES[user.target]
            weight, bias = weight * factors.reshape(-1, *[1] * (weight.ndim - 1)), bias * factors
        else:
            bias = bias + values * _SHIFTS[user.target]
        replace(user, layer)
        folded = True
    if folded:
        set_parameters(layer, folded_prefix(layer), weight, bias)
    return folded


def _per_channel_operand(layer: Node, weight: torch.Tensor) -> torch.Tensor | None:
    """What the layer's one user scales or shifts each channel by, if that is all it does."""
    [user, *others] = layer.users or [layer]
    if others or user.target not in (*_SHIFTS, *_SCALES) or user.kwargs or annotation_of(user):
        return None
    first = user.args[0] is layer
    values = constant_of(user.args[first])
    if values is None or not (first or user.target in (aten.add.Tensor, aten.mul.Tensor)):
        return None
    rank, trailing = value_of(layer).ndim, weight.ndim - 2
    channels = (len(weight), *[1] * trailing)
    fits = values.ndim <= rank and values.shape[-trailing - 1 :] == channels
    plain = values.numel() == len(weight) and values.dtype == weight.dtype
    usable = values.isfinite().all() and (user.target is not aten.div.Tensor or values.all())
    return values.flatten() if fits and plain and usable else None
