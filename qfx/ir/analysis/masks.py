"""Finding the tensors that may hold an attention mask's huge values, which no scale can span."""

import torch
from torch.fx import Graph, Node

from qfx.ir.edit import is_float, op_of, reachable
from qfx.ir.roles import role_of

aten = torch.ops.aten
_FILLS = (aten.masked_fill, aten.where)
_ARITHMETIC = (aten.add, aten.sub, aten.rsub, aten.mul, aten.div)
_MOVES = (aten.to, aten._to_copy, aten.type_as, aten.expand, aten.clone, aten.maximum, aten.max)
_NORMALIZERS = (aten.softmax, aten.log_softmax, aten.exp)


def masked_scores(graph: Graph) -> set[Node]:
    """The ops between a softmax and the layers before it, if they fill in or add anything.

    matmul → mul → add(mask) → softmax    gives mul, add, softmax, and what computes the mask
    """
    found: set[Node] = set()
    for node in graph.nodes:
        if role_of(node) == "attention" and isinstance(mask := _mask_of(node), Node):
            found |= _light_ancestors([mask])
        elif op_of(node) in _NORMALIZERS:
            region = _light_ancestors(_floats(node))
            if any(map(_applies_mask, region)):
                found |= {node, *region}
    return found


def _mask_of(attention: Node) -> object:
    return attention.args[3] if len(attention.args) > 3 else attention.kwargs.get("attn_mask")


def _applies_mask(node: Node) -> bool:
    return op_of(node) in _FILLS or (op_of(node) in (aten.add, aten.sub) and len(_floats(node)) > 1)


def _floats(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if is_float(x)]


def _is_light(node: Node) -> bool:
    light = op_of(node) in (*_FILLS, *_ARITHMETIC, *_MOVES)
    return light or role_of(node) in ("reshape", "select", "clamp")


def _light_ancestors(start: list[Node]) -> set[Node]:
    return reachable(filter(_is_light, start), lambda node: filter(_is_light, _floats(node)))
