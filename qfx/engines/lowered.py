"""The module that `qfx.lower` returns.

A graph goes one way. For one input shape or for all (`plans.py`), it is specialized and partitioned
(`plan.py`). On a part's first call, the engine converts and compiles it, and then runs it
(`part.py`). A call with a `Cache` leaves that with an engine that can keep it (`stateful.py`).
"""

import copy
import functools
import os
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import nn
from torch.fx import Node

from qfx.engines import padding
from qfx.engines.base import Engine
from qfx.engines.part import Shapes
from qfx.engines.plan import Plan
from qfx.engines.plans import Plans
from qfx.engines.safeguards import LargeIntegers
from qfx.engines.stateful import StatefulPlan, state_argument
from qfx.errors import Error, warn
from qfx.ir import qdq
from qfx.ir.cache import Cache
from qfx.ir.module import Module
from qfx.ir.origin import describe
from qfx.ir.types import Anything, Runtime


class Lowered(nn.Module):
    """Runs a graph on an engine, behind the model's own signature.

    Attributes:
        engine: The engine, with its options.
        plan: The plan that serves the example's shapes.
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
        self._reports = _Reports(engine.name, strict)
        self._plans = Plans(graph, engine, self._reports.add)
        self.plan = self._plans.for_shapes(tuple(x.shape for x in self.signature.inputs))
        self._stateful = self._stateful_plan()
        self._padder = self._new_padder()
        if interface := self.signature.interface:
            self.__class__ = type(interface.name, (type(self),), {})
        self.eval()

    def _new_padder(self) -> padding.Padder | None:
        graph, interface = self.graph, self.signature.interface
        # A scale that is found at run time would take the padding in.
        dynamic_scales = graph.graph.find_nodes(op="call_function", target=qdq.CHOOSE)
        if not (interface and interface.padding) or dynamic_scales:
            return None
        make = functools.partial(padding.Padder, graph, padding.proved(graph, interface.padding))
        if self.engine.static_shapes is None or not self._plans.dynamic():
            return make(padding.bucket)
        if not self.engine.takes_empty:
            return make(padding.not_empty)
        if self.signature.state or not self.engine.pays_to_pad():
            return None
        return make(padding.near, self._plans.is_quicker_padded)

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: object) -> Anything:
        if torch._C._is_any_autocast_enabled():  # A program has the graph's own dtypes.
            with torch._C._DisableAutocast():
                return self.forward(*args, **kwargs)
        if self._process != os.getpid():  # After a fork, OpenMP waits for threads that are gone.
            torch.set_num_threads(1)
            self._process = os.getpid()
        if self._stateful and (result := self._with_cache(self._stateful, args, kwargs)):
            return result[0]
        inputs = self.signature.flatten(args, kwargs)
        self._check(inputs)
        outputs = self._padder(self._run, inputs) if self._padder else self._run(inputs)
        return self.signature.unflatten(outputs, args, kwargs)

    def _check(self, inputs: list[torch.Tensor]) -> None:
        if self._check_nan:
            self._refuse_nan(inputs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            raise Error(
                f"An input requires gradients, but {self.engine.name} computes none. "
                "Call the model under `torch.no_grad()`, or detach the input."
            )

    def _run(self, inputs: list[torch.Tensor]) -> Sequence[Runtime]:
        try:
            return self._run_on(self._plans, inputs)
        except LargeIntegers:
            plans = Plans(self.graph, self.engine, self._reports.add, exact=True)
        outputs = self._run_on(plans, inputs)
        self._plans, self.plan = plans, plans.for_shapes(tuple(x.shape for x in inputs))
        return outputs

    def _run_on(self, plans: Plans, inputs: list[torch.Tensor]) -> Sequence[Runtime]:
        plan = plans.for_call(inputs)
        for x in inputs:
            if x.device != self._device:
                outputs = plan.run(*(y.to(self._device) for y in inputs))
                outputs = [y.to(inputs[0].device) if torch.is_tensor(y) else y for y in outputs]
                break
        else:
            outputs = plan.run(*inputs)
        for part in plan.parts:
            if part.failure is not None:
                self._reports.add({plan.ops_of(part)[-1]: part.failure})
                plan.drop(part, part.failure)
                plans.give_up(plan)
        return outputs

    def _stateful_plan(self) -> StatefulPlan | None:
        if not (self.engine.keeps_state and state_argument(self.signature)):
            return None
        dynamic = self._plans.dynamic()
        plan = dynamic and StatefulPlan(dynamic[0], self.engine)
        if self.signature.supplies_state and not (plan and plan.fits()):
            warn(
                f"{self.engine.name} cannot run all of this graph with its cache, and for any "
                "length. It compiles for several lengths, and copies the cache for each token."
            )
        return plan if plan and plan.fits() else None

    def _with_cache(
        self, plan: StatefulPlan, args: Sequence[object], kwargs: dict[str, object]
    ) -> list[object]:
        """The result, if the call has a `Cache` and the engine keeps it."""
        signature, interface = self.signature, self.signature.interface
        given = signature.bind(args, kwargs)
        own = interface.arguments(given, signature) if interface else given
        if not isinstance(cache := own.get(str(plan.name)), Cache):
            return []
        if (outputs := plan(own, self._check)) is None:
            if plan.failure is not None:
                self._stateful = None
                warn(f"{self.engine.name} does not keep the cache, because {plan.failure}.")
            return []
        result = signature.result.build(iter(outputs))
        return [interface.result(result, cache, given) if interface else result]

    def __getattr__(self, name: str) -> Anything:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if (signature := vars(self).get("signature")) and signature.interface:
                return signature.interface.attribute(self, name)
            raise

    def __setattr__(self, name: str, value: Anything) -> None:
        interface = getattr(vars(self).get("signature"), "interface", None)
        if not (interface and interface.assign(name, value)):
            super().__setattr__(name, value)

    def _load_from_state_dict(self, *args: object) -> NoReturn:
        raise Error(
            "A lowered module cannot load weights, as its programs hold them. Load them into the "
            "graph, and lower that again."
        )

    def like(self, graph: Module) -> "Lowered":
        """Another graph on the same engine, with the same options."""
        return Lowered(graph, self.engine, self._strict, self._check_nan)

    def wait(self) -> None:
        """Return when nothing is being compiled in the background, as before timing the module."""
        self._plans.wait()

    def _refuse_nan(self, inputs: list[torch.Tensor]) -> None:
        for declared, x in zip(self.signature.inputs, inputs, strict=False):
            if x.is_floating_point() and x.isnan().any():
                raise Error(
                    f"The input {declared.name} holds NaN. Fix the data, or fill it in with "
                    "`torch.nan_to_num`."
                )

    def static_plan(self, shapes: Shapes) -> Plan:
        """A plan in which every size is a number, for reports."""
        return self._plans.static(shapes)

    def in_pytorch(self) -> dict[Node, str]:
        """What PyTorch has been left with at any shape so far, with the reasons."""
        return dict(list(self._reports.made.values()))

    def __deepcopy__(self, memo: dict[int, object]) -> "Lowered":
        return self.like(copy.deepcopy(self.graph, memo))

    def __reduce__(self) -> NoReturn:
        raise Error("A lowered module cannot be pickled. `qfx.save` its graph, and lower that.")

    def extra_repr(self) -> str:
        return f"{self.engine}, parts={len(self.plan.parts)}"


class _Reports:
    """Warns once of each node that PyTorch runs, or with `strict` raises an Error."""

    def __init__(self, engine: str, strict: bool) -> None:
        self._engine, self._strict = engine, strict
        self.made: dict[str, tuple[Node, str]] = {}

    def add(self, reasons: dict[Node, str]) -> None:
        if reasons and self._strict:
            raise Error(
                f"{self._engine} cannot run {list_reasons(reasons)}. "
                "Rewrite those ops, or leave `strict` off to keep them in PyTorch."
            )
        if new := {node: why for node, why in reasons.items() if node.name not in self.made}:
            self.made |= {node.name: (node, why) for node, why in new.items()}
            warn(f"PyTorch, not {self._engine}, runs {list_reasons(new)}. See `qfx.inspect`.")


def list_reasons(reasons: dict[Node, str], most: int = 3) -> str:
    shown = [f"{describe(node)}, because {why}" for node, why in list(reasons.items())[:most]]
    return "; ".join(shown) + (f"; and {len(reasons) - most} more" if len(reasons) > most else "")
