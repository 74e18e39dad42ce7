"""The protocol between the converters and an engine."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any

import torch

from qfx.errors import Error
from qfx.ir.grid import Grid
from qfx.ir.spelling import nearest

Size = Any
"""An int, or a SymPy expression in the sizes of the graph's inputs."""


_OPS = {
    "unary": "abs neg exp log sqrt erf sin cos tanh sigmoid relu floor ceil round not",
    "binary": "add sub mul div pow min max eq lt and or",
    "reduce": "sum mean min max",
    "activation": "gelu gelu_tanh silu hardswish hardsigmoid leaky_relu clip",
}
OPS = {primitive: frozenset(ops.split()) for primitive, ops in _OPS.items()}
"""The names that each primitive with an `op` takes."""


class Unsupported(Exception):
    """A node cannot be converted, for the reason given. It stays in PyTorch."""


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor in the network that is being built.

    Attributes:
        constant: Its data, if that is known.
        source: The integers and the grid that it was dequantized from, if it was.
    """

    make: Callable[[], Any]
    shape: tuple[Size, ...]
    dtype: torch.dtype
    constant: torch.Tensor | None = None
    source: tuple["Value", Grid] | None = None

    @functools.cached_property
    def handle(self) -> Any:
        """The engine's own object. Constants and DQs are built only if this is read."""
        return self.make()

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(frozen=True)
class Window:
    """A window that slides over the axes after the batch and the channels. Sizes round down."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]

    def counts(self, sizes: Sequence[Size]) -> list[Size]:
        """In how many places it fits along axes of these sizes."""
        axes = zip(sizes, *dataclasses.astuple(self), strict=True)
        return [(n + a + b - d * (k - 1) - 1) // s + 1 for n, k, s, a, b, d in axes]


def output_names(inputs: Collection[str], count: int) -> list[str]:
    names = (name for i in itertools.count() if (name := f"output_{i}") not in inputs)
    return list(itertools.islice(names, count))


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(part) for part in code.co_consts if isinstance(part, CodeType)]
    return set(code.co_names).union(*inner)


class Builder:
    """Builds one engine's network from primitives. A subclass overrides those that it has.

    Each primitive takes `Value`s and returns the engine's handle for its result. Axes are never
    negative. Operands have one dtype and one rank, and only sizes of 1 broadcast. Where a size may
    be a `Value`, that is an int64 tensor of shape (1,), and it occurs only with dynamic shapes.

    Attributes:
        name: The engine's, for messages.
        floats: The float dtypes that the engine computes in. Others are computed in float32.
        precision: If set, the dtype for all float work, whatever the graph's own.
        label: The node that is being converted, in the user's names. The converters set it.
    """

    name = "this engine"
    floats: tuple[torch.dtype, ...] = (torch.float32,)
    precision: torch.dtype | None = None
    label = ""

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuse a misspelt primitive: an uncalled method much like one that it lacks."""
        super().__init_subclass__(**options)
        methods = {name: f for name, f in vars(cls).items() if inspect.isfunction(f)}
        members = [f for base in cls.__mro__ for f in vars(base).values()]
        codes = [f.__code__ for f in members if inspect.isfunction(f)]
        called = {name for code in codes for name in _names_in(code)}
        primitives = [name for name, f in vars(Builder).items() if inspect.isfunction(f)]
        for name in methods.keys() - called - set(primitives):
            if name[0] != "_" and (near := nearest(name, primitives)) and near not in methods:
                raise Error(
                    f"{cls.__name__}.{name} is not a primitive. Did you mean {near!r}? "
                    "If it is a helper, start its name with an underscore."
                )

    def lacks(self, what: str) -> Unsupported:
        return Unsupported(f"{self.name} has no {what}")

    def input(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> Any:
        raise self.lacks("inputs")

    def constant(self, tensor: torch.Tensor) -> Any:
        """The tensor is on the CPU, and may not be contiguous."""
        raise self.lacks("constants")

    def finish(self, outputs: Sequence[Value]) -> Any:
        """Return the network. An output may be an input, a constant, or the same as another."""
        raise NotImplementedError

    def quantize(self, x: Value, grid: Grid) -> Any:
        """Round half to even, and saturate to the grid's dtype."""
        raise self.lacks("quantize")

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> Any:
        raise self.lacks("dequantize")

    def round_dynamically(self, x: Value) -> Any:
        """Quantize to uint8 over the range of `x` itself, widened to hold zero, and dequantize."""
        raise self.lacks("dynamic quantization")

    def cast(self, x: Value, dtype: torch.dtype) -> Any:
        """Floats truncate towards zero. The dtype is never bool."""
        raise self.lacks("cast")

    def unary(self, op: str, x: Value) -> Any:
        """abs, neg, exp, log, sqrt, erf, sin, cos, tanh, sigmoid, relu, floor, ceil, round, not."""
        raise self.lacks(op)

    def binary(self, op: str, a: Value, b: Value) -> Any:
        """add, sub, mul, div, pow, min, max, eq, lt, and, or.

        Only "and" and "or" get bools. Integers are divided only when they are not negative.
        """
        raise self.lacks(op)

    def where(self, condition: Value, a: Value, b: Value) -> Any:
        raise self.lacks("where")

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Any:
        """sum, mean, min or max. The axes stay, with size 1."""
        raise self.lacks(f"{op} reduction")

    def softmax(self, x: Value, axis: int) -> Any:
        raise self.lacks("softmax")

    def matmul(self, a: Value, b: Value) -> Any:
        """The rank is 2 or more."""
        raise self.lacks("matmul")

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> Any:
        """The weight is (out, in / groups, …), and the bias (out,)."""
        raise self.lacks("convolution")

    def conv_transpose(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> Any:
        """The weight is (in, out / groups, …). The window's padding is cut from the result."""
        raise self.lacks("transposed convolution")

    def max_pool(self, x: Value, window: Window) -> Any:
        """Padding never wins."""
        raise self.lacks("max pooling")

    def avg_pool(self, x: Value, window: Window, count_padding: bool) -> Any:
        raise self.lacks("average pooling")

    def reshape(self, x: Value, shape: Sequence[int | Value]) -> Any:
        raise self.lacks("reshape")

    def transpose(self, x: Value, order: Sequence[int]) -> Any:
        raise self.lacks("transpose")

    def expand(self, x: Value, shape: Sequence[int | Value]) -> Any:
        raise self.lacks("expand")

    def slice(self, x: Value, axis: int, start: int | Value, length: int | Value, step: int) -> Any:
        """Take `length` elements, all within bounds. The step is positive."""
        raise self.lacks("slice")

    def concat(self, xs: Sequence[Value], axis: int) -> Any:
        raise self.lacks("concat")

    def gather(self, x: Value, indices: Value, axis: int) -> Any:
        """The int64 indices are not negative, and their axes take the place of `axis`."""
        raise self.lacks("gather")

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: float) -> Any:
        """One amount for every axis, none negative."""
        raise self.lacks("pad")

    def size(self, x: Value, axis: int) -> Any:
        """An int64 tensor of shape (1,)."""
        raise self.lacks("dynamic shapes")

    def arange(self, length: Value) -> Any:
        """0, 1, 2, … in int64."""
        raise self.lacks("dynamic ranges")

    # The converters can write each of these with the primitives above. A builder overrides those
    # that its engine runs better as one op, and raises Unsupported for the cases that it does not.

    def activation(self, op: str, x: Value, *parameters: float) -> Any:
        """gelu, gelu_tanh, silu, hardswish, hardsigmoid, leaky_relu(slope), clip(low, high)."""
        raise self.lacks(op)

    def linear(self, x: Value, weight: Value, bias: Value | None) -> Any:
        """The weight is (in, out), and `x` has rank 2 or more."""
        raise self.lacks("linear")

    def layer_norm(self, x: Value, weight: Value, bias: Value, eps: float) -> Any:
        """Over the last axes, as many as the weight has."""
        raise self.lacks("layer norm")

    def resize(self, x: Value, shape: Sequence[int | Value], mode: str, align_corners: bool) -> Any:
        """ "nearest" reads `floor(i × in / out)`; "linear" is as in PyTorch."""
        raise self.lacks("resize")
