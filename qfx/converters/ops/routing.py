"""Experts, and loops over tokens."""

import functools
from collections.abc import Sequence

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from qfx.converters.builder import Value
from qfx.converters.network import Network, built
from qfx.converters.ops.linear import matmul
from qfx.converters.table import converter, inlined, shape_of
from qfx.ir import private
from qfx.ir.edit import literal, nodes_in, value_of
from qfx.ir.ops import scan
from qfx.ir.ops.experts import EXPERTS


@converter(EXPERTS)
def experts(net: Network, x: Value, weight: Value, chosen: Value, count: int) -> Value:
    """Without a kernel for them, it computes every expert and picks the results."""
    shape = net.shape
    if own := net.fused(net.builder.experts, shape, x, weight, chosen, count):
        return own
    rows, net.shape = x.shape[0] * x.shape[1], (*x.shape[:2], weight.shape[0])
    every = net.reshape(matmul(net, x, net.swap(weight, 0, 1)), (rows * count, shape[2]))
    first = net.binary("mul", net.reshape(net.arange(rows), x.shape[:2]), count)
    return net.gather(every, net.binary("add", first, chosen), 0)


@converter(scan.SCAN)
def loop(
    net: Network, _: str, state: list[Value], steps: list[Value], fixed: list[Value]
) -> list[Value]:
    node, body = net.node, _body(net)

    def step(handles: Sequence[object]) -> Sequence[Value]:
        shapes = [*(x.shape for x in state), *((x.shape[0], *x.shape[2:]) for x in steps)]
        known = zip(handles, shapes, (*state, *steps), strict=True)
        given = [built(handle, shape, x.dtype) for handle, shape, x in known]
        return inlined(net, scan.SCAN, body, [*given, *fixed])

    results = zip(net.builder.scan(state, steps, step), value_of(node), strict=True)
    return [built(x, shape_of(like), net.compute_type(like.dtype)) for x, like in results]


def _body(net: Network) -> Graph:
    """With an example for each node, in the sizes of the graph around it."""
    state, steps, fixed = (list(map(value_of, nodes_in(x))) for x in net.node.args[1:])
    graph = scan.graph_of(literal(net.node, 0))
    with torch.no_grad(), state[0].fake_mode, private.enable_python_dispatcher():
        given = iter([*state, *(x[:, 0] for x in steps), *fixed])
        for node in graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), value_of)
            compute = (
                functools.partial(node.target, *args, **kwargs) if callable(node.target) else None
            )
            node.meta["val"] = compute() if compute else next(given, None)
    return graph
