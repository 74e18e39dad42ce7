"""Finding the tensors that must have one scale and zero point."""

import dataclasses

from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.analysis.origin import describe
from qfx.ir.numbers.annotations import (
    Point,
    annotation_of,
    input_points,
    output_point,
    points,
    set_groups,
)
from qfx.ir.numbers.spec import Spec
from qfx.ir.state import State
from qfx.passes.base import Pass


@dataclasses.dataclass(frozen=True)
class ShareObservers(Pass):
    """Groups the inputs and the output of each node that is annotated with `share`.

    conv → a → max_pool → b → flatten → c    gives one group, {a, b, c}

    `InsertObservers` gives a group one observer, and so one scale and zero point. A tensor that
    is next to no such node keeps its own. Sharing between different specs is an error.
    """

    needs = ("annotated",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        transitive = State(graph).rules.shares_transitively
        parent: dict[Point, Point] = {point: point for point in points(graph.graph)}
        # Without transitivity a point leaves its group alone, so groups need names of their own.
        member = dict(parent)

        def group(point: Point) -> Point:
            root = member[point]
            while parent[root] != root:
                parent[root] = root = parent[parent[root]]
            return root

        for node in graph.graph.nodes:
            annotation = annotation_of(node)
            if annotation is None or not annotation.share:
                continue
            # An op that has an activation fused into it ends at that activation's output.
            ends = [output_point(node)] if annotation.output else map(output_point, node.users)
            tied = [*input_points(node), *filter(None, ends)]
            for point in tied[1:]:
                if point[1] != tied[0][1]:
                    raise Error(
                        f"{describe(node)} shares one observer between different specs, "
                        f"{tied[0][1]} and {point[1]}. Annotate it with one spec."
                    )
                if transitive:
                    parent[group(point)] = group(tied[0])
                else:
                    member[point] = group(tied[0])

        numbers: dict[Point, int] = {}
        groups: dict[Node, dict[Spec, int]] = {node: {} for node, _ in parent}
        for node, spec in parent:
            groups[node][spec] = numbers.setdefault(group((node, spec)), len(numbers))
        for node, of_spec in groups.items():
            set_groups(node, of_spec)
        return len(numbers) < len(parent)
