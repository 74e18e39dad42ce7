"""Folding batch norm into the weights before it."""

import dataclasses

import torch
from torch.fx import GraphModule, Node
from torch.nn.utils import fusion

from qfx.ir.annotations import annotation_of
from qfx.ir.edit import add_constant, arguments, constant_of, replace, value_of
from qfx.ir.roles import WEIGHTED, role_of
from qfx.passes.base import Pass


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


def _fold(norm: Node) -> bool:
    given = arguments(norm)
    layer = given["input"]
    role = role_of(layer)
    if role not in WEIGHTED or len(layer.users) > 1 or given["training"] or annotation_of(norm):
        return False
    names = ("running_mean", "running_var", "weight", "bias")
    operands = [*layer.args[1:3], *(given[name] for name in names)]
    if any(x is not None and constant_of(x) is None for x in operands):
        return False
    weight, bias, mean, variance, gain, shift = map(constant_of, operands)
    assert weight is not None and mean is not None and variance is not None
    if value_of(layer).ndim != weight.ndim:  # Then axis 1 is not the layer's channels.
        return False
    gain = torch.ones_like(mean) if gain is None else gain
    statistics = (
        mean,
        variance,
        given["eps"],
        gain,
        torch.zeros_like(mean) if shift is None else shift,
    )
    if role == "linear":
        weight, bias = fusion.fuse_linear_bn_weights(weight, bias, *statistics)
    elif role == "conv":
        weight, bias = fusion.fuse_conv_bn_weights(weight, bias, *statistics)
    else:
        groups = arguments(layer)["groups"]
        weight, bias = fusion.fuse_conv_bn_weights(_swap(weight, groups), bias, *statistics)
        weight = _swap(weight, groups)
    owner = str(layer.args[1].target).rpartition(".")[0]
    for position, name, tensor in ((1, "folded_weight", weight), (2, "folded_bias", bias)):
        constant = add_constant(layer, f"{owner}.{name}".lstrip("."), tensor.detach().contiguous())
        layer.update_arg(position, constant)
    replace(norm, layer)
    return True


def _swap(weight: torch.Tensor, groups: int) -> torch.Tensor:
    """Between a transposed conv's (in, out / groups, …) and a conv's (out, in / groups, …)."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
