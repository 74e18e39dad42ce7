"""Choosing activation ranges by their squared error."""

import dataclasses
import math

from torch.fx import GraphModule, Node

from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import attribute, operand
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import role_of
from qfx.observers import MSE, MinMax
from qfx.passes.base import Pass, observer_calls


@dataclasses.dataclass(frozen=True)
class ClipRanges(Pass):
    """conv(MinMax(x), w)  →  conv(MSE(x), w), which clips where that lowers the squared error

    Only activations' per-tensor `MinMax` observers, for integers of 8 bits or fewer, are replaced.
    An average cancels rounding errors but not clipping, so its input is clipped that much less
    readily. A clamp's range stays within its bounds, so that the Q does the clamping.
    """

    needs = ("observed",)
    precedes = ("calibrated",)

    def run(self, graph: GraphModule) -> bool:
        changed = False
        for node in observer_calls(graph):
            observer = attribute(graph, node)  # A shared one may just have been replaced.
            if isinstance(observer, MinMax) and not observer.calls and _is_coarse(observer.spec):
                old, observer, changed = observer, MSE(observer.spec), True
                observer.watching, observer.calls_per_batch = old.watching, old.calls_per_batch
                graph.set_submodule(str(node.target), observer)
            if isinstance(observer, MSE):
                observer.limits = _limits(operand(node)) or observer.limits
                for pool in (user for user in node.users if role_of(user) == "avg_pool"):
                    window = math.prod(example_shape(node)) / math.prod(example_shape(pool))
                    observer.caution = MSE.caution * max(window, 1)
        return changed


def _limits(node: Node) -> tuple[float, float] | None:
    match node.args[1:3]:
        case (int() | float() as low, int() | float() as high) if role_of(node) == "clamp":
            return low, high
    return None


def _is_coarse(spec: Spec) -> bool:
    return spec.axis is None and spec.format.integer and spec.format.bits <= 8
