"""The one harness through which every engine runs the converters' cases."""

import dataclasses
import functools

import torch

import qfx
from qfx.ir.calls.tree import tensors_in
from qfx.ir.numbers import qdq
from tests.converters.cases import FLOAT, LAYERS, NETWORKS, SELDOM
from tests.models import sqnr

CASES = FLOAT | LAYERS | NETWORKS
EVERY = CASES | SELDOM
QUANTIZED = LAYERS | NETWORKS


def sample(name, batch, seed=0):
    return torch.randn(batch, *EVERY[name][1], generator=torch.Generator().manual_seed(seed))


@functools.cache
def captured(name):
    return qfx.capture(EVERY[name][0], sample(name, 2))


@functools.cache
def quantized(name, target):
    if target == "cpu-vnni":  # Only the CPU engines multiply attention's scores in int8.
        target = dataclasses.replace(qfx.get_target(target), attention="open")
    prepared = qfx.prepare(captured(name), target=target)
    for seed in range(3):
        prepared(sample(name, 8, seed))
    return qfx.convert(prepared)


def _runs(graph, name, engine):
    """The graph's and the engine's outputs, at the example's batch size and at two others."""
    lowered = qfx.lower(graph, engine=engine, strict=True)
    for batch in (2, 1, 3):
        x = sample(name, batch, seed=10 + batch)
        yield x, tensors_in(lowered(x))
    assert len(lowered.plan.parts) == 1


@torch.no_grad()
def check_float(name, engine, tolerance=1e-4):
    """The engine against the model itself. `tolerance` is larger only for a narrower float."""
    for x, actual in _runs(captured(name), name, engine):
        expected = tensors_in(EVERY[name][0](x))
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@torch.no_grad()
def check_quantized(name, engine, target):
    """The engine against the Q/DQ graph, from which it may differ by one step in each layer."""
    graph = quantized(name, target)
    for x, [actual] in _runs(graph, name, engine):
        expected = graph(x)
        if name in NETWORKS and _last(graph).target is not qdq.DQ:
            # A few values that round the other way are far less than all values' rounding.
            assert sqnr(expected, actual) > sqnr(EVERY[name][0](x), expected) + 3
        else:
            torch.testing.assert_close(actual, expected, rtol=0, atol=_step(graph, expected))


def _last(graph):
    [last] = graph.graph.output_node().all_input_nodes
    return last


def _step(graph, output):
    """One step of the output's grid. An output in float gets a step of a 12-bit grid."""
    last = _last(graph)
    return last.args[1] * 1.001 if last.target is qdq.DQ else float(output.abs().max()) / 2**11
