"""The program of an engine with a builder, whose runner writes into tensors that it is given."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule

from qfx.converters import Builder, Network
from qfx.converters.table import shape_of
from qfx.engines import forking
from qfx.engines.sizes import formula, input_shapes
from qfx.engines.wrappers import Program, layers_of
from qfx.ir.edit import results_of, value_of
from qfx.ir.types import Handle

Runner = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Computes from the inputs into the outputs. All are contiguous, and on the engine's device.

It may be called from several threads at once, and writes to no tensor after it returns.
"""


class Compiler(Protocol):
    def device(self) -> torch.device: ...

    def builder(self) -> Builder: ...

    def compile(self, part: GraphModule) -> Runner: ...


class Bound:
    """Gives a runner its inputs and new outputs, in the types that its builder takes."""

    def __init__(self, part: GraphModule, engine: Compiler) -> None:
        self._part, self._engine, self._device = part, engine, engine.device()
        self._runner: Runner | None = None
        boundary_type = Network(engine.builder()).boundary_type
        inputs = list(map(value_of, part.graph.find_nodes(op="placeholder")))
        results = list(map(value_of, results_of(part)))
        self._input_types = [boundary_type(x.dtype) for x in inputs]
        self._output_types = [boundary_type(x.dtype) for x in results]
        self._types = [x.dtype for x in results]
        self._shapes = formula(input_shapes(part), list(map(shape_of, results)))

    def runner(self) -> Runner:
        with forking.compiling:
            if self._runner is None:
                self._runner = self._engine.compile(self._part)
            return self._runner

    def __call__(self, *given: Tensor) -> list[Tensor]:
        inputs = [x.contiguous() for x in converted(given, self._input_types)]
        pairs = zip(self._shapes([x.shape for x in given]), self._output_types, strict=True)
        outputs = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in pairs]
        (self._runner or self.runner())(inputs, outputs)
        return converted(outputs, self._types)


def runner_of(program: Program) -> Handle:
    """What the engine has compiled, inside any wrappers."""
    return next(x for x in layers_of(program) if isinstance(x, Bound)).runner()


def converted(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    pairs = zip(tensors, dtypes, strict=True)
    return [x if x.dtype == dtype else x.to(dtype) for x, dtype in pairs]
