"""A few calibration samples to judge a graph on, and the ranges that it would have without them.

The graph's own observers see all the data, so it comes out as if nothing had been held out.
"""

import collections
import copy
import dataclasses
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from qfx.data.batches import Batches
from qfx.data.calls import Call
from qfx.ir.edit import operand
from qfx.observers import Observer
from qfx.observers.foreign import Foreign
from qfx.passes.base import observer_calls, observers
from qfx.passes.running import observe, watch

_MOST, _ONE_IN = 8, 12
_RANGING = 12  # Of a single batch, so many samples are run again to find those ranges.


@dataclasses.dataclass
class HeldOut:
    """`Calibrate` fills it in.

    Attributes:
        calls: The last samples.
        without: For each observer, a copy that has not seen them, if there are other samples.
    """

    calls: list[Call] = dataclasses.field(default_factory=list)
    without: dict[Observer, Observer] = dataclasses.field(default_factory=dict)

    def observe(self, graph: GraphModule, batches: Batches) -> None:
        """Run every batch through the observers, and fill this in."""
        observe(graph, batches.like(self._in_order(graph, batches)))

    def _in_order(self, graph: GraphModule, batches: Batches) -> Iterator[Call]:
        last, count = collections.deque[Call](), 0
        for call in batches:
            while last and sum(x.size() for x in last) - last[0].size() + call.size() >= _MOST:
                count += last[0].size()
                yield last.popleft()
            last.append(call.map(torch.clone))  # A loader may fill the same tensor again.
        wanted = min(max((count + sum(x.size() for x in last)) // _ONE_IN, 1), _MOST)
        while len(last) > 1 and (
            not count or sum(x.size() for x in last) - last[0].size() >= wanted
        ):
            count += last[0].size()
            yield last.popleft()
        own = [x for x in observers(graph) if not (x.frozen or isinstance(x, Foreign))]
        self.without = {x: copy.deepcopy(x) for x in own}
        if count:
            self.calls = list(batches.like(list(last)).first(wanted, graph))
        else:
            self._split(graph, batches, last[0], wanted)
        yield from last

    def _split(self, graph: GraphModule, batches: Batches, call: Call, wanted: int) -> None:
        cut = call.size() - wanted
        ranging, judging = call.rows(slice(min(cut, _RANGING))), call.rows(slice(cut, None))
        if not (cut and ranging.fits(graph) and judging.fits(graph)):
            self.calls, self.without = [call], {}
            return
        calls = observer_calls(graph).items()
        watchers = [(operand(node), self.without[x]) for node, x in calls if x in self.without]
        watch(graph, batches.like([ranging]), watchers)
        self.calls = [judging]
