"""Running a graph whose state stays on the engine's side between calls."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import Tensor

from qfx.converters import Network
from qfx.converters.builder import Size
from qfx.converters.table import shape_of
from qfx.engines import forking
from qfx.engines.base import Engine, EngineFailure, Request, Stateful
from qfx.engines.guards import Guards
from qfx.engines.plan import Plan
from qfx.engines.verify import unexplained_sqnr
from qfx.errors import Error
from qfx.ir import conditions
from qfx.ir.cache import Cache
from qfx.ir.edit import results_of, value_of, without_signature
from qfx.ir.signature import Signature
from qfx.ir.types import Runtime

_IDLE_REQUESTS = 2


def state_argument(signature: Signature) -> str | None:
    """The name of the last argument, if it is a list that holds the state and nothing else."""
    name, tree = next(reversed(signature.arguments.items()), (None, None))
    if tree is None or tree.kind != "list" or any(x.kind != "leaf" for x in tree.children):
        return None
    total = len(signature.inputs)
    inputs, outputs = ([pair[i] for pair in signature.state] for i in (0, 1))
    last = inputs == list(range(total - len(tree.children), total))
    apart = sorted(outputs) == outputs and min(outputs, default=-1) == len(
        signature.result.paths("")
    )
    return name if last and apart and len(set(outputs)) == len(outputs) else None


class StatefulPlan:
    """A whole graph with dynamic shapes, in one program for the first call and for all later ones.

    Attributes:
        failure: Why the state must be passed in and out after all.
    """

    def __init__(self, plan: Plan, engine: Engine) -> None:
        graph, self._safeguards, self._engine = plan.graph, plan.safeguards, engine
        whole = graph.signature
        self.name = state_argument(whole)
        self.failure: str | None = None
        self._graph = without_signature(graph)
        self._state = [(i, j + self._safeguards.alarms) for i, j in whole.state]
        nodes, results = self._graph.graph.find_nodes(op="placeholder"), results_of(self._graph)
        self._count = len(nodes) - len(whole.state)
        self._guards = Guards.of(graph, [i for i, _ in whole.state])
        self._shapes = [shape_of(value_of(node)) for node in nodes]
        self._next = [shape_of(value_of(results[j])) for _, j in self._state]
        self._types = [value_of(x).dtype for x in results[: len(results) - len(whole.state)]]
        self._dtypes = [x.dtype for x in whole.inputs]
        boundary_type = Network(engine.builder()).boundary_type
        self._boundary = list(map(boundary_type, self._dtypes))
        self._whole = whole
        self._signature = dataclasses.replace(
            whole,
            arguments={k: tree for k, tree in whole.arguments.items() if k != self.name},
            inputs=whole.inputs[: self._count],
        )
        self._conditions = [
            condition
            for condition in whole.conditions
            if all(size[1] <= self._count for size in conditions.sizes_in(condition))
        ]
        self._program: Stateful | None = None
        self._idle = collections.deque[Request](maxlen=_IDLE_REQUESTS)
        self._to_verify = {False, True} if engine.verify else set()

    def fits(self) -> bool:
        """Whether all the state has rows, and the first tensor tells each size that varies."""
        before = self._shapes[self._count :]
        changes = [_changes(old, new) for old, new in zip(before, self._next, strict=True)]
        rows = all(
            old and old[0] == new[0] == before[0][0]
            for old, new in zip(before, self._next, strict=True)
        )
        first = changes[0] or {}
        return rows and all(one is not None and one.items() <= first.items() for one in changes)

    def __call__(
        self, given: dict[str, Runtime], check: Callable[[list[Tensor]], None]
    ) -> list[Tensor] | None:
        """The outputs that are not state. None leaves the call, and its errors, to other plans."""
        cache: Cache = given[str(self.name)]
        session = cache.session
        if isinstance(session, _Session) and session.plan is self:
            inputs = self._signature.leaves({k: x for k, x in given.items() if k != self.name})
            shapes, checks = [*(x.shape for x in inputs), session.shape], self._conditions
        else:
            inputs, session = self._whole.leaves(dict(given)), None
            shapes, checks = [x.shape for x in inputs], list(self._whole.conditions)
        if not (conditions.hold(checks, shapes) and self._guards.hold_for(shapes)):
            return None
        check(inputs)
        if not self._safeguards.are_ordinary(inputs):
            return None
        started = 0 not in shapes[self._count]
        if verify := started in self._to_verify:
            inputs += session.read() if session else []
        try:
            session = session or self._open(inputs[self._count :])
            outputs = session.request.run(self._converted(inputs[: self._count], 0))
            outputs = [x.to(dtype) for x, dtype in zip(outputs, self._types, strict=True)]
            if verify:
                self._verify(inputs, [*outputs, *session.read()])
                self._to_verify.discard(started)
            if self._safeguards.alarms and outputs.pop(0):
                self._refuse(inputs, cache)
                return None
        except EngineFailure as failure:
            self.failure = str(failure).rstrip(".")
            if len(inputs) == self._count:
                raise Error(f"{self.failure}. The cache is lost, so start again.") from failure
            cache.session = None
            cache.tensors[:] = inputs[self._count :]
            return None
        pairs = zip(self._shapes, shapes, strict=False)
        sizes = {s: n for own, shape in pairs for s, n in zip(own, shape, strict=True)}
        session.shape = tuple(_evaluated(size, sizes) for size in self._next[0])
        cache.hand_over(session)
        return outputs

    def _refuse(self, inputs: list[Tensor], cache: Cache) -> None:
        """The alarm has gone off. Other plans can say why, if the cache is still as it was."""
        if len(inputs) == self._count:
            raise Error(
                "An index is out of range, or an integer is too large for the engine. Check the "
                "inputs, and that the text is not too long. The cache is lost, so start again."
            )
        cache.session = None
        cache.tensors[:] = inputs[self._count :]

    def _converted(self, tensors: Sequence[Tensor], start: int) -> list[Tensor]:
        pairs = zip(tensors, self._boundary[start:], strict=False)
        return [x.detach().to(self._engine.device(), dtype).contiguous() for x, dtype in pairs]

    def _open(self, state: Sequence[Tensor]) -> "_Session":
        if self._program is None:
            with forking.compiling:
                self._program = self._program or self._engine.compile_stateful(
                    self._graph, self._state
                )
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._program()
        request.write(self._converted(state, self._count))
        return _Session(self, request, state[0].shape)

    def _verify(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if (sqnr := unexplained_sqnr(self._graph, inputs, outputs)) is not None and not math.isnan(
            sqnr
        ):
            raise EngineFailure(f"its result was wrong, at {sqnr:.1f} dB from the graph")


@dataclasses.dataclass
class _Session:
    plan: StatefulPlan
    request: Request
    shape: Sequence[int]

    def read(self) -> list[Tensor]:
        pairs = zip(self.request.read(), self.plan._dtypes[self.plan._count :], strict=True)
        return [x.to(dtype) for x, dtype in pairs]

    def reorder(self, rows: Tensor) -> None:
        # An engine would not check the indices.
        self.request.reorder(torch.arange(self.shape[0]).index_select(0, rows.cpu()))
        self.shape = (len(rows), *self.shape[1:])

    def __del__(self) -> None:
        """A new request takes long to make, but an idle one holds its last cache's memory."""
        if self.plan.failure is None:
            self.plan._idle.append(self.request)


def _changes(old: Sequence[Size], new: Sequence[Size]) -> dict[Size, Size] | None:
    """What each size that varies becomes. None if a fixed one changes."""
    pairs = list(zip(old, new, strict=False))
    kept = len(old) == len(new) and all(a == b for a, b in pairs if isinstance(a, int))
    return {a: b for a, b in pairs if not isinstance(a, int)} if kept else None


def _evaluated(size: Size, sizes: dict[Size, int]) -> int:
    if isinstance(size, int) or size in sizes:
        return sizes.get(size, size)
    if size.is_Add:  # SymPy's own arithmetic would take a share of each token's time.
        return sum(_evaluated(term, sizes) for term in size.args)
    return int(size.xreplace({s: sympy.Integer(n) for s, n in sizes.items() if s in size.atoms()}))
