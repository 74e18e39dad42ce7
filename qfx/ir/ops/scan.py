"""A loop over tokens, for any number of them. Its body is text, so that it is saved as any op is.

    scan(body, state, steps, fixed)  →  the last state, and each other result for every token

The body takes the state, `x[:, t]` for each of `steps`, and `fixed`. It holds only arithmetic.
"""

import functools
import json
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from qfx.ir import private
from qfx.ir.edit import literal
from qfx.ir.ops.library import define
from qfx.ir.types import Runtime

aten = torch.ops.aten
_BESIDE_POINTWISE = (
    "alias amax bmm cat clone contiguous conv1d copy expand flatten matmul mean permute reshape "
    "roll select select_scatter slice slice_scatter squeeze sum sym_size to _to_copy transpose "
    "unsqueeze view"
)
_MOST_OPS = 1000


def may_hold(op: object) -> bool:
    if not isinstance(op, private.OpOverload) or private.schema(op).is_mutable:
        return op is operator.mul
    known = torch.Tag.pointwise in op.tags or private.name_of(op) in _BESIDE_POINTWISE.split()
    return known and op.namespace == "aten" and len(private.schema(op).returns) == 1


def text_of(body: Graph) -> str:
    places = {node: i for i, node in enumerate(body.nodes)}

    def plain(x: Runtime) -> Runtime:
        if isinstance(x, Node):
            return {"node": places[x]}
        return {"dtype": str(x).removeprefix("torch.")} if isinstance(x, torch.dtype) else x

    def call(node: Node) -> object:
        name = "" if node.target is operator.mul else str(node.target).removeprefix("aten.")
        kwargs = {k: x for k, x in node.kwargs.items() if k in ("dtype", "alpha", "rounding_mode")}
        return name, *map_aggregate((node.args, kwargs), plain)

    calls = [call(node) for node in body.nodes if node.op == "call_function"]
    results = [places[node] for node in literal(body.output_node(), 0)]
    return json.dumps([len(body.find_nodes(op="placeholder")), calls, results])


def graph_of(text: str) -> Graph:
    """The text may come from a file, so it selects only among the ops that a body may hold."""
    count, calls, results = json.loads(text)
    if count + len(calls) > _MOST_OPS:
        raise ValueError(f"a loop has over {_MOST_OPS} ops")
    graph = Graph()
    nodes = [graph.placeholder(f"x{i}") for i in range(count)]

    def argument(x: Runtime) -> Runtime:
        if isinstance(x, dict):
            return nodes[x["node"]] if "node" in x else _DTYPES[x["dtype"]]
        return list(map(argument, x)) if isinstance(x, list) else x

    for name, args, kwargs in calls:
        named = {
            key: argument(kwargs[key])
            for key in ("dtype", "alpha", "rounding_mode")
            if key in kwargs
        }
        if not name and (args[0].keys(), type(args[1])) != ({"node"}, int):
            raise ValueError("a loop multiplies something other than a size")
        nodes.append(graph.call_function(_op_named(name), tuple(argument(args)), named))
    graph.output([nodes[i] for i in results])
    return graph


_DTYPES = {str(x)[6:]: x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def _op_named(name: str) -> Runtime:
    base, _, overload = name.partition(".")
    overloads = [x.overload_name or "default" for x in private.schemas_named(f"aten::{base}")]
    op = getattr(getattr(aten, base), overload) if overload in overloads else None
    if name and not may_hold(op):
        raise ValueError(f"a loop holds {name!r:.80}")
    return op or operator.mul


@functools.lru_cache(256)
def _step(text: str) -> GraphModule:
    return GraphModule(nn.Module(), graph_of(text))


def _scan(
    body: str, state: Sequence[Tensor], steps: Sequence[Tensor], fixed: Sequence[Tensor]
) -> list[Tensor]:
    step, count, made = _step(body).forward, len(state), []
    for token in range(steps[0].shape[1]):
        results = step(*state, *(x[:, token] for x in steps), *fixed)
        state = results[:count]
        made.append(results[count:])
    last = [x.clone(memory_format=torch.contiguous_format) for x in state]
    return [*last, *(torch.stack(parts, 1) for parts in zip(*made, strict=True))]


def _empty(
    body: str, state: Sequence[Tensor], steps: Sequence[Tensor], fixed: Sequence[Tensor]
) -> list[Tensor]:
    results = _step(body).forward(*state, *(x[:, 0] for x in steps), *fixed)
    made = (x.new_empty(x.shape[0], steps[0].shape[1], *x.shape[1:]) for x in results[len(state) :])
    return [*(x.new_empty(x.shape) for x in state), *made]


define("scan(str body, Tensor[] state, Tensor[] steps, Tensor[] fixed) -> Tensor[]", _scan, _empty)
SCAN = torch.ops.qfx.scan.default
