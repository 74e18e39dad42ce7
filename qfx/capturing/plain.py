"""A graph as a file is to have it: with only the arguments that a batch of data had."""

import copy

import torch
from torch.export import Dim

from qfx.capturing.model import capture
from qfx.data.calls import Call
from qfx.ir.module import Module, device_of


def plain_call(graph: Module) -> Call:
    """Inputs of ones, for a graph that has an interface."""
    assert graph.signature.interface is not None
    inputs = [x for x in graph.signature.inputs if x.name in graph.signature.interface.plain]
    device = device_of(graph)
    return Call((), {x.name: torch.ones(x.shape, dtype=x.dtype, device=device) for x in inputs})


def for_plain_calls(graph: Module) -> Module:
    """A graph whose interface supplies its state is captured again, with that state empty."""
    if not graph.signature.supplies_state:
        return graph
    call, dynamic = plain_call(graph), {x.name: x.dynamic for x in graph.signature.inputs}
    axes = {(i, axis): Dim.AUTO for i, name in enumerate(call.kwargs) for axis in dynamic[name]}
    plain = capture(graph, call, dict(axes), batch=False)
    plain.meta = copy.deepcopy(graph.meta)
    return plain
