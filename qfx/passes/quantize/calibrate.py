"""Running calibration data through a graph."""

import dataclasses
from typing import Any

from torch.fx import GraphModule

from qfx.data.batches import Batches, Inputs
from qfx.passes import distributed
from qfx.passes.base import Pass, observers
from qfx.passes.running import observe


@dataclasses.dataclass(frozen=True)
class Calibrate(Pass):
    """Shows the observers every batch. The batches and the graph's own state stay as they were.

    Attributes:
        distributed: Whether each process of `torch.distributed` has its own shard of the data.
            By default they do, if there are several. All then end with the same observers.
    """

    batches: Any = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    inputs: Inputs | None = None
    distributed: bool | None = None

    needs = ("observed",)
    leaves = ("calibrated",)

    def run(self, graph: GraphModule) -> bool:
        sharded = distributed.is_sharded(self.distributed)
        if sharded:
            distributed.check_mergeable(observers(graph))
        observe(graph, Batches.of(self.batches, graph, self.inputs))
        if sharded:
            distributed.merge_observers(observers(graph))
        return False
