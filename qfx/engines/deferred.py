"""Lowering a graph that records no shapes, once its first call shows them."""

import copy
from collections.abc import Callable

import torch
from torch import nn
from torch.export import Dim

from qfx.capturing import autocast
from qfx.capturing.model import capture
from qfx.capturing.model import lock as capture_lock
from qfx.data.calls import Call
from qfx.engines.base import Engine
from qfx.engines.lowered import Lowered
from qfx.errors import Error
from qfx.ir.module import Module, device_of
from qfx.ir.types import Anything


class Deferred(Lowered):
    """`ready` takes the captured graph, and returns the one to run and its engine."""

    def __init__(
        self,
        model: nn.Module,
        ready: Callable[[Module], tuple[Module, Engine]],
        strict: bool,
        check_nan: bool,
    ) -> None:
        nn.Module.__init__(self)
        self._strict, self._check_nan, self.training = strict, check_nan, False
        self._pending = [(copy.deepcopy(model), ready)]

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: object) -> Anything:
        if self._pending:
            with capture_lock, torch.inference_mode(False), autocast.only({}):
                for model, ready in self._pending:
                    self._bind(*ready(_captured(model, Call(args, kwargs))))
                self._pending = []
        return super().forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Anything:
        if name in ("graph", "plan", "engine"):
            raise Error(
                "This graph records no shapes, so it is lowered in its first call. Call it once, "
                "or lower `qfx.capture(graph, example)`."
            )
        return super().__getattr__(name)

    def __deepcopy__(self, memo: dict[int, object]) -> Lowered:
        if not self._pending:
            return super().__deepcopy__(memo)
        return Deferred(*self._pending[0], self._strict, self._check_nan)

    def extra_repr(self) -> str:
        return "not called yet" if self._pending else super().extra_repr()


def _captured(model: nn.Module, call: Call) -> Module:
    call = call.map(lambda x: x.detach().to(device_of(model), copy=True))
    sizes = [(i, *at) for i, x in enumerate(call.tensors()) for at in enumerate(x.shape)]
    return capture(model, call, {(i, axis): Dim.AUTO for i, axis, size in sizes if size > 1})
