"""Folding batch norm into the weights before it."""

import dataclasses

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.utils import fusion

from qfx.ir.edit import arguments, constant_of, operand, replace, value_of
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.roles import WEIGHTED, role_of
from qfx.passes.base import Pass
from qfx.passes.weights import constant_parameters, folded_prefix, set_parameters


@dataclasses.dataclass(frozen=True)
class FoldBatchNorm(Pass):
    """batch_norm(conv(x, w, b), …)  →  conv(x, w′, b′), and the same for a linear layer.

    The weights are new tensors, so another use of `w` is not affected. A batch norm stays when
    something else reads the conv's result, when it uses each batch's own statistics, or when it
    normalizes another axis than the layer's channels.
    """

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        norms = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default)
        return sum(map(_fold, norms)) > 0


def statistics_of(norm: Node) -> tuple[Tensor, Tensor, float, Tensor, Tensor] | None:
    """A batch norm's mean, variance, eps, weight and bias, if they are all constant."""
    given, names = arguments(norm), ("running_mean", "running_var", "weight", "bias")
    mean, variance, gain, shift = (constant_of(given[name]) for name in names)
    computed = any(given[name] is not None and constant_of(given[name]) is None for name in names)
    if mean is None or variance is None or computed or given["training"]:
        return None
    gain = torch.ones_like(mean) if gain is None else gain
    return mean, variance, given["eps"], gain, torch.zeros_like(mean) if shift is None else shift


def _fold(norm: Node) -> bool:
    role = role_of(layer := operand(norm))
    if role not in WEIGHTED or len(layer.users) > 1 or annotation_of(norm):
        return False
    if not (parameters := constant_parameters(layer)) or not (statistics := statistics_of(norm)):
        return False
    weight, bias = parameters
    if value_of(layer).ndim != weight.ndim:  # Then axis 1 is not the layer's channels.
        return False
    if role == "linear":
        weight, bias = fusion.fuse_linear_bn_weights(weight, bias, *statistics)
    elif role == "conv":
        weight, bias = fusion.fuse_conv_bn_weights(weight, bias, *statistics)
    else:
        groups = arguments(layer)["groups"]
        weight, bias = fusion.fuse_conv_bn_weights(_swap(weight, groups), bias, *statistics)
        weight = _swap(weight, groups)
    weight, bias = weight.detach().contiguous(), bias.detach().contiguous()
    set_parameters(layer, folded_prefix(layer), weight, bias)
    replace(norm, layer)
    return True


def _swap(weight: Tensor, groups: int) -> Tensor:
    """Between a transposed conv's (in, out / groups, …) and a conv's (out, in / groups, …)."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
