"""What a graph must keep to, so that a server can run it as the model's own modules."""

import collections

from torch.fx import Graph, GraphModule, Node

from qfx.ir.edit import operand, owner_of, reachable, readers, value_of
from qfx.ir.roles import is_lookup, is_product, role_of
from qfx.ir.state import State


def is_served(graph: GraphModule) -> bool:
    """Whether its target is for checkpoints, and it is of a model that one can hold.

    None holds a conv whose input is quantized.
    """
    state = State(graph)
    if state.parameters is None or not (state.target and state.target.served):
        return False
    convs = (x for x in graph.graph.nodes if role_of(x) in ("conv", "conv_transpose"))
    return not (state.target.activation and "conv" in state.target.anchors and any(convs))


def may_have_bias(layer: Node) -> bool:
    return layer.args[2] is not None or not is_served(owner_of(layer))


def siblings(graph: Graph) -> list[list[Node]]:
    """The linear layers that read one tensor, as query, key and value do. Servers join them."""
    found = collections.defaultdict[Node, list[Node]](list)
    for node in (x for x in graph.nodes if role_of(x) == "linear"):
        x = operand(node)
        found[operand(x) if x.op == "call_module" else x].append(node)
    return [layers for layers in found.values() if len(layers) > 1]


def is_head(layer: Node) -> bool:
    """Whether it is a last layer, with a result for each row of an embedding table."""
    tables = {value_of(operand(x)).shape[0] for x in layer.graph.nodes if is_lookup(x)}
    if value_of(layer).shape[-1] not in tables:
        return False
    return not any(map(is_product, reachable(readers(layer), readers)))
