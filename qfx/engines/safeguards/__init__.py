"""What a graph does with NaN, an index out of range or a large integer, and engines would not."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qfx.engines.base import Engine
from qfx.engines.safeguards import indices, integers
from qfx.engines.wrappers import Program
from qfx.ir import private
from qfx.ir.analysis import mixing, nan
from qfx.ir.analysis.shapes import complete
from qfx.ir.calls.cache import unpacked
from qfx.ir.edit import add_call, results_of, value_of
from qfx.ir.module import Module
from qfx.ir.run import run
from qfx.ir.types import Runtime

aten = torch.ops.aten


class LargeIntegers(Exception):
    """A call has integers that the engine would round, and needs an `exact` plan."""


class Safeguards:
    """Edits a copy of a graph before an engine gets it, and stands around each call.

    On the CPU it looks at the inputs. What only the graph's own values show becomes its first
    output, the alarm. Nothing may wait for a GPU, so there the graph does all the work.

    Attributes:
        graph: The copy, for the plan's shapes.
        in_pytorch: Its nodes that the engine would get wrong, with the reasons.
    """

    def __init__(
        self, graph: Module, specialize: Callable[[Module], Module], engine: Engine, exact: bool
    ) -> None:
        self._plain, self._on_host = graph, engine.device().type == "cpu"
        self._ranges, self._floats = list[tuple[int, int, int]](), list[int]()
        self._has_alarm, self.in_pytorch, self._rounds_integers = False, dict[Node, str](), False
        if engine.traits.has_safeguards:
            self.graph = specialize(graph)
        else:  # Only while the batch size varies can one tell that samples do not mix.
            self.graph = specialize(self._for_nan(graph))
            models = set(self.graph.graph.nodes)
            self._for_integers(self.graph, engine.traits.inexact_integers, exact)
            for node in set(self.graph.graph.nodes) - models:
                node.meta[mixing.SAFEGUARD] = True

    def _for_nan(self, graph: Module) -> Module:
        inputs = list(graph.graph.find_nodes(op="placeholder"))
        state = [inputs[i] for i, _ in graph.signature.state]
        floats = [x for x in inputs if nan.may_be_in(x) and x not in state]
        unexpected = [x for x in floats if self._on_host and not nan.is_expected_in(x)]
        self._floats = list(map(inputs.index, unexpected))
        if unexpected != floats:
            nan.keep_nan(graph := graph.sharing_weights(), floats=not self._on_host)
        return graph

    def _for_integers(self, graph: Module, inexact: integers.Dtypes, exact: bool) -> None:
        inputs = list(graph.graph.find_nodes(op="placeholder"))
        limits = {x: rows for x in inputs if self._on_host and (rows := indices.limit(x))}
        exact = exact or not self._on_host or integers.has_large_constant(graph, inexact)
        self._rounds_integers = bool(inexact) and not exact
        alarms = [] if exact else integers.alarms(graph, inexact)
        self._raise_on(graph, alarms + indices.clamp(graph, checked=limits))
        complete(graph)
        if exact:
            self.in_pytorch = integers.at_risk(graph, inexact, limits, not self._on_host)
        for i, x in enumerate(inputs):
            if x in limits:
                self._ranges.append((i, 0, limits[x] - 1))
            elif not exact and value_of(x).dtype in inexact:
                self._ranges.append((i, -integers.LARGEST, integers.LARGEST))

    def _raise_on(self, graph: Module, alarms: Sequence[Node]) -> None:
        end, found = graph.graph.output_node(), None
        for alarm in alarms:
            found = add_call(end, aten.logical_or.default, found, alarm) if found else alarm
        if found:
            self._has_alarm, end.args = True, ([found, *results_of(graph)],)

    def __call__(self, program: Program, *inputs: Tensor) -> Sequence[Runtime]:
        in_range = self._are_in_range(inputs)
        if not in_range or any(nan.is_in(inputs[i]) for i in self._floats):
            return self._in_pytorch(inputs, alarm=not in_range)
        outputs = program(*inputs)
        if not self._has_alarm:
            return outputs
        if not self._on_host:  # As PyTorch's own kernels do.
            private.assert_async(~outputs[0], "qfx: an index is out of range")
        elif outputs[0]:
            return self._in_pytorch(inputs, alarm=True)
        return outputs[1:]

    def _are_in_range(self, inputs: Sequence[Tensor]) -> bool:
        for i, low, high in self._ranges:
            if i < len(inputs) and isinstance(inputs[i], Tensor) and inputs[i].numel():
                least, most = inputs[i].aminmax()
                if int(least) < low or int(most) > high:
                    return False
        return True

    @torch.no_grad()
    def _in_pytorch(self, inputs: Sequence[Tensor], alarm: bool) -> Sequence[Runtime]:
        """It keeps NaN, and names a bad index. An alarm without one was for a large integer."""
        nan.keep_nan(graph := self._plain.sharing_weights())
        outputs = run(graph, unpacked(inputs), indices.checking)
        if alarm and self._rounds_integers:
            raise LargeIntegers
        return outputs
