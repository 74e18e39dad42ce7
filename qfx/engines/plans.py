"""Choosing the plan for each input shape: one of its own, or the one that serves them all."""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qfx.engines import forking
from qfx.engines.base import Engine
from qfx.engines.cache import Recent
from qfx.engines.guards import Guards
from qfx.engines.part import Shapes
from qfx.engines.plan import Plan
from qfx.engines.wrappers.checked import is_recording
from qfx.ir import conditions
from qfx.ir.module import Module

_KEPT_PLANS = 8  # Each plan for one shape holds the weights that the engine repacks.
_RECENT_CALLS, _RECURRING = 12, 8
_PATIENCE = 256  # By then, dynamic shapes have cost about as much as a compile does.
_COUNTED_SHAPES = 256
_log = logging.getLogger(__name__)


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
        self._graph, self._engine, self._report, self._exact = graph, engine, report, exact
        self._plans, self._on_gpu = Recent[Plan](_KEPT_PLANS), engine.device().type != "cpu"
        self._dynamic: tuple[Plan, Guards] | None = None
        axes = {axis for x in graph.signature.inputs for axis in x.dynamic}
        self._dynamic_tried = not axes or engine.static_shapes is None
        self._dynamic_first = max(axes, default=0) > 0 and bool(engine.static_shapes)
        self._recent = collections.deque[Shapes](maxlen=_RECENT_CALLS)
        self._near = collections.Counter[Shapes]()
        self._specialized: set[Shapes] = set()
        self._worker: threading.Thread | None = None

    def for_call(self, inputs: Sequence[Tensor]) -> Plan:
        shapes = tuple([x.shape for x in inputs])
        plan = self._plans.get(shapes) or self.for_shapes(shapes)
        if self._dynamic_first and self._dynamic and plan is self._dynamic[0]:
            if not self._recent:
                self._check_early(*self._dynamic, inputs)
            self._recent.append(shapes)
            if list(self._recent).count(shapes) >= _RECURRING:
                self._start(shapes, inputs)
        return plan

    def is_quicker_padded(self, inputs: Sequence[Tensor], padded: Sequence[Tensor]) -> bool:
        """Whether only the padded inputs have a plan of their own. If not, count towards one."""
        own, near = (tuple([x.shape for x in xs]) for xs in (inputs, padded))
        if self._plans.find(own):
            return False
        if self._plans.find(near):
            return True
        if len(self._near) >= _COUNTED_SHAPES:
            self._near.clear()
        self._near[near] += 1
        if self._near[near] >= _PATIENCE:
            self._start(near, padded)
        return False

    def for_shapes(self, shapes: Shapes) -> Plan:
        # The lock may be held by a compile in the background, which no call is to wait for.
        plan = self._plans.find(shapes) or self._serving(shapes)
        if plan is None:
            with forking.compiling:
                plan = self._plans.find(shapes)
                due = self._dynamic_first or len(self._plans.made) >= self._static_count()
                if plan is None and due and self.dynamic():
                    plan = self._serving(shapes)
                if plan is None:
                    plan = self._new(shapes)
                    self._report(plan.in_pytorch)
                    self._plans.add(shapes, plan)
        return self._plans.serve(shapes, plan)

    def static(self, shapes: Shapes) -> Plan:
        return self._plans.find(shapes) or self._new(shapes)

    def dynamic(self) -> tuple[Plan, Guards] | None:
        """The plan for all shapes, if the engine can run the whole graph so."""
        with forking.compiling:
            if not self._dynamic_tried:
                plan, state = self._new(None), self._graph.signature.state
                guards = Guards.of(plan.graph, [i for i, _ in state if self._engine.takes_empty])
                self._dynamic = None if plan.in_pytorch else (plan, guards)
                self._dynamic_tried = True
            return self._dynamic

    def give_up(self, plan: Plan) -> None:
        """After a dynamic program fails, each shape gets a chance with one of its own."""
        if self._dynamic_first and self._dynamic and plan is self._dynamic[0]:
            self._dynamic = None
            self._plans.clear()

    def wait(self) -> None:
        if self._worker is not None:
            self._worker.join()
        for plan in list(self._plans.values()):
            for part in plan.parts:
                part.crowd.wait()

    def _static_count(self) -> int:
        return self._engine.static_shapes or 0

    def _serving(self, shapes: Shapes) -> Plan | None:
        dynamic = self._dynamic
        due = self._dynamic_first or len(self._plans.made) >= self._static_count()
        return dynamic[0] if due and dynamic and dynamic[1].hold_for(shapes) else None

    def _new(self, shapes: Shapes | None) -> Plan:
        with torch._C._DisableAutocast():
            return Plan(self._graph, shapes, self._engine, self._exact)

    def _check_early(self, plan: Plan, guards: Guards, inputs: Sequence[Tensor]) -> None:
        """A program is checked on its first few shapes, so make two more out of the first call's.

        Only a library's model is known to take its inputs cut short.
        """
        signature = self._graph.signature
        if not (self._engine.verify and signature.interface) or signature.state or self._on_gpu:
            return
        for rows, share in ((1, 2), (2, 3)):
            cut = [
                _cut(x, d.dynamic, rows, share)
                for d, x in zip(signature.inputs, inputs, strict=True)
            ]
            shapes = [x.shape for x in cut]
            if guards.hold_for(shapes) and conditions.hold(signature.conditions, shapes):
                with contextlib.suppress(RuntimeError, IndexError):  # The graph itself refuses it.
                    plan.run(*(x.to(self._engine.device()) for x in cut))

    def _start(self, shapes: Shapes, inputs: Sequence[Tensor]) -> None:
        busy = self._worker is not None and self._worker.is_alive()
        full = len(self._specialized) >= self._static_count()
        busy = busy or is_recording(inputs)
        if busy or full or shapes in self._specialized or not all(x.numel() for x in inputs):
            return
        self._specialized.add(shapes)
        copies = [x.detach().to(self._engine.device(), copy=True) for x in inputs]
        if self._on_gpu:  # Another thread's build would break the recording of a CUDA graph.
            self._specialize(shapes, copies)
            return
        self._worker = threading.Thread(target=self._specialize, args=(shapes, copies), name="qfx")
        self._worker.start()

    def _specialize(self, shapes: Shapes, inputs: list[Tensor]) -> None:
        """A plan takes over only once it has run, and its result has been checked."""
        try:
            with forking.compiling, torch.no_grad():
                if not (plan := self._new(shapes)).in_pytorch:
                    plan.run(*inputs)
                    if all(part.failure is None for part in plan.parts):
                        self._plans.add(shapes, plan)
                        self._plans.serve(shapes, plan)
        except Exception as error:  # There is no caller to tell, and the dynamic program serves.
            _log.warning("The shapes %s get no program of their own: %s", shapes, error)


def _cut(x: Tensor, axes: Sequence[int], rows: int, share: int) -> Tensor:
    for axis in axes:
        part = x.narrow(axis, 0, -(-x.shape[axis] // share) if axis else 1)
        x = part if axis else part.repeat_interleave(rows, 0)
    return x
