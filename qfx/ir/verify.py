"""The invariants that hold between passes."""

import torch
from torch.fx import GraphModule, Node

from qfx.errors import Error, summary
from qfx.ir.analysis import shapes
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import are_floats, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.numbers.grid import Grid


def verify(graph: GraphModule, *, afresh: bool = False) -> None:
    """Raise an Error that names the first node that is wrong.

    New nodes get their shapes. With `afresh`, all nodes' shapes are worked out again.
    """
    try:
        graph.graph.lint()
    except RuntimeError as error:
        raise Error(summary(error)) from error
    for node in graph.graph.nodes if afresh else ():
        if node.op != "placeholder":
            node.meta.pop("val", None)
    shapes.complete(graph)
    for node in graph.graph.nodes:
        if problem := _annotation_problem(node) or _qdq_problem(node):
            raise Error(f"{describe(node)} {problem}.")


def _annotation_problem(node: Node) -> str | None:
    annotation = annotation_of(node)
    for position, _ in annotation.inputs if annotation else ():
        if not are_floats(node.args[position : position + 1]):
            return f"is annotated on argument {position}, which is not a float tensor"
    return None


def _qdq_problem(node: Node) -> str | None:
    if not qdq.is_qdq(node):
        return None
    source, grid = node.args[0], Grid.of(node)
    if grid and not bool((grid.scale.isfinite() & (grid.scale > 0)).all()):
        return "has a scale that is not a positive, finite number"
    number = qdq.format_in(node)
    if node.target not in (qdq.Q_ANY, qdq.DQ_ANY) and (number.packed or not number.integer):
        return f"is PyTorch's op, which is wrong for {number.dtype}. Quantize with a `qfx.Spec`"
    stored = torch.uint8 if node.kwargs.get("shape") is not None else number.storage
    if qdq.is_dequantize(node) and value_of(source).dtype != stored:
        return f"expects {stored}, but is given {value_of(source).dtype}"
    if node.target is qdq.DQ and isinstance(source, Node) and source.target is qdq.Q:
        same = source.args[1:3] == node.args[1:3]
        return None if same else "has another scale or zero point than the Q that feeds it"
    return None
