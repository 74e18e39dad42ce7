"""Holding an engine to the graph that it was given."""

import copy
import dataclasses
import warnings

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx import api
from qfx.capturing.foreign import adopt
from qfx.data.batches import Batches, Call
from qfx.engines import Engine, Lowered
from qfx.ir.analysis.origin import describe
from qfx.ir.calls.signature import SignatureCodeGen
from qfx.ir.calls.tree import Tree
from qfx.ir.edit import arguments, constant_of, is_float, nodes_in, operand
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.types import Anything
from qfx.testing.trace import distance, magnitude, outputs_of, trace

_TRIALS = 4


def assert_engine_agrees(
    graph: GraphModule,
    batches: object,
    *,
    engine: Engine | str | None = None,
    tolerance: float = 1e-4,
    **options: Anything,
) -> None:
    """An engine computes what a graph does, to within one quantization step in each layer.

    First every Q becomes an output, and must be within a step of what PyTorch computes from the
    engine's own earlier integers. An engine fuses less in such a graph, so the graph itself is run
    too: it may be off by as much as moving every Q's result by a step moves the outputs.

    Args:
        tolerance: What float arithmetic may add, relative to the size of each output.
        options: For `qfx.lower`.
    """
    graph = adopt(graph, "testing.assert_engine_agrees")
    calls = list(Batches(batches, graph))

    def lower(graph: Module) -> Lowered:
        return api.lower(graph, engine=engine, **options)

    lowered = lower(graph)
    if lowered.engine.verify:  # PyTorch would step in, and hide the fault.
        options["verify"] = False
        lowered = lower(graph)

    def check_nodes(nodes: list[Node], call: Call) -> None:
        if nodes:
            with warnings.catch_warnings():  # More outputs can cost a layer its int8 kernel.
                warnings.filterwarnings("ignore", r"\w+ computes in float")
                results = outputs_of(lower(_returning(graph, nodes)), call)
            _check_each(graph, call, dict(zip(nodes, results, strict=True)), tolerance)

    computed = [n for n in graph.graph.nodes if n.op == "call_function"]
    rounding = [n for n in computed if qdq.is_quantize(n) and constant_of(n.args[0]) is None]
    check_nodes(rounding, calls[0])
    for index, call in enumerate(calls):
        (expected, values), actual = trace(graph, call), outputs_of(lowered, call)
        results = [x for x in nodes_in(graph.graph.output_node().args) if x in values]
        trials = [trace(graph, call, _Jitter(rounding, seed))[0] for seed in range(_TRIALS)]
        for at, (a, b) in enumerate(zip(expected, actual, strict=True)):
            allowed = max(distance(a, trial[at]) for trial in trials)
            allowed += _float_error(results[at], values, tolerance)
            if distance(a, b) > allowed:
                check_nodes([n for n in computed if n in rounding or is_float(n)], call)
                raise AssertionError(
                    f"Output {at} of batch {index} is off by {distance(a, b):.3g}, where rounding "
                    f"explains {allowed:.3g}. Each node is right alone, so the engine's fusions "
                    "are at fault."
                )


def _float_error(node: Node, values: dict[Node, Tensor], tolerance: float) -> float:
    """A small difference of large operands still has their rounding errors. A mask has none."""
    operands = [values[x] for x in node.all_input_nodes if x in values]
    inherited = [size / 100 for size in map(magnitude, operands) if size < 1e4]
    return tolerance * max([magnitude(values[node]), *inherited])


def _returning(graph: Module, nodes: list[Node]) -> Module:
    probe = copy.deepcopy(graph)
    copies = dict(zip(graph.graph.nodes, probe.graph.nodes, strict=True))
    probe.graph.output_node().args = ([copies[node] for node in nodes],)
    result = Tree.of([torch.empty(0)] * len(nodes), "", [])
    probe.graph.set_codegen(SignatureCodeGen(dataclasses.replace(graph.signature, result=result)))
    probe.recompile()
    return probe


def _check_each(graph: Module, call: Call, engines: dict[Node, Tensor], tolerance: float) -> None:
    values = trace(graph, call)[1]

    def follow(node: Node, value: Tensor) -> Tensor:
        if node not in engines:
            return value
        allowed = 1 if qdq.is_quantize(node) else _float_error(node, values, tolerance)
        pair = value, engines[node]
        if (gap := distance(*(map(_steps, pair) if qdq.is_quantize(node) else pair))) > allowed:
            source = operand(node) if qdq.is_quantize(node) else node
            unit = " steps" if qdq.is_quantize(node) else ""
            raise AssertionError(
                f"The first node that differs is {describe(source)}, by {gap:.3g}{unit}:\n"
                f"    {source.format_node()}"
            )
        return engines[node]

    trace(graph, call, follow)


class _Jitter:
    """Moves each Q's values by a step: all up, all down, or each at random."""

    def __init__(self, rounding: list[Node], seed: int) -> None:
        self.rounding, self.seed = set(rounding), seed
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, node: Node, value: Tensor) -> Tensor:
        if node not in self.rounding:
            return value
        signs = torch.randint(2, value.shape, generator=self.generator).to(value.device)
        moved = _steps(value) + 2 * (self.seed if self.seed < 2 else signs) - 1
        if not value.is_floating_point():
            bounds = arguments(node)
            return moved.clamp(bounds["quant_min"], bounds["quant_max"]).to(value.dtype)
        largest = int(_steps(torch.tensor(qdq.format_in(node).max).to(value.dtype)))
        bits = moved.abs().clamp(max=largest) + 128 * (moved < 0)
        return bits.to(torch.uint8).view(value.dtype)


def _steps(quantized: Tensor) -> Tensor:
    """How many values of its format lie between zero and each value. FP8's bits count them."""
    if not quantized.is_floating_point():
        return quantized.long()
    return (quantized.view(torch.uint8).long() % 128) * quantized.float().sign().long()
