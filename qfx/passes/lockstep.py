"""Running all batches through a graph one node at a time, so that a pass can act between layers."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qfx.data.batches import Batches, blaming
from qfx.errors import Error, progress
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import attribute, operand, value_of
from qfx.ir.module import Module
from qfx.ir.ops.experts import EXPERTS
from qfx.ir.types import Runtime

_MOST_BYTES = 2**30

Stop = Callable[[Sequence[Runtime]], Tensor | None]
"""Given a layer's input in each batch, it may return another weight for the layer to run with.

For experts, an input is a pair with the choices.
"""


@torch.no_grad()
def in_lockstep(graph: GraphModule, batches: Batches, stops: Mapping[Node, Stop]) -> None:
    """Observers are skipped, and so is whatever no stop depends on.

    Only as many batches are run as keep the activations that are alive at once within 1 GiB.
    """
    if not isinstance(graph, Module):
        raise Error("This pass needs a graph that `qfx.capture(model, example)` made.")
    last_reader = _last_readers(graph, stops)
    nodes = [node for node in graph.graph.nodes if node in last_reader or node in stops]
    inputs = graph.graph.find_nodes(op="placeholder")
    results = [dict(zip(inputs, x, strict=True)) for x in _affordable(graph, batches, last_reader)]

    started = itertools.count(1)

    def read(own: Mapping[Node, Runtime], x: Node) -> Runtime:
        return attribute(graph, x) if (x := _unobserved(x)).op == "get_attr" else own[x]

    for node in (node for node in nodes if node.op == "call_function"):
        if node in stops:
            progress.info("Layer %d of %d", next(started), len(stops))
        given = node.args[0:3:2] if node.target is EXPERTS else node.args[:1] and node.args[0]
        seen = (map_arg(given, functools.partial(read, own)) for own in results)
        weight = stops[node](list(seen)) if node in stops else None
        compute = _linear if node.target is torch.ops.aten.linear.default else node.target
        for index, own in enumerate(results):
            if node in last_reader:
                args, kwargs = map_arg((node.args, node.kwargs), functools.partial(read, own))
                args = args if weight is None else (args[0], weight, *args[2:])
                with blaming(f"Calibration batch {index}"):
                    own[node] = compute(*args, **kwargs)
            for x in _sources(node):
                if last_reader.get(x) is node:
                    own.pop(x, None)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On a batch's few rows, oneDNN's kernel is a quarter quicker than the one PyTorch picks."""
    plain = x.is_cpu and x.dtype == torch.float32 and x.numel() and min(x.ndim, weight.ndim) > 1
    if plain and torch.backends.mkldnn.is_available() and (bias is None or bias.ndim == 1):
        operands = x.contiguous(), weight.contiguous(), bias
        return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def _unobserved(x: Node) -> Node:
    return _unobserved(operand(x)) if x.op == "call_module" and x.args else x


def _sources(node: Node) -> set[Node]:
    return set(map(_unobserved, node.all_input_nodes))


def _last_readers(graph: GraphModule, stops: Mapping[Node, Stop]) -> dict[Node, Node]:
    """Each node that a stop depends on, with the last of those to read it."""
    found: dict[Node, Node] = {}
    for node in reversed(graph.graph.nodes):
        for x in _sources(node) if node in found or node in stops else ():
            found.setdefault(x, node)
    return found


def _affordable(
    graph: Module, batches: Batches, last_reader: Mapping[Node, Node]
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
    room, found = _MOST_BYTES * example / max(peak, 1), list[Sequence[Tensor]]()
    for index, call in enumerate(batches):
        batches.check(index, call, graph.signature)
        flat = graph.signature.flatten(call.args, call.kwargs)
        if (room := room - sum(x.nbytes for x in flat)) < 0 and found:
            break
        found.append(flat)
    return found
