"""A part that writes to its inputs or buffers, as one that only computes their new values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from qfx.engines.wrappers import Program
from qfx.ir.edit import attribute, operand, results_of


def writes_of(part: GraphModule) -> list[Node]:
    """The only writes that capture leaves."""
    return list(part.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default))


class Writing:
    """A program that writes nothing can be run twice to check it, and replayed on copies."""

    def __init__(self, part: GraphModule, program: Callable[[GraphModule], Program]) -> None:
        writes, inputs = writes_of(part), list(part.graph.find_nodes(op="placeholder"))
        targets = [operand(node) for node in writes]
        buffers = [node for node in dict.fromkeys(targets) if node.op == "get_attr"]
        self._buffers = [attribute(part, node) for node in buffers]
        self._places = list(map([*inputs, *buffers].index, targets))
        pure, copies = Graph(), dict[Node, Node]()
        for node in (*inputs, *buffers):
            copies[node] = pure.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in part.graph.nodes:
            if node in writes:
                copies[node] = copies[operand(node, 1)]
            elif node not in copies and node.op != "output":
                copies[node] = pure.node_copy(node, copies.__getitem__)
        pure.output([copies[node] for node in (*results_of(part), *writes)])
        self.current = program(GraphModule(part, pure))

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        tensors, count = (*inputs, *self._buffers), len(self._places)
        outputs = self.current(*tensors)
        values = [x.clone() for x in outputs[-count:]]  # One may be a view of another's target.
        for at, value in zip(self._places, values, strict=True):
            tensors[at].copy_(value)
        return outputs[:-count]
