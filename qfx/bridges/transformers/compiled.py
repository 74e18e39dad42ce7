"""`torch.compile(graph).generate`, which would pass the compiled module by, and run in PyTorch."""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from qfx.engines import Lowered, get_engine
from qfx.engines.lowered import lowered
from qfx.ir import private
from qfx.ir.module import Module, device_of
from qfx.ir.state import State
from qfx.ir.types import Anything
from qfx.ir.weights import shared_copy
from qfx.passes.pipeline import apply
from qfx.passes.rewrite.sequences import for_engines


class _Generate:
    """Lowers the graph when it is first called, and again once that has been edited."""

    def __init__(self, wrapper: nn.Module, graph: Module) -> None:
        self._wrapper, self._graph = wrapper, graph
        self._fast = functools.lru_cache(1)(self._lowered)

    def __call__(self, *args: object, **kwargs: object) -> Anything:
        fast = self._fast(self._graph.qfx_revision)
        fast.config, fast.generation_config = self._graph.config, self._graph.generation_config
        return fast.generate(*args, **kwargs)

    def _lowered(self, _: str) -> Lowered:
        from qfx.engines.dynamo.backends import engine_for

        backend, given = private.backend_of(self._wrapper)
        name = engine_for(backend, device := device_of(self._graph))
        options = dict(given) if name else {}
        checks = [bool(options.pop(key, False)) for key in ("strict", "check_nan")]
        engine = get_engine(name or State(self._graph).engine, options, device)
        return lowered(
            apply(for_engines(), shared_copy(self._graph), in_place=True), engine, *checks
        )

    def __reduce__(self) -> tuple[object, ...]:
        return _Generate, (self._wrapper, self._graph)


def _on_wrapping(wrapper: nn.Module, name: str, graph: Anything) -> None:
    wraps = isinstance(graph, Module) and name == private.WRAPPED
    if wraps and getattr(graph, "can_generate", bool)():
        vars(wrapper)["generate"] = _Generate(wrapper, graph)


@functools.cache
def register() -> None:
    register_module_module_registration_hook(_on_wrapping)
