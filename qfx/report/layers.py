"""Each layer of a Q/DQ graph beside the same layer of the float model."""

import collections
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from qfx.capturing.model import capture
from qfx.data.batches import Call
from qfx.ir import qdq
from qfx.ir.annotations import reason_of
from qfx.ir.edit import attribute, is_mutation
from qfx.ir.module import Module
from qfx.ir.origin import name_of, op_name
from qfx.ir.reasons import SMOOTHING
from qfx.ir.roles import multiply_adds
from qfx.ir.shapes import example_shape
from qfx.ir.state import State
from qfx.passes import Pipeline
from qfx.passes.rewrite import sequences
from qfx.report.noise import Noise
from qfx.targets import get_target

_BINS = 48


@dataclasses.dataclass(frozen=True)
class LayerError:
    """How one quantized layer does.

    Attributes:
        sqnr: Of its result, with every layer before it quantized too.
        sensitivity: The SQNR of the model's output when it alone is quantized.
        counts, span: A histogram of its input in the float model, and that histogram's ends.
        grid: The lowest and highest value on its input's grid, if that has one fixed scale.
        clipped: The share of its input that lies beyond those.
    """

    name: str
    op: str
    multiply_adds: int
    sqnr: float
    sensitivity: float
    counts: tuple[int, ...]
    span: tuple[float, float]
    grid: tuple[float, float] | None
    clipped: float


@torch.no_grad()
def layer_errors(model: nn.Module, graph: Module, call: Call) -> list[LayerError]:
    """Measure on one batch. That takes about half a float pass for each quantized layer."""
    target = State(graph).target or get_target("qnnpack")  # Which has the fewest rewrites.
    rewrites = sequences.rewrites(target, equalize="equalized" in State(graph).notes)
    reference: Any = Pipeline(rewrites).in_place(capture(model, call, batch=False)).graph_module
    theirs = _by_name(reference)
    pairs = {n: theirs[key] for key, n in _by_name(graph).items() if key in theirs and _rounds(n)}
    exact = dict(_run(reference, _inputs(reference, call)))
    outputs: Any = reference.graph.output_node().args[0]
    sqnrs = {
        node: Noise().add([exact[pairs[node]]], [result]).sqnr
        for node, result in _run(graph, _inputs(graph, call))
        if node in pairs and result.shape == exact[pairs[node]].shape
    }
    errors = []
    for node, sqnr in sqnrs.items():
        twin = pairs[node]
        operands = zip(node.args[:2], twin.args[:2], strict=True)
        fed = {_source(x): exact[y] for x, y in operands if not _is_weight(x)}  # type: ignore[index]
        alone = dict(_run(graph, fed, _ancestors(node, fed)))
        after = dict(_run(reference, exact | {twin: alone[node]}, _descendants(twin)))
        changed = [after.get(x, exact.get(x)) for x in outputs]
        sensitivity = Noise().add([exact.get(x) for x in outputs], changed).sqnr
        rounding: Any = node.args[0]
        work = multiply_adds(node, example_shape)
        shown = _histogram(alone[_unrounded(rounding)], rounding)
        errors.append(LayerError(name_of(node), op_name(node), work, sqnr, sensitivity, *shown))
    return errors


def _by_name(graph: Module) -> dict[tuple[str, int], Node]:
    """The layers, each by its name and by how many of that name came before it."""
    seen: collections.Counter[str] = collections.Counter()
    layers = {}
    for node in graph.graph.nodes:
        if node.op == "call_function" and multiply_adds(node, example_shape):
            layers[name_of(node), seen[name_of(node)]] = node
            seen[name_of(node)] += 1
    return layers


def _rounds(layer: Node) -> bool:
    return all(map(qdq.is_dequantize, layer.args[:2]))


def _unrounded(x: Any) -> Any:
    while qdq.is_qdq(x):
        x = x.args[0]
    return x


def _is_weight(x: Any) -> bool:
    return _unrounded(x).op == "get_attr"


def _source(x: Any) -> Node:
    """The tensor that the float model has in this operand's place."""
    x = _unrounded(x)
    while reason_of(x) == SMOOTHING:
        x = x.args[0]
    return x


def _ancestors(node: Node, known: Collection[Node]) -> set[Node]:
    found, pending = set(), [node]
    while pending:
        found.add(node := pending.pop())
        pending += [x for x in node.all_input_nodes if x not in known and x not in found]
    return found


def _descendants(node: Node) -> set[Node]:
    found, pending = set(), list(node.users)
    while pending:
        found.add(node := pending.pop())
        pending += [user for user in node.users if user not in found]
    return found


def _inputs(graph: Module, call: Call) -> dict[Node, Any]:
    tensors = graph.signature.flatten(call.args, call.kwargs)
    return dict(zip(graph.graph.find_nodes(op="placeholder"), tensors, strict=True))


def _run(
    graph: Module, known: dict[Node, Any], only: Collection[Node] | None = None
) -> Iterator[tuple[Node, Any]]:
    """Yield what is known, then compute the other nodes, or `only` these, in order."""
    values = dict(known)
    yield from known.items()
    for node in graph.graph.nodes:
        if (node in known if only is None else node not in only) or is_mutation(node):
            continue
        if node.op == "get_attr":
            values[node] = attribute(graph, node)
        elif node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        else:
            continue
        yield node, values[node]


def _histogram(x: Tensor, rounding: Any) -> tuple[Any, ...]:
    x, grid, clipped = x.float(), None, 0.0
    low, high = float(x.min()), float(x.max())
    if rounding.target is qdq.DQ:
        scale, zero_point, qmin, qmax = rounding.args[1:5]
        grid = ((qmin - zero_point) * scale, (qmax - zero_point) * scale)
        clipped = float(((x < grid[0] - scale / 2) | (x > grid[1] + scale / 2)).float().mean())
        low, high = min(low, grid[0]), max(high, grid[1])
    high = max(high, low + 1e-30)
    return tuple(torch.histc(x, _BINS, low, high).int().tolist()), (low, high), grid, clipped
