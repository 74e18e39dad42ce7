"""The layers of a Q/DQ graph, by what is quantized in them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import arguments, constant_of, op_of, operand, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import is_product, role_of

aten = torch.ops.aten
_NO_SCORES = "it has no kernel for attention with a quantized query and key"


def known_value(node: object) -> Tensor | None:
    """A constant, also behind a Q or a DQ, as unfolded weights and integer biases are."""
    if not (isinstance(node, Node) and qdq.is_qdq(node)):
        return constant_of(node)
    given = [known_value(x) if isinstance(x, Node) else x for x in node.args]
    if any(new is None and old is not None for new, old in zip(given, node.args, strict=True)):
        return None
    assert callable(node.target)
    return node.target(*given, **node.kwargs)


def is_compressed_layer(node: Node) -> bool:
    """Whether it computes in float on a quantized weight, which may be a constant behind a Q."""
    if not (is_product(node) and qdq.is_dequantize(weight := operand(node, 1))):
        return False
    stored = operand(weight)
    if constant_of(operand(stored) if qdq.is_quantize(stored) else stored) is None:
        return False
    in_blocks = weight.target is qdq.DQ_ANY and arguments(weight)["block"] is not None
    return in_blocks or qdq.format_in(weight).packed or not qdq.is_dequantize(node.args[0])


def is_quantized_layer(node: Node) -> bool:
    """Whether it multiplies two quantized operands, in formats that one kernel may take."""
    both = is_product(node) and all(map(qdq.is_dequantize, node.args[:2]))
    return both and not is_compressed_layer(node)


def around_token_scales(layer: Node) -> tuple[Node, Node] | None:
    """For a layer with a scale for each token: its float input, and its result with any bias."""
    source = operand(operand(layer)) if qdq.is_dequantize(layer.args[0]) else None
    source, users = operand(source) if source and qdq.is_quantize(source) else None, [*layer.users]
    if not (source and op_of(source) is aten.div and len(users) == 1):
        return None
    if op_of(result := users[0]) is not aten.mul or result.args[1] is not source.args[1]:
        return None
    added = (x for x in result.users if op_of(x) is aten.add and name_of(x) == name_of(layer))
    return operand(source), next(added, result)


def has_quantized_scores(node: Node) -> bool:
    """Whether it is attention, with a quantized query and key."""
    return role_of(node) == "attention" and all(map(qdq.is_dequantize, node.args[:2]))


def why_scores_in_float(attention: Node) -> str | None:
    """Why no engine would multiply this op's query and key in int8, if they were quantized."""
    query, key = (value_of(x) for x in attention.args[:2])
    shared = arguments(attention)["enable_gqa"] and query.shape[-3] != key.shape[-3]
    if query.ndim != key.ndim or shared:
        return "its query and key differ in their heads"
    return None if constant_of(attention.args[1]) is None else "its key is a constant"


def quantized_layers(graph: GraphModule) -> list[Node]:
    return list(filter(is_quantized_layer, graph.graph.nodes))


def compressed_layers(graph: GraphModule) -> dict[Node, Grid]:
    """Each with the grid of its weight."""
    found = filter(is_compressed_layer, graph.graph.nodes)
    return {node: grid for node in found if (grid := Grid.of(operand(node, 1)))}


def slow_layers(
    graph: GraphModule,
    both: Callable[[Node], str | None] = lambda _: None,
    weight: Callable[[Node, Grid], str | None] = lambda *_: None,
    scores: Callable[[Node], str | None] = lambda _: _NO_SCORES,
) -> dict[Node, str]:
    """The quantized layers that an engine computes in float, each with the reason.

    Args:
        both: Why it does so for a layer whose operands are both quantized.
        weight: What sort of weight a layer has, if the engine cannot keep that compressed.
        scores: Why it does so for attention with a quantized query and key.
    """
    found = {node: both(node) for node in quantized_layers(graph)}
    for node, grid in compressed_layers(graph).items():
        found[node] = (lacking := weight(node, grid)) and f"it has no kernel for {lacking}"
    found |= {node: scores(node) for node in graph.graph.nodes if has_quantized_scores(node)}
    return {node: why for node, why in found.items() if why}
