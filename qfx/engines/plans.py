"""Choosing the plan for each input shape: one of its own, or the one that serves them all."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.fx import Node

from qfx.engines import forking
from qfx.engines.base import Engine
from qfx.engines.plan import Plan
from qfx.engines.sizes import Guards
from qfx.engines.wrappers.by_shape import Recent
from qfx.engines.wrappers.checked import is_recording
from qfx.errors import warn
from qfx.ir.calls import conditions
from qfx.ir.calls.cache import unpacked
from qfx.ir.module import Module
from qfx.ir.types import Runtime

Key = tuple[Sequence[int], ...]
_KEPT_PLANS = 8  # Each plan for one shape holds the weights that the engine repacks.
_RECENT_CALLS, _RECURRING = 12, 8
_PATIENCE = 256  # By then, dynamic shapes have cost about as much as a compile does.
_COUNTED_SHAPES = 256


class Plans:
    """A program for one shape is the fastest kind, but it takes a compile.

    If only the batch size varies, the first few sizes each get one, and a program with dynamic
    shapes serves the rest. If a length varies, that program serves from the start, and a shape
    that makes up most of the recent calls is compiled in the background. So is one that many
    calls could be padded to.
    """

    def __init__(
        self,
        graph: Module,
        engine: Engine,
        report: Callable[[dict[Node, str]], None],
        exact: bool = False,
    ) -> None:
        self._graph, self._engine, self._report = graph, engine, report
        self._new = functools.partial(Plan, graph, engine=engine, exact=exact)
        self._own, self._most = Recent[Plan](_KEPT_PLANS), engine.static_shapes or 0
        self._dynamic: Plan | None = None
        axes = {axis for x in graph.signature.inputs for axis in x.dynamic}
        self._dynamic_tried = not axes or engine.static_shapes is None
        self._dynamic_first = max(axes, default=0) > 0 and self._most > 0
        self._recent = collections.deque[Key](maxlen=_RECENT_CALLS)
        self._near, self._specialized = collections.Counter[Key](), set[Key]()
        self._worker: threading.Thread | None = None

    def __call__(self, inputs: Sequence[Runtime]) -> Sequence[Runtime]:
        plan = self._dynamic
        holds = plan and plan.keeps_state_of(inputs)
        if not (plan and holds and self._holds_for(_key(inputs))):
            plan = self.for_call(inputs := unpacked(inputs))
        outputs = plan(*inputs)
        if plan.stateful and (why := plan.stateful.failure):
            plan.stateful = None
            warn(f"{self._engine.name} does not keep the cache, because {why}.")
        for part in plan.parts:
            if part.failure is not None:
                self._report({plan.ops_of(part)[-1]: part.failure})
                plan.drop(part, part.failure)
                if self._dynamic_first and plan is self._dynamic:
                    self._dynamic = None  # Each shape gets a chance with a plan of its own.
        return outputs

    def for_call(self, inputs: Sequence[Tensor]) -> Plan:
        plan = self.for_shapes(shapes := _key(inputs))
        if self._dynamic_first and plan is self._dynamic:
            if not self._recent:
                self._check_early(plan, inputs)
            self._recent.append(shapes)
            if list(self._recent).count(shapes) >= _RECURRING:
                self._specialize(shapes, inputs)
        return plan

    def for_shapes(self, shapes: Key) -> Plan:
        # The lock may be held by a compile in the background, which no call is to wait for.
        if plan := self._find(shapes):
            return plan
        with forking.compiling:
            if self._dynamic_is_due():
                self.dynamic()
            if plan := self._find(shapes):
                return plan
            self._report((plan := self._new(shapes)).in_pytorch)
            return self._own.add(plan, shapes.__eq__)

    def static(self, shapes: Key) -> Plan:
        return self._own.find(shapes) or self._new(shapes)

    def dynamic(self) -> Plan | None:
        """The plan for all shapes, if the engine can run the whole graph so."""
        with forking.compiling:
            if not self._dynamic_tried:
                plan = self._new(None)
                empty = self._graph.signature.start_empty if self._engine.traits.takes_empty else ()
                self._holds_for = Guards.of(plan.graph, empty).hold_for
                self._dynamic, self._dynamic_tried = None if plan.in_pytorch else plan, True
            return self._dynamic

    def in_use(self) -> list[Plan]:
        return [plan for plan, _ in list(self._own.made)] + [*filter(None, [self._dynamic])]

    def is_quicker_padded(self, inputs: Sequence[Tensor], padded: Sequence[Tensor]) -> bool:
        """Whether only the padded inputs have a plan of their own. If not, count towards one."""
        if self._own.find(_key(inputs)):
            return False
        if self._own.find(near := _key(padded)):
            return True
        if len(self._near) >= _COUNTED_SHAPES:
            self._near.clear()
        self._near[near] += 1
        if self._near[near] >= _PATIENCE:
            self._specialize(near, padded)
        return False

    def _dynamic_is_due(self) -> bool:
        return self._dynamic_first or len(self._own.made) >= self._most

    def _find(self, shapes: Key) -> Plan | None:
        if plan := self._own.find(shapes):
            return plan
        plan = self._dynamic
        return plan if plan and self._dynamic_is_due() and self._holds_for(shapes) else None

    def _check_early(self, plan: Plan, inputs: Sequence[Tensor]) -> None:
        """A program is checked on its first few shapes, so make two more out of the first call's.

        Only a library's model is known to take its inputs cut short.
        """
        signature, on_cpu = self._graph.signature, self._engine.device().type == "cpu"
        if not (self._engine.verify and signature.interface and on_cpu) or signature.state:
            return
        for rows, share in ((1, 2), (2, 3)):
            pairs = zip(signature.inputs, inputs, strict=True)
            shapes = _key(cut := [_cut(x, declared.dynamic, rows, share) for declared, x in pairs])
            if self._holds_for(shapes) and conditions.hold(signature.conditions, shapes):
                with contextlib.suppress(RuntimeError, IndexError):  # The graph itself refuses it.
                    plan(*cut)

    def _specialize(self, shapes: Key, inputs: Sequence[Tensor]) -> None:
        """A plan takes over only once it has run, and its result has been checked."""
        busy = (self._worker and self._worker.is_alive()) or is_recording(inputs)
        full = len(self._specialized) >= self._most
        if busy or full or shapes in self._specialized or not all(x.numel() for x in inputs):
            return
        self._specialized.add(shapes)
        copies = [x.detach().to(self._engine.device(), copy=True) for x in inputs]

        def make() -> None:
            if not (plan := self._new(shapes)).in_pytorch:
                plan(*copies)
                if all(part.failure is None for part in plan.parts):
                    self._own.add(plan, shapes.__eq__)

        problem = f"The shapes {shapes} get no program of their own"
        if copies[0].is_cpu:
            self._worker = forking.in_background(make, problem)
        else:  # Another thread's build would break the recording of a CUDA graph.
            forking.at_once(make, problem)


def _key(inputs: Sequence[Runtime]) -> Key:
    return tuple([x.shape for x in inputs])


def _cut(x: Tensor, axes: Sequence[int], rows: int, share: int) -> Tensor:
    for axis in axes:
        part = x.narrow(axis, 0, -(-x.shape[axis] // share) if axis else 1)
        x = part if axis else part.repeat_interleave(rows, 0)
    return x
