"""Each layer of a Q/DQ graph beside the same layer of the float model."""

import collections
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import Node

from qfx.capturing.model import capture
from qfx.data.calls import Call
from qfx.ir.analysis.origin import name_of, op_name
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import is_mutation, nodes_in, operand, reachable, results_of
from qfx.ir.module import Module
from qfx.ir.numbers import float4, qdq
from qfx.ir.numbers.annotations import reason_of
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import around_token_scales, is_compressed_layer, is_quantized_layer
from qfx.ir.numbers.reasons import SMOOTHING
from qfx.ir.roles import multiply_adds
from qfx.ir.run import run
from qfx.ir.state import State
from qfx.ir.types import Function
from qfx.passes import Pipeline
from qfx.passes.rewrite import sequences
from qfx.passes.rewrite.fold_shuffles import NOTE as SHUFFLES
from qfx.report.noise import Noise
from qfx.targets import get_target

_BINS = 48
Range = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class LayerError:
    """How one quantized layer does.

    Attributes:
        sqnr: Of its result, with every layer before it quantized too.
        sensitivity: The SQNR of the model's output when it alone is quantized.
        counts, span: A histogram of its input in the float model, and that histogram's ends.
        grid: The clipping range of its input, if that has a static per-tensor scale.
        clipped: The share of its input that lies outside that range.
    """

    name: str
    op: str
    multiply_adds: int
    sqnr: float
    sensitivity: float
    counts: tuple[int, ...]
    span: Range
    grid: Range | None
    clipped: float


@torch.no_grad()
def layer_errors(model: nn.Module, graph: Module, call: Call) -> list[LayerError]:
    """Measure on one batch. That takes about half a float pass for each quantized layer."""
    target = State(graph).target or get_target("qnnpack")  # It has the fewest rewrites.
    notes = State(graph).notes
    rewrites = sequences.rewrites(target, equalize="equalized" in notes, reorder=SHUFFLES in notes)
    reference = Pipeline(rewrites).in_place(capture(model, call, batch=False)).graph_module
    assert isinstance(reference, Module)
    in_float, exact, quantized = _by_name(reference), _values(reference, call), _values(graph, call)
    outputs, errors = nodes_in(results_of(reference)), []
    for key, node in _by_name(graph).items():
        twin = in_float.get(key)
        if not (twin and (is_quantized_layer(node) or is_compressed_layer(node))):
            continue
        if quantized[node].shape != exact[twin].shape:
            continue
        first, last = around_token_scales(node) or (_before_qdq(operand(node)), node)
        before, after = (_factor(graph, node, side).to(exact[twin]) for side in ("input", "result"))
        sqnr = Noise().add([exact[twin]], [quantized[last] / after]).sqnr
        second = _before_qdq(operand(node, 1))
        operands = [(first, exact[operand(twin)] * before), (second, exact[operand(twin, 1)])]
        fed = {_before_smoothing(x): y for x, y in operands if x.op != "get_attr"}
        needed = reachable([last], lambda x: set(x.all_input_nodes).difference(fed))  # noqa: B023
        alone = _values(graph, call, fed, needed)
        changed = reachable(twin.users, lambda x: x.users)
        later = _values(reference, call, exact | {twin: alone[last] / after}, changed)
        ends = [exact[x] for x in outputs], [later[x] for x in outputs]
        if any(torch.is_tensor(a) and a.shape != b.shape for a, b in zip(*ends, strict=True)):
            ends = [exact[twin]], [later[twin]]  # Its error changed which results are selected.
        sensitivity = Noise().add(*ends).sqnr
        work = multiply_adds(node, example_shape)
        grid = Grid.of(operand(node)) if qdq.is_qdq(operand(node)) else None
        shown = _histogram(alone[first], grid if last is node else None)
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


def _factor(graph: Module, layer: Node, side: str) -> Tensor:
    return (State(graph).factors or {}).get(f"{name_of(layer)}:{side}", torch.ones(()))


def _before_qdq(x: Node) -> Node:
    return _before_qdq(operand(x)) if qdq.is_qdq(x) or x.target is float4.ROUND else x


def _before_smoothing(x: Node) -> Node:
    return _before_smoothing(operand(x)) if reason_of(x) == SMOOTHING else x


def _values(
    graph: Module,
    call: Call,
    known: dict[Node, Tensor] | None = None,
    only: set[Node] | None = None,
) -> dict[Node, Tensor]:
    """The `known` results, and those of every node, or of `only` these. Buffers are not written."""
    values = dict(known or {})

    def step(node: Node, args: Sequence[object], compute: Function) -> object:
        if (only is None or node in only) and not is_mutation(node):
            values[node] = compute(*args)
        return values.get(node)

    run(graph, graph.signature.flatten(call.args, call.kwargs), step)
    return values


def _histogram(x: Tensor, grid: Grid | None) -> tuple[tuple[int, ...], Range, Range | None, float]:
    """The last four fields of a `LayerError`."""
    x, limits, clipped = x.float(), None, 0.0
    low, high = float(x.min()), float(x.max())
    if grid and grid.axis is None:
        first, last = map(float, grid.limits(()))
        half_step = float(grid.scale) / 2
        clipped = float(((x < first - half_step) | (x > last + half_step)).float().mean())
        low, high, limits = min(low, first), max(high, last), (first, last)
    high = max(high, low + 1e-30)
    return tuple(torch.histc(x, _BINS, low, high).int().tolist()), (low, high), limits, clipped
