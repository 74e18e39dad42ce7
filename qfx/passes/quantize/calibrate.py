"""Running calibration data through a graph."""

import dataclasses

from torch.fx import GraphModule

from qfx.ir.state import State
from qfx.passes import distributed
from qfx.passes.base import observers
from qfx.passes.running import DataPass, observe


@dataclasses.dataclass(frozen=True)
class Calibrate(DataPass):
    """conv(observer(x), w)  →  the same graph, whose observers have seen every batch

    The batches and the graph's own state stay as they were. The observer of a weight has its range
    already, and a dynamic one needs none. `batches` and `inputs` are as for `qfx.quantize`.

    Attributes:
        distributed: Whether each process of `torch.distributed` has its own shard of the data.
            By default they do, if there are several. All then end with the same observers.
    """

    needs = ("observed",)
    leaves = ("calibrated",)

    def run(self, graph: GraphModule) -> bool:
        sharded = distributed.is_sharded(self.distributed)
        if sharded:
            distributed.check_mergeable(observers(graph))
        held_out = State(graph).held_out
        (held_out.observe if held_out else observe)(graph, self._data(graph))
        if sharded:
            distributed.merge_observers(observers(graph))
        return False
