"""The module that `qfx.lower` returns.

A call goes one way, with a cache or without. `plans.py` chooses the plan for its shapes, and
`plan.py` runs that plan's parts. Each has one of the engine's programs, made of `wrappers/`.
"""

import os
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import nn
from torch.fx import Node

from qfx.engines import forking, padding
from qfx.engines.base import Engine
from qfx.engines.plan import Plan
from qfx.engines.plans import Key, Plans
from qfx.engines.safeguards import LargeIntegers
from qfx.engines.wrappers import remarks_of
from qfx.engines.wrappers.checked import is_recording
from qfx.errors import Error, warn
from qfx.ir import private
from qfx.ir.analysis.origin import describe
from qfx.ir.analysis.ranges import unlike_calibration
from qfx.ir.calls.cache import Cache, unpacked
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.types import Anything, Runtime
from qfx.ir.weights import shared_copy

_LOOKED_AT = 3  # The first calls, whose inputs are compared with the calibration data.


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
        self._strict, self._check_nan = strict, check_nan
        self._bind(graph, engine)
        self.eval()

    def _bind(self, graph: Module, engine: Engine) -> None:
        self.engine, self.signature, self._process = engine, graph.signature, os.getpid()
        graph = graph.to(engine.device())
        engine.check(graph)
        if slow := engine.slow_layers(graph):
            warn(f"{engine.name} computes in float {list_reasons(slow, 1)}.")
        # Not a submodule: programs read or repack its weights, and could not follow `.to()`.
        self.__dict__["graph"] = graph
        self._reports = _Reports(engine.name, self._strict)
        self._plans = Plans(graph, engine, self._reports.add)
        self.plan = self._plans.for_shapes(tuple(x.shape for x in self.signature.inputs))
        wants_all = self.signature.cache_name and engine.traits.takes_empty
        if wants_all and not self._plans.dynamic() and self.signature.supplies_state:
            warn(
                f"{engine.name} cannot run all of this graph for any length. It compiles for "
                "several lengths, and copies the cache for each token."
            )
        self._padder, self._to_look_at = self._new_padder(), _LOOKED_AT * engine.verify

    def _new_padder(self) -> padding.Padder | None:
        graph, interface, traits = self.graph, self.signature.interface, self.engine.traits
        # A scale that is found at run time would take the padding in.
        dynamic_scales = graph.graph.find_nodes(op="call_function", target=qdq.CHOOSE)
        if not (interface and interface.padding) or dynamic_scales:
            return None

        def make(rounded: Callable[[int], int], *pays: padding.Pays) -> padding.Padder:
            return padding.Padder(graph, padding.proved(graph, interface.padding), rounded, *pays)

        if not self._plans.dynamic():
            return make(padding.bucket)
        if not traits.takes_empty:
            return make(padding.not_empty)
        if traits.pads and not self.signature.state:
            return make(padding.near, self._plans.is_quicker_padded)
        return None

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: object) -> Anything:
        if private.any_autocast():  # A program has the graph's own dtypes.
            with private.no_autocast():
                return self.forward(*args, **kwargs)
        self._check_process()
        inputs, cache = self.signature.flatten_holding(args, kwargs)
        self._check(inputs[:-1] if cache and cache.in_engine else unpacked(inputs))
        outputs = self._padded(inputs)
        return self.signature.unflatten(outputs, args, kwargs, cache)

    def step(self, others: list[torch.Tensor], cache: Cache, first: bool) -> Sequence[Runtime]:
        """The flat outputs, for a loop that makes each call's inputs from those of its `first`."""
        if private.any_autocast():
            with private.no_autocast():
                return self.step(others, cache, first)
        self._check_process()
        inputs = self.signature.with_state(others, cache, first)
        outputs = self._padded(inputs)
        cache.take(outputs)
        return outputs

    def _check_process(self) -> None:
        if self._process != os.getpid():  # After a fork, OpenMP waits for threads that are gone.
            torch.set_num_threads(1)
            self._process = os.getpid()
        self.graph.check_file()

    def _check(self, inputs: Sequence[torch.Tensor]) -> None:
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            raise Error(
                f"An input requires gradients, but {self.engine.name} computes none. "
                "Call the model under `torch.no_grad()`, or detach the input."
            )
        if self._to_look_at > 0 and not is_recording(inputs):
            named = zip((x.name for x in self.signature.inputs), inputs, strict=False)
            unlike = unlike_calibration(self.graph, named)
            self._to_look_at -= _LOOKED_AT if unlike else 1
            for message in unlike.values():
                warn(message)
        for declared, x in zip(
            self.signature.inputs, inputs if self._check_nan else (), strict=False
        ):
            if x.is_floating_point() and x.isnan().any():
                raise Error(
                    f"The input {declared.name} holds NaN. Fix the data, or fill it in with "
                    "`torch.nan_to_num`."
                )

    def _padded(self, inputs: Sequence[Runtime]) -> Sequence[Runtime]:
        if self._padder and self._padder.adds_to(inputs):
            return self._padder(self._run, unpacked(inputs))
        return self._run(inputs)

    def _run(self, inputs: Sequence[Runtime]) -> Sequence[Runtime]:
        try:
            return self._plans(inputs)
        except LargeIntegers:
            plans = Plans(self.graph, self.engine, self._reports.add, exact=True)
        outputs = plans(inputs := unpacked(inputs))
        self._plans, self.plan = plans, plans.for_shapes(tuple(x.shape for x in inputs))
        return outputs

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
        return lowered(graph, self.engine, self._strict, self._check_nan)

    def wait(self) -> None:
        """Return when nothing is being compiled in the background, as before timing the module."""
        forking.wait()

    def static_plan(self, shapes: Key) -> Plan:
        """A plan in which every size is a number, for reports."""
        return self._plans.static(shapes)

    def in_pytorch(self) -> dict[Node, str]:
        """What PyTorch has been left with at any shape so far, with the reasons."""
        return dict(list(self._reports.made.values()))

    def remarks(self) -> list[str]:
        """Why its programs so far are slower than they might be."""
        parts = [
            part for plan in self._plans.in_use() for part in (*plan.parts, plan.stateful) if part
        ]
        return list(dict.fromkeys(x for part in parts for x in remarks_of(part.program)))

    def __deepcopy__(self, memo: dict[int, object]) -> "Lowered":
        return self.like(shared_copy(self.graph))

    def __reduce__(self) -> NoReturn:
        raise Error("A lowered module cannot be pickled. `qfx.save` its graph, and lower that.")

    def extra_repr(self) -> str:
        return f"{self.engine}, parts={len(self.plan.parts)}"


def lowered(graph: Module, engine: Engine, strict: bool, check_nan: bool) -> Lowered:
    """A library may recognise its model by the name of the class."""
    interface = graph.signature.interface
    cls = type(interface.name, (Lowered,), {}) if interface else Lowered
    return cls(graph, engine, strict, check_nan)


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
