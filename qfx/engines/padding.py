"""Rounding lengths up, so that a few programs of fixed shapes serve them all."""

import functools
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import Tensor

from qfx.capturing.eval_mode import evaluating
from qfx.capturing.model import close, tolerance_for
from qfx.converters.table import shape_of
from qfx.engines.sizes import input_shapes
from qfx.ir.analysis.mixing import reader_of_padding
from qfx.ir.calls import conditions
from qfx.ir.calls.interface import Padding
from qfx.ir.edit import results_of, value_of
from qfx.ir.module import Module
from qfx.ir.run import run
from qfx.ir.types import Runtime

_SHORTEST, _STEP = 16, 8
Pays = Callable[[Sequence[Tensor], Sequence[Tensor]], bool]


def bucket(size: int) -> int:
    """A power of two. A length of 1 stays, as each step of decoding has it."""
    return 1 if size == 1 else max(_SHORTEST, 1 << (size - 1).bit_length())


def near(size: int) -> int:
    """So few more that they cost less than a program with dynamic shapes does."""
    return -(-size // _STEP) * _STEP


def not_empty(size: int) -> int:
    return max(size, 1)


class Padder:
    """Adds zeros to a graph's inputs, and cuts from its outputs what they became.

    `pays` may turn that down for a call, given its inputs and the padded ones.
    """

    def __init__(
        self,
        graph: Module,
        padding: Sequence[Padding],
        rounded: Callable[[int], int],
        pays: Pays = lambda *_: True,
    ) -> None:
        self._rounded, self._pays, self._conditions = rounded, pays, graph.signature.conditions
        self._inputs = input_shapes(graph)
        values = map(value_of, results_of(graph))
        self._outputs = [shape_of(x) if isinstance(x, Tensor) else () for x in values]
        shapes = {x.name: s for x, s in zip(graph.signature.inputs, self._inputs, strict=True)}
        sizes = {shapes[one.input][one.axis]: one for one in padding if one.input in shapes}
        self._before = {n: one.before for n, one in sizes.items() if isinstance(n, sympy.Symbol)}
        interface = graph.signature.interface
        self._limits = {n: interface and interface.longest(one.input) for n, one in sizes.items()}

    def adds_to(self, inputs: Sequence[Runtime]) -> bool:
        """The state may be one input, with the first tensor's shape."""
        shapes = zip(self._inputs, inputs, strict=False)
        pairs = (pair for shape, x in shapes for pair in zip(shape, x.shape, strict=True))
        return any(self._extra(size, n) for size, n in pairs if size in self._before)

    def __call__(
        self, compute: Callable[[Sequence[Tensor]], Sequence[Runtime]], inputs: Sequence[Tensor]
    ) -> Sequence[Runtime]:
        pairs = zip(self._inputs, inputs, strict=True)
        sizes = {s: n for shape, x in pairs for s, n in zip(shape, x.shape, strict=True)}
        extra = {size: self._extra(size, sizes[size]) for size in self._before}
        if not any(extra.values()):
            return compute(inputs)
        padded = []
        for shape, x in zip(self._inputs, inputs, strict=True):
            amounts = [(extra.get(size, 0), self._before.get(size)) for size in reversed(shape)]
            sides = [side for n, before in amounts for side in ((n, 0) if before else (0, n))]
            padded.append(torch.nn.functional.pad(x, sides) if any(sides) else x)
        fits = conditions.hold(self._conditions, [x.shape for x in padded])
        if not (fits and self._pays(inputs, padded)):
            return compute(inputs)
        outputs = list(compute(padded))
        for i, shape in enumerate(self._outputs):
            for axis, size in enumerate(shape):
                if not isinstance(size, int) and (own := size.free_symbols & extra.keys()):
                    start = sum(extra[symbol] for symbol in own if self._before[symbol])
                    length = outputs[i].shape[axis] - sum(map(extra.__getitem__, own))
                    outputs[i] = outputs[i].narrow(axis, start, length)
        return outputs

    def _extra(self, size: sympy.Symbol, length: int) -> int:
        rounded = self._rounded(length)
        return max(min(rounded, self._limits[size] or rounded) - length, 0)


def proved(graph: Module, padding: Sequence[Padding]) -> list[Padding]:
    """Of those that passed `is_hidden`, the ones that no op but attention could see."""
    shapes = {x.name: s for x, s in zip(graph.signature.inputs, input_shapes(graph), strict=True)}
    return [
        one
        for one in padding
        if one.input in shapes and isinstance(size := shapes[one.input][one.axis], sympy.Symbol)
        if not reader_of_padding(graph, size, one.before)
    ]


def is_hidden(graph: Module, example: list[Tensor], padding: Sequence[Padding]) -> bool:
    """Whether the padding leaves the results unchanged, for a short row with nothing masked."""
    names = [x.name for x in graph.signature.inputs]
    if any(one.input not in names for one in padding):
        return False

    compute = functools.partial(run, graph)
    inputs = [
        x[tuple(slice(8 if axis else 1) if axis in d.dynamic else slice(None) for axis in axes)]
        for d, x in zip(graph.signature.inputs, example, strict=True)
        for axes in [range(x.ndim)]
    ]
    inputs = [
        torch.ones_like(x) if name.endswith("mask") else x
        for name, x in zip(names, inputs, strict=True)
    ]
    if not conditions.hold(graph.signature.conditions, [x.shape for x in inputs]):
        return False
    try:
        with evaluating(graph):
            expected = compute(inputs)
            actual = Padder(graph, padding, lambda size: size + 3)(compute, inputs)
    except (RuntimeError, IndexError):
        return False
    pairs = [(a, b) for a, b in zip(expected, actual, strict=True) if isinstance(a, Tensor)]
    return all(close(a, b, tolerance_for(a)) for a, b in pairs)
