"""Choosing activation ranges by their squared error."""

import dataclasses
import math
from typing import Any

from torch.fx import GraphModule, Node

from qfx.ir.edit import attribute
from qfx.ir.roles import role_of
from qfx.ir.shapes import example_shape
from qfx.ir.spec import Spec
from qfx.observers import MSE, MinMax
from qfx.passes.base import Pass


@dataclasses.dataclass(frozen=True)
class ClipRanges(Pass):
    """Puts an `MSE` observer in the place of each activation's 8-bit, per-tensor `MinMax` one.

    An average cancels rounding errors but not clipping, so a tensor that goes into one is clipped
    that much less readily. A clamp's range stays within its bounds, so that the Q does its work.
    """

    needs = ("observed",)
    precedes = ("calibrated",)

    def run(self, graph: GraphModule) -> bool:
        changed = False
        for node in (node for node in graph.graph.nodes if node.op == "call_module"):
            observer = attribute(graph, node)
            if isinstance(observer, MinMax) and not observer.calls and _is_coarse(observer.spec):
                old, observer, changed = observer, MSE(observer.spec), True
                observer.watching, observer.calls_per_batch = old.watching, old.calls_per_batch
                graph.set_submodule(str(node.target), observer)
            if isinstance(observer, MSE):
                observer.limits = _limits(node.all_input_nodes[0]) or observer.limits
                for pool in (user for user in node.users if role_of(user) == "avg_pool"):
                    window = math.prod(example_shape(node)) / math.prod(example_shape(pool))
                    observer.caution = MSE.caution * max(window, 1)
        return changed


def _limits(node: Node) -> tuple[float, float] | None:
    bounds: Any = node.args[1:3]
    numbers = len(bounds) == 2 and all(isinstance(bound, int | float) for bound in bounds)
    return bounds if role_of(node) == "clamp" and numbers else None


def _is_coarse(spec: Spec) -> bool:
    return spec.axis is None and spec.dtype.itemsize == 1
