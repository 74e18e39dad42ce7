"""Running all batches through a graph one node at a time, so that a pass can act between layers."""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qfx.data.batches import Batches, blaming
from qfx.errors import Error, progress
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import attribute, is_float, operand, readers, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import float4
from qfx.ir.ops.experts import EXPERTS
from qfx.ir.roles import role_of
from qfx.ir.types import Function, Runtime

aten = torch.ops.aten
Stop = Function
"""Given a layer's input in each batch, it may return another weight for the layer to run with.

For experts, an input is a pair with the choices.
"""


class Exact(NamedTuple):
    """A layer's input in the float model. With a residual, also its error, and their sum there."""

    input: Tensor
    residual_error: Tensor | None = None
    sum: Tensor | None = None


def residual_of(layer: Node) -> Node | None:
    """The earlier tensor to which a layer's result is added, if that is its only use."""
    x = layer
    while len(users := readers(x)) == 1 and role_of(users[0]) == "dropout":
        x = users[0]
    if len(users) != 1 or users[0].target is not aten.add.Tensor or users[0].kwargs:
        return None
    other = next((_unobserved(y) for y in users[0].all_input_nodes if y is not x), None)
    if other is None or other.op == "get_attr" or not (other < layer and is_float(other)):
        return None
    return other if str(value_of(other).shape) == str(value_of(layer).shape) else None


@torch.no_grad()
def in_lockstep(
    graph: GraphModule,
    batches: Batches,
    stops: Mapping[Node, Stop],
    compared: Collection[Node] = (),
    room: int = 2**30,
) -> None:
    """Observers are skipped, but for those of FP4. So is whatever no stop depends on.

    The stops of the `compared` layers also get an `Exact` for each batch, from a second run with
    the graph's own weights. Only as many batches are run as keep the activations that are alive at
    once within `room`, or within half the size of the weights.
    """
    if not isinstance(graph, Module):
        raise Error("This pass needs a graph that `qfx.capture(model, example)` made.")
    residuals = {node: x for node in compared if (x := residual_of(node))}
    last_reader = _last_readers(graph, stops, residuals)
    nodes = [node for node in graph.graph.nodes if node in last_reader or node in stops]
    room = max(room, sum(x.nbytes for x in graph.parameters()) // 2) // (1 + bool(compared))
    given, started = _affordable(graph, batches, last_reader, room), itertools.count(1)
    ours, exact = _Run(graph, given), _Run(graph, given if compared else ())
    for node in (node for node in nodes if node.op == "call_function"):
        if node in last_reader or node in residuals:
            exact.compute(node)
        changed: dict[int, Sequence[Runtime]] = {}
        if node in stops:
            progress.info("Layer %d of %d", next(started), len(stops))
            seen = changed[0] = ours.rounded(operand(node))
            if node.target is EXPERTS:
                seen = list(zip(seen, ours.values(operand(node, 2)), strict=True))
            more = [_exact(node, residuals.get(node), ours, exact)] if node in compared else []
            if (weight := stops[node](seen, *more)) is not None:
                changed[1] = [weight] * len(given)
        if node in last_reader:
            ours.compute(node, changed)
        for x in (x for x in _sources(node, residuals) if last_reader.get(x) is node):
            ours.forget(x)
            exact.forget(x)


class _Run:
    """Each live node's result for every batch."""

    def __init__(self, graph: Module, batches: Sequence[Sequence[Tensor]]) -> None:
        inputs = graph.graph.find_nodes(op="placeholder")
        self._graph, self._rounded = graph, dict[Node, list[Tensor]]()
        self._results = [dict(zip(inputs, x, strict=True)) for x in batches]

    def _read(self, own: Mapping[Node, Runtime], x: Node) -> Runtime:
        return attribute(self._graph, x) if (x := _unobserved(x)).op == "get_attr" else own[x]

    def values(self, x: Node) -> list[Runtime]:
        return [self._read(own, x) for own in self._results]

    def rounded(self, x: Node) -> list[Runtime]:
        """The same, but in FP4 behind such an observer. The last are kept for their next reader."""
        observer = attribute(self._graph, x) if x.op == "call_module" else None
        if not (observer and observer.spec.in_dynamic_blocks):
            return self.values(x)
        if x not in self._rounded:
            self._rounded.clear()
            self._rounded[x] = [float4.rounded(y, observer.global_scale()) for y in self.values(x)]
        return self._rounded[x]

    def compute(self, node: Node, changed: Mapping[int, Sequence[Runtime]] = {}) -> None:
        """`changed` has other operands for each batch, by position."""
        compute: Runtime = _linear if node.target is aten.linear.default else node.target
        for index, own in enumerate(self._results):
            args, kwargs = map_arg((node.args, node.kwargs), functools.partial(self._read, own))
            own_args = (changed[i][index] if i in changed else x for i, x in enumerate(args))
            with blaming(f"Calibration batch {index}"):
                own[node] = compute(*own_args, **kwargs)

    def forget(self, x: Node) -> None:
        for own in self._results:
            own.pop(x, None)


def _exact(layer: Node, residual: Node | None, ours: _Run, exact: _Run) -> list[Exact]:
    inputs = exact.values(operand(layer))
    if residual is None:
        return list(map(Exact, inputs))
    parts = inputs, exact.values(layer), exact.values(residual), ours.values(residual)
    return [Exact(x, right - got, right + y) for x, y, right, got in zip(*parts, strict=True)]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On a batch's few rows, oneDNN's kernel is a quarter quicker than the one PyTorch picks."""
    plain = x.is_cpu and x.dtype == torch.float32 and x.numel() and min(x.ndim, weight.ndim) > 1
    if plain and torch.backends.mkldnn.is_available() and (bias is None or bias.ndim == 1):
        operands = x.contiguous(), weight.contiguous(), bias
        return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def _unobserved(x: Node) -> Node:
    return _unobserved(operand(x)) if x.op == "call_module" and x.args else x


def _sources(node: Node, residuals: Mapping[Node, Node] = {}) -> set[Node]:
    return {*map(_unobserved, node.all_input_nodes), *filter(None, [residuals.get(node)])}


def _last_readers(
    graph: GraphModule, stops: Mapping[Node, Stop], residuals: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Each node that a stop depends on, with the last of those to read it."""
    found: dict[Node, Node] = {}
    for node in reversed(graph.graph.nodes):
        for x in _sources(node, residuals) if node in found or node in stops else ():
            found.setdefault(x, node)
    return found


def _affordable(
    graph: Module, batches: Batches, last_reader: Mapping[Node, Node], most: int
) -> list[Sequence[Tensor]]:
    """Flat inputs. Activations are taken to grow as the inputs do, from the example's sizes."""

    def size(node: Node) -> int:
        varies = node.op != "get_attr" and isinstance(value_of(node), Tensor)
        return math.prod(example_shape(node)) * value_of(node).itemsize if varies else 0

    alive = peak = 0
    for node in graph.graph.nodes:
        peak = max(peak, alive := alive + size(node) * (node in last_reader))
        alive -= sum(size(x) for x in _sources(node) if last_reader.get(x) is node)
    example = sum(map(size, graph.graph.find_nodes(op="placeholder")))
    room, found = most * example / max(peak, 1), list[Sequence[Tensor]]()
    for index, call in enumerate(batches):
        batches.check(index, call, graph.signature)
        flat = graph.signature.flatten(call.args, call.kwargs)
        if (room := room - sum(x.nbytes for x in flat)) < 0 and found:
            break
        found.append(flat)
    return found
