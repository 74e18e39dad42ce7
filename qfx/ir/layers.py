"""The layers of a Q/DQ graph, by what is quantized in them."""

from torch.fx import GraphModule, Node

from qfx.ir import qdq
from qfx.ir.edit import arguments, constant_of, operand
from qfx.ir.grid import Grid
from qfx.ir.roles import is_product, role_of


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


def has_quantized_scores(node: Node) -> bool:
    """Whether it is attention, with a quantized query and key."""
    return role_of(node) == "attention" and all(map(qdq.is_dequantize, node.args[:2]))


def quantized_layers(graph: GraphModule) -> list[Node]:
    return list(filter(is_quantized_layer, graph.graph.nodes))


def compressed_layers(graph: GraphModule) -> dict[Node, Grid]:
    """Each with the grid of its weight."""
    found = filter(is_compressed_layer, graph.graph.nodes)
    return {node: grid for node in found if (grid := Grid.of(operand(node, 1)))}
