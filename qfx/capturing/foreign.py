"""Taking in a graph that `torch.export` or torchao made."""

import collections
import copy

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule, Node

from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.model import capture
from qfx.capturing.reference import is_reference
from qfx.data.calls import Call
from qfx.errors import Error
from qfx.ir import private
from qfx.ir.analysis import origin
from qfx.ir.analysis.origin import describe, op_name
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import operand, value_of
from qfx.ir.module import Module
from qfx.ir.numbers.annotations import annotation_of, by_hand, set_annotation
from qfx.ir.partial import Partial


def adopt(graph: object, verb: str) -> Module:
    """A qfx graph as it is. Another tool's is captured again, for the shapes it was made for."""
    if isinstance(graph, Module):
        graph.check_file()
        return graph
    if isinstance(graph, Partial):
        raise Error(
            f"`qfx.{verb}` takes one graph, but this model was quantized in parts and still runs "
            "its own Python. Call it on each of `.parts.values()`."
        )
    if isinstance(graph, ExportedProgram):
        graph = graph.module()
    if is_reference(graph):
        raise Error(
            f"`qfx.{verb}` needs shapes, which `convert_to_reference_fx` does not record. Pass "
            "`qfx.capture(graph, example)`."
        )
    nodes = graph.graph.find_nodes(op="placeholder") if isinstance(graph, GraphModule) else []
    if not (isinstance(graph, GraphModule) and nodes) or any(
        "val" not in node.meta for node in nodes
    ):
        raise Error(
            f"`qfx.{verb}` takes a graph, not a {type(graph).__name__} without shapes. Make one "
            "with `qfx.quantize(model, calibration)` or `qfx.capture(model, example)`."
        )
    items, axes = list[object](), Axes()
    for node in nodes:
        value = value_of(node)
        if isinstance(value, torch.Tensor):
            index = sum(isinstance(item, torch.Tensor) for item in items)
            free = [i for i, n in enumerate(value.shape) if isinstance(n, torch.SymInt)]
            axes |= {(index, axis): Dim.AUTO for axis in free}
            value = torch.zeros(example_shape(node), dtype=value.dtype, device=value.device)
        items.append(value)
    info = getattr(private.codegen_of(graph.graph), "pytree_info", None)
    args, kwargs = private.tree_unflatten(items, info.in_spec) if info else (items, {})
    graph = _without_batch_counts(graph)
    return with_annotations(graph, capture(graph, Call(tuple(args), kwargs), axes, batch=False))


def _without_batch_counts(graph: GraphModule) -> GraphModule:
    """After training, torchao leaves the counter of a batch norm whose class it does not know."""

    def counts(of: GraphModule) -> list[Node]:
        return [
            node
            for node in of.graph.find_nodes(op="call_function", target=torch.ops.aten.add_.Tensor)
            if str(operand(node).target).endswith("num_batches_tracked")
            and len(operand(node).users) == 1
            and not node.users
        ]

    if counts(graph):
        for node in counts(graph := copy.deepcopy(graph)):
            graph.graph.erase_node(node)
        graph.recompile()
    return graph


def with_origins(model: nn.Module) -> nn.Module:
    """The model, or a completed copy if it is a graph with new nodes that have no module path."""
    if isinstance(model, Module) and any(map(origin.is_orphan, model.graph.nodes)):
        origin.complete(model := copy.deepcopy(model))
    return model


def with_annotations(model: nn.Module, graph: Module) -> Module:
    """Copy `model`'s hand-made annotations to the graph that was captured from it."""
    for source in (module for module in model.modules() if isinstance(module, GraphModule)):
        if not (marked := [node for node in source.graph.nodes if by_hand(node)]):
            continue
        theirs, ours = _by_op(source), _by_op(graph)
        matches = {
            old: new
            for op, nodes in theirs.items()
            if source is model and len(nodes) == len(ours[op])
            for old, new in zip(nodes, ours[op], strict=True)
        }
        for node in marked:
            if node not in matches:
                raise Error(
                    f"The annotation of {describe(node)} cannot be kept, since that node is not "
                    "found again when the model is captured. Annotate a node that is in use, in "
                    "the graph that `qfx.capture` makes of the whole model."
                )
            set_annotation(matches[node], annotation_of(node))
    return graph


def _by_op(graph: GraphModule) -> dict[tuple[str, str], list[Node]]:
    """The nodes that are in use, in an order that capture keeps. `relu_` counts as `relu`."""
    live, found = set[Node](), collections.defaultdict(list)
    for node in reversed(graph.graph.nodes):
        if node.is_impure() or live.intersection(node.users):
            live.add(node)
            name = op_name(node).rstrip("_") if node.op == "call_function" else ""
            found[node.op, str(node.target) if node.op == "get_attr" else name].append(node)
    return found
