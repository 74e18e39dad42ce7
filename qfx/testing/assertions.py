"""Assertions about graphs and passes. A failure names the first node that is wrong."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.fx import GraphModule, Node

from qfx import api
from qfx.data.batches import Batches, Call
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import attribute, nodes_in
from qfx.ir.numbers import qdq
from qfx.passes import Pipeline
from qfx.testing.trace import distance, first_difference, magnitude, outputs_of, trace


def assert_same_outputs(
    expected: nn.Module, actual: nn.Module, batches: object, *, tolerance: float = 0.0
) -> None:
    """Two models agree, to within `tolerance` times the size of each output's largest value."""
    for index, call in enumerate(Batches(batches, expected)):
        theirs, ours = outputs_of(expected, call), outputs_of(actual, call)
        if len(ours) != len(theirs):
            raise AssertionError(f"There are {len(ours)} outputs instead of {len(theirs)}.")
        for at, (a, b) in enumerate(zip(theirs, ours, strict=True)):
            if distance(a, b) > tolerance * magnitude(a):
                raise AssertionError(
                    f"Output {at} of batch {index} is off by {distance(a, b):.3g}: {b.dtype} "
                    f"{tuple(b.shape)}, against {a.dtype} {tuple(a.shape)} of size "
                    f"{magnitude(a):.3g}.{_blame(expected, actual, call, at, tolerance)}"
                )


def _blame(expected: nn.Module, actual: nn.Module, call: Call, at: int, tolerance: float) -> str:
    if not isinstance(actual, GraphModule):
        return ""
    if not isinstance(expected, GraphModule):
        expected = api.capture(expected, call)
    theirs, ours = trace(expected, call)[1], trace(actual, call)[1]
    results = nodes_in(actual.graph.output_node().args)
    node = first_difference(theirs, ours, [x for x in results if x in ours][at], tolerance)
    return f"\nThe first node that differs is {describe(node)}:\n    {node.format_node()}"


def assert_same_quantization(reference: GraphModule, actual: GraphModule, batches: object) -> None:
    """Two quantized graphs have the same outputs, scales and zero points, to the bit.

    Either may be from qfx, from the FX reference flow or from torchao.
    """
    assert_same_outputs(reference, actual, batches)
    ours, theirs = _first_uses(actual), _first_uses(reference)
    for whose, own, other in (("The graph", ours, theirs), ("The reference", theirs, ours)):
        for key, node in own.items():
            if key not in other:
                raise AssertionError(
                    f"{whose} alone has the scales and zero points {key:.200}, first at "
                    f"{describe(node)}:\n    {node.format_node()}"
                )


def _first_uses(graph: GraphModule) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for node, *qparams in _qparams(graph):
        found.setdefault(
            str([torch.as_tensor(x).float().flatten().tolist() for x in qparams]), node
        )
    return found


def _qparams(graph: GraphModule) -> Iterator[tuple[Node, object, object]]:
    for node in graph.graph.nodes:
        if node.target is qdq.DQ_DYNAMIC and any(
            x.op != "get_attr" for x in node.all_input_nodes[1:]
        ):
            continue  # Each call has its own.
        if qdq.is_dequantize(node) or node.target is torch.quantize_per_tensor:
            given = (attribute(graph, x) if isinstance(x, Node) else x for x in node.args[1:3])
            yield node, next(given), next(given)
        elif node.op == "call_module":  # The FX flow rounds weights inside its modules.
            for module in attribute(graph, node).modules():
                if hasattr(module, "weight_scale"):
                    yield node, module.weight_scale, module.weight_zero_point


def assert_keeps_function(
    step: Callable[[GraphModule], object],
    graph: GraphModule,
    batches: object,
    *,
    tolerance: float = 1e-4,
) -> None:
    """A pass leaves a valid graph with the same outputs, which a second run does not change."""
    once = Pipeline([step])(graph).graph_module
    assert_same_outputs(graph, once, batches, tolerance=tolerance)
    twice = Pipeline([step])(once).graph_module
    _assert_same_nodes(once, twice, "A second run of the pass")
    assert_same_outputs(once, twice, batches)


def assert_round_trips(graph: GraphModule, batches: object) -> None:
    """`qfx.save` then `qfx.load`, and `deepcopy`, change no node and no output."""
    with tempfile.TemporaryDirectory() as folder:
        api.save(graph, path := Path(folder) / "graph.qfx")
        loaded = api.load(path)
    for what, other in (("Saving and loading", loaded), ("Copying", copy.deepcopy(graph))):
        _assert_same_nodes(graph, other, what)
        assert_same_outputs(graph, other, batches)


def _assert_same_nodes(before: GraphModule, after: GraphModule, what: str) -> None:
    for (node, old), (_, new) in zip(_nameless(before), _nameless(after), strict=False):
        if old != new:
            raise AssertionError(f"{what} changes {describe(node)} from {old} to {new}.")


def _nameless(graph: GraphModule) -> Sequence[tuple[Node, str]]:
    number = {node: i for i, node in enumerate(graph.graph.nodes)}
    operands = {n: torch.fx.map_arg((n.args, n.kwargs), lambda x: f"%{number[x]}") for n in number}
    return [(n, f"{n.target if callable(n.target) else n.op}{operands[n]}") for n in number]
