"""Running a graph node by node, and finding the first node at which two graphs part."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qfx.capturing.eval_mode import evaluating
from qfx.data.batches import Call
from qfx.ir.calls.tree import tensors_in
from qfx.ir.edit import value_of
from qfx.ir.module import Module
from qfx.ir.run import run
from qfx.ir.types import Function, Runtime

Edit = Callable[[Node, Runtime], object]


def outputs_of(model: nn.Module, call: Call) -> list[Tensor]:
    """A model's results, with its state and its arguments left as they were."""
    with evaluating(model):
        return call.outputs(model)


def trace(
    graph: GraphModule, call: Call, edit: Edit | None = None
) -> tuple[list[Tensor], dict[Node, Tensor]]:
    """A graph's outputs, and each node's result. `edit` may put another result in its place."""
    call, values = call.map(torch.clone), dict[Node, Tensor]()

    def record(node: Node, args: Sequence[object], compute: Function) -> object:
        value = edit(node, compute(*args)) if edit else compute(*args)
        if isinstance(value, Tensor):  # A copy, as another's graph may go on to write in place.
            values[node] = value.int_repr() if value.is_quantized else value.clone()
        return value

    inputs = [*call.args, *call.kwargs.values()]
    if isinstance(graph, Module):
        inputs = list(graph.signature.flatten(call.args, call.kwargs))
    else:
        inputs = list(graph.graph.process_inputs(*inputs))
    with evaluating(graph):
        return tensors_in(run(graph, inputs, record)), values


def distance(a: Tensor, b: Tensor) -> float:
    """The largest difference. Equal infinities, and NaN in both, are no difference."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return torch.inf
    a, b = a.double(), b.double()
    gaps = (a - b).abs().nan_to_num(torch.inf, torch.inf)
    gaps[(a == b) | (a.isnan() & b.isnan())] = 0
    return float(gaps.max()) if gaps.numel() else 0.0


def magnitude(x: Tensor) -> float:
    """The largest finite size of a float tensor's values. Integers have none, and must be equal."""
    if not (x.is_floating_point() and x.numel()):
        return 0.0
    return float(x.double().nan_to_num(0, 0, 0).abs().max())


def first_difference(
    expected: dict[Node, Tensor], actual: dict[Node, Tensor], wrong: Node, tolerance: float
) -> Node:
    """Where the error in the node `wrong` begins.

    Names and order mean nothing across graphs, so a node is right if any node of the other graph
    has its value. Walking back only through wrong nodes passes over the new intermediate values
    that a right rewrite brings.
    """

    def is_right(node: Node) -> bool:
        value = actual.get(node)
        return value is not None and any(
            distance(other, value) <= tolerance * magnitude(other) for other in expected.values()
        )

    varying: set[Node] = set()
    for node in wrong.graph.nodes:
        reads_data = node.op == "placeholder" or varying.intersection(node.all_input_nodes)
        if reads_data and not isinstance(value_of(node), int | torch.SymInt):
            varying.add(node)
    while sources := [x for x in wrong.all_input_nodes if x in varying and not is_right(x)]:
        wrong = min(sources)
    return wrong
