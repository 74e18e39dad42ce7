"""Raising layers to a wider format, for a budget."""

import dataclasses

from torch.fx import GraphModule

from qfx.ir.analysis.origin import select
from qfx.ir.edit import constant_of, nodes_in
from qfx.ir.numbers.annotations import annotation_of, input_points, set_annotation, set_reason
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.passes.base import Pass


@dataclasses.dataclass(frozen=True)
class Widen(Pass):
    """linear(x, Q₄ w)  →  linear(x, Q₈ w), in the named modules and wherever else `w` is read"""

    names: tuple[str, ...]

    needs = ("annotated",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        named = select(graph, self.names)
        weights = {x for node in named for x, _ in input_points(node) if constant_of(x) is not None}
        for node in graph.graph.nodes:
            old = annotation_of(node)
            if not old or not (node in named or weights.intersection(nodes_in(node.args))):
                continue
            inputs = tuple((at, spec.widened() or spec) for at, spec in old.inputs)
            output = old.output and (old.output.widened() or old.output)
            if (new := dataclasses.replace(old, inputs=inputs, output=output)) != old:
                set_annotation(node, new)
                set_reason(node, Reason(Cause.BUDGET, "the accuracy budget needs it in 8 bits"))
        return bool(named)
