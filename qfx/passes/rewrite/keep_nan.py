"""Letting NaN through a Q/DQ graph, although no integer stands for it."""

import dataclasses

from torch.fx import GraphModule

from qfx.ir.analysis.nan import keep_nan
from qfx.passes.base import Pass


@dataclasses.dataclass(frozen=True)
class KeepNaN(Pass):
    """f(Q(x))  →  where(any(isnan(x)), NaN, f(Q(x))), at the first Qs that a float input reaches

    Only the sample that held NaN is filled with it, unless samples may mix or their number is
    fixed. NaN that the model removes before a Q has no effect.

    Attributes:
        floats: Whether a float layer counts as a Q if a ReLU, a clamp or a max pool follows it.
            Engines' kernels for those lose NaN too.
    """

    floats: bool = False

    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        return keep_nan(graph, self.floats)
