"""The grids of biases, for `InsertQDQ`. A bias's key among the grids is `(layer, "bias")`."""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node

from qfx.ir.edit import constant_of
from qfx.ir.grid import Grid
from qfx.ir.origin import describe
from qfx.ir.roles import WEIGHTED, role_of
from qfx.ir.spec import Spec
from qfx.observers import make_observer
from qfx.passes.npu.limit_shifts import limit_shifts
from qfx.targets import Target

# Half of an int32 accumulator is for the bias, and half for the products.
_LARGEST_BIAS = 2**30


def with_biases(graph: Graph, grids: dict[Any, Grid], target: Target) -> dict[Any, Grid]:
    """The observers' grids as biases and shifts need them, and those of the stored biases."""
    grids, spec = dict(grids), target.bias
    layers = [node for node in graph.nodes if _has_bias(node, grids)]
    accumulated = spec is not None and spec.dtype == torch.int32
    for layer in layers:
        # A wider scale would harm a weight's other users. Engines add such a bias in float.
        alone = len(layer.args[1].users) == 1
        if accumulated or (target.int32_bias and alone):
            _make_room_for_bias(layer, grids)
        if spec is not None and not accumulated:
            grids[layer, "bias"] = _own_grid(layer, spec)
    if target.fixed_point:
        grids = limit_shifts(graph, grids)
    for layer in layers if accumulated else ():
        grids[layer, "bias"] = _accumulator_grid(layer, grids)
    return grids


def _bias(layer: Node) -> Any:
    return constant_of(layer.args[2]) if len(layer.args) > 2 else None


def _has_bias(layer: Node, grids: dict[Any, Grid]) -> bool:
    """Whether this is a quantized layer with a constant bias, and one scale for its input."""
    if role_of(layer) not in WEIGHTED or _bias(layer) is None:
        return False
    return all(x in grids for x in layer.args[:2]) and grids[layer.args[0]].axis is None


def _make_room_for_bias(layer: Node, grids: dict[Any, Grid]) -> None:
    """An engine stores a bias as bias / (input scale × weight scale), which must fit int32."""
    observed: Any = layer.args[1]
    x, weight = grids[layer.args[0]], grids[observed]
    least = (_bias(layer).double().abs() / (x.scale.double() * _LARGEST_BIAS)).float()
    # The groups of a transposed conv have one scale for channels at the same place in each.
    least = least.reshape(-1, weight.scale.numel()).amax(0).reshape(weight.scale.shape)
    if bool((least > weight.scale).any()):
        if len(observed.users) > 1:
            with layer.graph.inserting_before(layer):
                layer.update_arg(1, layer.graph.node_copy(observed))
        grids[layer.args[1]] = dataclasses.replace(weight, scale=weight.scale.maximum(least))


def _own_grid(layer: Node, spec: Spec) -> Grid:
    observer = make_observer(spec)
    observer.watching = f"the bias of {describe(layer)}"
    observer.observe_once(_bias(layer))
    return observer.grid()


def _accumulator_grid(layer: Node, grids: dict[Any, Grid]) -> Grid:
    x, weight = (grids[operand] for operand in layer.args[:2])
    scale, axis = x.scale * weight.scale, None if weight.axis is None else 0
    scale = scale if axis is None else scale.repeat(len(_bias(layer)) // len(scale))
    zeros, info = torch.zeros_like(scale, dtype=torch.int64), torch.iinfo(torch.int32)
    return Grid(scale, zeros, axis, info.min, info.max, torch.int32)
