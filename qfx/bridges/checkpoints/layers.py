"""A graph's layers under the names of the model's weights, and the way back into a float graph."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from qfx.errors import Error
from qfx.ir.analysis.origin import describe, name_of
from qfx.ir.edit import add_call, constant_of, literal, op_of, operand, prune, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import float4, qdq
from qfx.ir.numbers.annotations import reason_of
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT4
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import around_token_scales, known_value
from qfx.ir.numbers.pairs import add_dequantize, add_parameters
from qfx.ir.numbers.reasons import SMOOTHING
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import WEIGHTED, is_lookup, is_product, role_of
from qfx.passes.quantize import per_token

aten = torch.ops.aten
REMEDY = "Quantize for 'gpu', 'gpu-fp8', 'gpu-w4' or another target in docs/serving.md"


class Input(NamedTuple):
    """How a layer's input is rounded. Without a `scale`, each token or FP4 block finds its own."""

    dtype: torch.dtype
    scale: float | None = None
    zero_point: int = 0
    global_scale: float | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """The weight of experts has their matrices one under another."""

    weight: Tensor | Compressed
    input: Input | None = None
    bias: Tensor | None = None

    def reals(self) -> Tensor:
        return self.weight.reals() if isinstance(self.weight, Compressed) else self.weight


def unfit(why: str, remedy: str = REMEDY) -> Error:
    return Error(f"A compressed-tensors checkpoint cannot hold this graph: {why}. {remedy}.")


def _named(graph: Module, model: nn.Module) -> Iterator[tuple[str, Node, int]]:
    """Each op with a constant weight, after that weight's name, and with its position."""
    names, seen = model.state_dict().keys(), set[str]()
    for node in (x for x in graph.graph.nodes if is_product(x) or is_lookup(x)):
        path, position, leaves = name_of(node), int(not is_lookup(node)), ["weight"]
        if role_of(node) == "experts":
            if not hasattr(model.get_submodule(path), "is_transposed"):
                raise unfit(
                    f"{describe(node)} is not the library's usual module for experts",
                    "Use `qfx.save`",
                )
            leaves = ["down_proj"] if path in seen else ["gate_up_proj", "up_proj"]
            seen.add(path)
        weight = operand(node, position)
        while qdq.is_qdq(weight):
            weight = operand(weight)
        key = next((f"{path}.{leaf}" for leaf in leaves if f"{path}.{leaf}" in names), None)
        if key and constant_of(weight) is not None:
            yield key, node, position


def layers_in(graph: Module, model: nn.Module) -> dict[str, Layer]:
    """It raises an Error if the graph rounds or scales anything that these do not say."""
    found, covered = dict[str, Layer](), set[Node]()
    for key, node, position in _named(graph, model):
        given = _input_of(node) if role_of(node) == "linear" else None
        if key in found and found[key].input != given:
            raise unfit(f"{describe(node)} is called twice, with two scales for its input")
        found[key] = Layer(_weight_of(operand(node, position)), given, _bias_of(node))
        covered |= {node} if given else set()
    for node in graph.graph.nodes:
        if reason_of(node) == SMOOTHING:
            raise unfit(f"{describe(node)} scales a layer's input, which no module does")
        rounds = qdq.is_dequantize(node) and not _is_stored(node)
        for user in node.users if rounds or node.target is float4.ROUND else ():
            if user not in covered and user.target is not aten.sym_size.int:
                remedy = f"{REMEDY}, with `exclude=` for any conv"
                raise unfit(f"{describe(user)} has a quantized input, and is no nn.Linear", remedy)
    return found


def _is_stored(x: Node) -> bool:
    return _is_stored(operand(x)) if qdq.is_qdq(x) else constant_of(x) is not None


def _weight_of(x: Node) -> Tensor | Compressed:
    data = known_value(operand(x) if qdq.is_dequantize(x) else x)
    assert data is not None
    if not (qdq.is_dequantize(x) and (grid := Grid.of(x))):
        return data.cpu()
    grid = dataclasses.replace(grid, scale=grid.scale.cpu(), zero_point=grid.zero_point.cpu())
    packed = data if x.kwargs.get("shape") is not None else grid.format.pack(data)
    return Compressed(packed.cpu(), tuple(value_of(x).shape), grid)


def _input_of(layer: Node) -> Input | None:
    if (x := operand(layer)).target is float4.ROUND:
        return Input(FLOAT4, global_scale=literal(x, 1))
    grid = Grid.of(x) if qdq.is_dequantize(x) else None
    whole = grid and (grid.qmin, grid.qmax) == (grid.format.min, grid.format.max)
    if not (grid and whole) or grid.axis is not None:
        return None
    if around_token_scales(layer):
        return Input(grid.dtype)
    return Input(grid.dtype, float(grid.scale), int(grid.zero_point))


def _bias_of(layer: Node) -> Tensor | None:
    bias = layer.args[2] if role_of(layer) in WEIGHTED else None
    if (ends := around_token_scales(layer)) and op_of(ends[1]) is aten.add:
        bias = ends[1].args[1]
    value = known_value(bias)
    return None if value is None else value.cpu()


def insert(graph: Module, model: nn.Module, layers: Mapping[str, Layer]) -> None:
    """Give a canonical float graph these quantized weights and inputs."""
    inputs, tokens = dict[tuple[Node, Input], Node](), dict[Node, Spec]()
    for key, node, position in list(_named(graph, model)):
        if not (layer := layers.get(key)) or not isinstance(weight := layer.weight, Compressed):
            continue
        example = value_of(node.args[position])
        parameters = add_parameters(node, key, weight.grid)
        stored = add_dequantize(node, key, weight.values(), weight.grid, parameters, example)
        node.update_arg(position, stored)
        if (given := layer.input) and role_of(node) == "linear":
            if (operand(node), given) not in inputs:
                inputs[operand(node), given] = _rounded(node, given)
            node.update_arg(0, x := inputs[operand(node), given])
            if x.target is aten.alias.default:
                tokens[x] = Spec(dtype=given.dtype, per_token=True)
    for place, spec in tokens.items():
        per_token.insert(place, spec)
    prune(graph)


def _rounded(layer: Node, given: Input) -> Node:
    x = operand(layer)
    if given.dtype == FLOAT4:
        return add_call(layer, float4.ROUND, x, given.global_scale)
    if given.scale is None:
        return add_call(layer, aten.alias.default, x)
    ends = torch.tensor(given.scale), torch.tensor(given.zero_point)
    grid = Grid.for_spec(Spec(dtype=given.dtype), *ends)
    parameters = add_parameters(layer, x.name, grid)
    values = add_call(layer, grid.ops[0], x, *parameters)
    return add_dequantize(layer, x.name, values, grid, parameters, value_of(x))
