"""The program of an engine with a builder, whose runner writes into tensors that it is given."""

from collections.abc import Callable, Sequence

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule

from qfx.converters import Builder, Network
from qfx.converters.builder import Size
from qfx.converters.table import shape_of
from qfx.engines import forking
from qfx.ir.edit import results_of, value_of

Runner = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Computes from the inputs into the outputs. All are contiguous, and on the engine's device.

It may be called from several threads at once, and writes to no tensor after it returns.
"""


class Bound:
    """Gives a runner its inputs and new outputs, in the types that its builder takes."""

    def __init__(
        self,
        part: GraphModule,
        builder: Builder,
        compile: Callable[[GraphModule], Runner],
        device: torch.device,
    ) -> None:
        self._part, self._compile, self._device = part, compile, device
        self._runner: Runner | None = None
        boundary_type = Network(builder).boundary_type
        inputs = list(map(value_of, part.graph.find_nodes(op="placeholder")))
        results = list(map(value_of, results_of(part)))
        self._input_types = [boundary_type(x.dtype) for x in inputs]
        self._results = [(shape_of(x), boundary_type(x.dtype)) for x in results]
        self._types = [x.dtype for x in results]
        self._varying = {n for shape, _ in self._results for n in shape if not isinstance(n, int)}
        self._symbols = {
            size: (i, axis)
            for i, x in enumerate(inputs)
            for axis, size in enumerate(shape_of(x))
            if isinstance(size, sympy.Symbol)
        }

    def runner(self) -> Runner:
        with forking.compiling:
            if self._runner is None:
                self._runner = self._compile(self._part)
            return self._runner

    def __call__(self, *given: Tensor) -> list[Tensor]:
        inputs = [
            (x if x.dtype == dtype else x.to(dtype)).contiguous()
            for x, dtype in zip(given, self._input_types, strict=True)
        ]
        outputs = [
            torch.empty(shape, dtype=dtype, device=self._device)
            for shape, dtype in (self._results_for(given) if self._symbols else self._results)
        ]
        (self._runner or self.runner())(inputs, outputs)
        pairs = zip(outputs, self._types, strict=True)
        return [x if x.dtype == dtype else x.to(dtype) for x, dtype in pairs]

    def _results_for(self, inputs: Sequence[Tensor]) -> list[tuple[Sequence[Size], torch.dtype]]:
        symbols = {
            s: sympy.Integer(inputs[i].shape[axis]) for s, (i, axis) in self._symbols.items()
        }
        sizes = {size: int(size.xreplace(symbols)) for size in self._varying}
        return [([sizes.get(n, n) for n in shape], dtype) for shape, dtype in self._results]
