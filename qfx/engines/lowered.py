"""The module that `qfx.lower` returns.

A graph goes one way. For each new input shape it is specialized and partitioned (`plan.py`). On a
part's first call, the engine converts and compiles it, and then runs it (`part.py`).
"""

import copy
import os
from typing import NoReturn

import torch
from torch import nn
from torch.fx import Node

from qfx.engines import forking
from qfx.engines.base import Engine
from qfx.engines.cache import Recent
from qfx.engines.guards import Guards
from qfx.engines.part import Shapes
from qfx.engines.plan import Plan, specialize
from qfx.errors import Error, warn
from qfx.ir.module import Module
from qfx.ir.origin import describe
from qfx.ir.types import Anything

_KEPT_PLANS = 8  # Each plan for one shape holds the weights that the engine repacks.


class Lowered(nn.Module):
    """Runs a graph on an engine, behind the model's own signature.

    The first few input shapes each get a program of their own, which is the fastest kind. One
    program with dynamic shapes then serves all others, if the engine can run the whole graph so.

    Attributes:
        engine: The engine, with its options.
        plan: The plan for the example's shapes, which reports describe.
    """

    graph: Module

    def __init__(
        self, graph: Module, engine: Engine, strict: bool = False, check_nan: bool = False
    ) -> None:
        super().__init__()
        self._strict, self._check_nan, self._process = strict, check_nan, os.getpid()
        self.engine, self._device = engine, engine.device()
        self.signature = graph.signature
        graph = graph.to(self._device)
        engine.check(graph)
        if slow := engine.slow_layers(graph):
            warn(f"{engine.name} computes in float {list_reasons(slow, 1)}.")
        # Not a submodule: programs read or repack its weights, and could not follow `.to()`.
        self.__dict__["graph"] = graph
        self._plans = Recent[Plan](_KEPT_PLANS)
        self._dynamic: tuple[Plan, Guards] | None = None
        self._dynamic_tried = not any(x.dynamic for x in self.signature.inputs)
        self._reported: dict[str, tuple[Node, str]] = {}
        self.plan = self._plan(tuple(x.shape for x in self.signature.inputs))
        self.eval()

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: object) -> Anything:
        if torch._C._is_any_autocast_enabled():  # A program has the graph's own dtypes.
            with torch._C._DisableAutocast():
                return self.forward(*args, **kwargs)
        if self._process != os.getpid():  # After a fork, OpenMP waits for threads that are gone.
            torch.set_num_threads(1)
            self._process = os.getpid()
        inputs = self.signature.flatten(args, kwargs)
        if self._check_nan:
            self._refuse_nan(inputs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            raise Error(
                f"An input requires gradients, but {self.engine.name} computes none. "
                "Call the model under `torch.no_grad()`, or detach the input."
            )
        shapes = tuple([x.shape for x in inputs])
        plan = self._plans.get(shapes) or self._plan(shapes)
        for x in inputs:
            if x.device != self._device:
                outputs = plan.run(*(y.to(self._device) for y in inputs))
                outputs = [y.to(inputs[0].device) if torch.is_tensor(y) else y for y in outputs]
                break
        else:
            outputs = plan.run(*inputs)
        for part in plan.parts:
            if part.failure is not None:
                self._report({plan.ops_of(part)[-1]: part.failure})
                plan.drop(part, part.failure)
        return self.signature.unflatten(outputs, args, kwargs)

    def _refuse_nan(self, inputs: list[torch.Tensor]) -> None:
        for declared, x in zip(self.signature.inputs, inputs, strict=True):
            if x.is_floating_point() and x.isnan().any():
                raise Error(
                    f"The input {declared.name} holds NaN, which quantization would turn into an "
                    "ordinary number. Fix the data, or fill it in with `torch.nan_to_num`."
                )

    def _plan(self, shapes: Shapes) -> Plan:
        with forking.compiling:
            plan = self._plans.find(shapes) or self._dynamic_plan(shapes)
            if plan is None:
                plan = self._new_plan(shapes)
                self._report(plan.in_pytorch)
                self._plans.add(shapes, plan)
            return self._plans.serve(shapes, plan)

    def static_plan(self, shapes: Shapes) -> Plan:
        """A plan in which every size is a number, for reports."""
        return self._plans.find(shapes) or self._new_plan(shapes)

    def in_pytorch(self) -> dict[Node, str]:
        """What PyTorch has been left with at any shape so far, with the reasons."""
        return dict(list(self._reported.values()))

    def _new_plan(self, shapes: Shapes | None) -> Plan:
        with torch._C._DisableAutocast():
            return Plan(specialize(self.graph, shapes, self._device), self.engine)

    def _dynamic_plan(self, shapes: Shapes) -> Plan | None:
        if self.engine.static_shapes is None or len(self._plans.made) < self.engine.static_shapes:
            return None
        if not self._dynamic_tried:
            plan = self._new_plan(None)
            self._dynamic = None if plan.in_pytorch else (plan, Guards(plan.graph))
            self._dynamic_tried = True
        return self._dynamic[0] if self._dynamic and self._dynamic[1].hold_for(shapes) else None

    def _report(self, reasons: dict[Node, str]) -> None:
        """Warn once of each node that PyTorch runs, or with `strict` raise an Error."""
        name = self.engine.name
        if reasons and self._strict:
            raise Error(
                f"{name} cannot run {list_reasons(reasons)}. "
                "Rewrite those ops, or leave `strict` off to keep them in PyTorch."
            )
        if new := {node: why for node, why in reasons.items() if node.name not in self._reported}:
            self._reported |= {node.name: (node, why) for node, why in new.items()}
            warn(f"PyTorch, not {name}, runs {list_reasons(new)}. See `qfx.inspect`.")

    def __deepcopy__(self, memo: dict[int, object]) -> "Lowered":
        graph = copy.deepcopy(self.graph, memo)
        return Lowered(graph, self.engine, self._strict, self._check_nan)

    def __reduce__(self) -> NoReturn:
        raise Error("A lowered module cannot be pickled. `qfx.save` its graph, and lower that.")

    def extra_repr(self) -> str:
        return f"{self.engine}, parts={len(self.plan.parts)}"


def list_reasons(reasons: dict[Node, str], most: int = 3) -> str:
    shown = [f"{describe(node)}, because {why}" for node, why in list(reasons.items())[:most]]
    return "; ".join(shown) + (f"; and {len(reasons) - most} more" if len(reasons) > most else "")
