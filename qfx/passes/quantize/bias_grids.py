"""The quantization parameters of biases, for `InsertQDQ`."""

import dataclasses

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qfx.ir.analysis.origin import describe
from qfx.ir.edit import constant_of, nodes_in, operand
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import WEIGHTED, role_of
from qfx.observers import make_observer
from qfx.passes.npu.limit_shifts import Grids, limit_shifts
from qfx.targets import Target

# Half of an int32 accumulator is for the bias, and half for the products.
_LARGEST_BIAS = 2**30


def with_biases(graph: Graph, grids: Grids, target: Target) -> Grids:
    """`grids` with scales widened as biases and shifts need, and with those of quantized biases."""
    grids, spec = dict(grids), target.bias
    biases = {node: bias for node in graph.nodes if (bias := _bias(node, grids)) is not None}
    accumulated = spec is not None and spec.dtype == torch.int32
    for layer, bias in biases.items():
        # A wider scale would harm a weight's other users. Engines add such a bias in float.
        alone = len(layer.args[1].users) == 1
        if accumulated or (target.int32_bias and alone):
            _make_room_for_bias(layer, bias, grids)
        if spec is not None and not accumulated:
            observer = make_observer(spec)
            observer.watching = f"the bias of {describe(layer)}"
            observer.observe_once(bias)
            grids[layer, "bias"] = observer.grid()
    if target.fixed_point:
        grids = limit_shifts(graph, grids)
    for layer, bias in biases.items() if accumulated else ():
        x, weight = grids[operand(layer)], grids[operand(layer, 1)]
        scale, axis = x.scale * weight.scale, None if weight.axis is None else 0
        scale = scale if axis is None else scale.repeat(len(bias) // len(scale))
        grids[layer, "bias"] = Grid.whole(torch.int32, scale, axis)
    return grids


def _bias(layer: Node, grids: Grids) -> Tensor | None:
    """The constant bias of a layer that computes on integers, and has one scale for its input."""
    if role_of(layer) not in WEIGHTED or len(layer.args) < 3:
        return None
    quantized = all(x in grids and grids[x].decomposed for x in nodes_in(layer.args[:2]))
    quantized = quantized and grids[operand(layer)].axis is None
    return constant_of(layer.args[2]) if quantized else None


def _make_room_for_bias(layer: Node, bias: Tensor, grids: Grids) -> None:
    """An engine stores a bias as bias / (input scale × weight scale), which must fit int32."""
    observed = operand(layer, 1)
    x, weight = grids[operand(layer)], grids[observed]
    least = (bias.double().abs() / (x.scale.double() * _LARGEST_BIAS)).float()
    # The groups of a transposed conv have one scale for channels at the same place in each.
    least = least.reshape(-1, weight.scale.numel()).amax(0).reshape(weight.scale.shape)
    if bool((least > weight.scale).any()):
        if len(observed.users) > 1:
            with layer.graph.inserting_before(layer):
                layer.update_arg(1, layer.graph.node_copy(observed))
        grids[operand(layer, 1)] = dataclasses.replace(weight, scale=weight.scale.maximum(least))
