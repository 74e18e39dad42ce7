"""The protocol between the converters and an engine."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeAlias, TypeVar

import sympy
import torch

from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.grid import Grid
from qfx.ir.spelling import nearest
from qfx.ir.types import Handle

Size: TypeAlias = int | sympy.Expr
"""An int, or a SymPy expression in the sizes of the graph's inputs."""

H = TypeVar("H")
"""An engine's handle for a tensor."""
N = TypeVar("N")
"""An engine's finished network."""


class Unsupported(Exception):
    """A node cannot be converted, for the reason given. It stays in PyTorch."""


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor in the network that is being built.

    Attributes:
        constant: Its data, if that is known.
        source: For the result of a DQ, the quantized tensor and its quantization parameters.
            Not for a constant in 4 bits or in blocks.
        compressed: For the result of a constant's DQ, that constant as it is stored.
    """

    make: Callable[[], Handle]
    shape: tuple[Size, ...]
    dtype: torch.dtype
    constant: torch.Tensor | None = None
    source: tuple["Value", Grid] | None = None
    compressed: Compressed | None = None

    @functools.cached_property
    def handle(self) -> Handle:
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
        """The output's sizes, for an input with these spatial sizes."""
        axes = zip(sizes, *dataclasses.astuple(self), strict=True)
        return [(n + a + b - d * (k - 1) - 1) // s + 1 for n, k, s, a, b, d in axes]


def output_names(inputs: Collection[str], count: int) -> list[str]:
    names = (name for i in itertools.count() if (name := f"output_{i}") not in inputs)
    return list(itertools.islice(names, count))


class Builder(Generic[H, N]):
    """Builds one engine's network from primitives. A subclass overrides those that it has.

    Each primitive takes `Value`s and returns the engine's handle for its result, of type `H`. Axes
    are never negative. Operands have one dtype and one rank, and only sizes of 1 broadcast. A size
    that is a `Value` is an int64 tensor of shape (1,), and occurs only with dynamic shapes.

    Attributes:
        name: The engine's, for messages.
        floats: The float dtypes that the engine computes in. Others are computed in float32.
        float8: Its FP8 and FP4 dtypes. Others are rounded by arithmetic, and held as floats.
        precision: If set, the dtype for all float work, whatever the graph's own.
        sorts_stably: Whether `top_k` puts the first of equal elements first.
        label: The node that is being converted, in the user's names. The converters set it.
    """

    name = "this engine"
    floats: tuple[torch.dtype, ...] = (torch.float32,)
    float8: tuple[torch.dtype, ...] = ()
    precision: torch.dtype | None = None
    sorts_stably = False
    label = ""

    def lacks(self, what: str) -> Unsupported:
        """The exception to raise for something that this engine does not have."""
        near = what in vars(Builder) and nearest(what, {*dir(type(self))} - {*dir(Builder)})
        hint = f" (is its method `{near}` meant to be that?)" if near else ""
        return Unsupported(f"{self.name} has no {what}{hint}")

    def input(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> H:
        """Declare the network's next input."""
        raise self.lacks("inputs")

    def constant(self, tensor: torch.Tensor) -> H:
        """A constant tensor. The data is on the CPU, and may not be contiguous."""
        raise self.lacks("constants")

    def finish(self, outputs: Sequence[Value]) -> N:
        """Return the network. An output may be an input, a constant, or the same as another."""
        raise NotImplementedError

    def quantize(self, x: Value, grid: Grid) -> H:
        """`x / scale + zero_point`, rounded half to even and saturated to `grid.dtype`."""
        raise self.lacks("quantize")

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> H:
        """`(x - zero_point) * scale`, in the float `dtype`."""
        raise self.lacks("dequantize")

    def decompress(self, weight: Compressed, dtype: torch.dtype) -> H:
        """Likewise for a constant in 4 bits or in blocks. It is never `swapped`."""
        raise self.lacks("weights in 4 bits or in blocks")

    def round_dynamically(self, x: Value) -> H:
        """Quantize to uint8 over the range of `x` itself, widened to hold zero, and dequantize."""
        raise self.lacks("dynamic quantization")

    def round_to_float4(self, x: Value, global_scale: float | None) -> H:
        """Quantize each block of the last axis to NVFP4, or with None to MXFP4, and dequantize."""
        raise self.lacks("FP4")

    def cast(self, x: Value, dtype: torch.dtype) -> H:
        """Convert to a dtype that is never bool. Floats truncate towards zero."""
        raise self.lacks("cast")

    def unary(self, op: str, x: Value) -> H:
        """Elementwise: abs neg exp log sqrt erf sin cos tanh sigmoid relu floor ceil round not."""
        raise self.lacks(op)

    def binary(self, op: str, a: Value, b: Value) -> H:
        """Elementwise: add, sub, mul, div, pow, min, max, eq, lt, and, or.

        Only "and" and "or" get bools. Integers are divided only when they are not negative.
        """
        raise self.lacks(op)

    def trigonometric(self, op: str, x: Value) -> H:
        """Elementwise: tan asin acos atan sinh cosh asinh acosh atanh."""
        raise self.lacks(op)

    def bitwise_and(self, a: Value, b: Value) -> H:
        """Elementwise, of integers that have one shape."""
        raise self.lacks("operations on the bits of integers")

    def where(self, condition: Value, a: Value, b: Value) -> H:
        """Elementwise, `a` where the bool `condition` holds and `b` elsewhere."""
        raise self.lacks("where")

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> H:
        """The sum, mean, min or max over `axes`, which stay, with size 1."""
        raise self.lacks(f"{op} reduction")

    def softmax(self, x: Value, axis: int) -> H:
        """Softmax along one axis."""
        raise self.lacks("softmax")

    def top_k(self, x: Value, k: int | Value, axis: int, largest: bool) -> H:
        """The int64 indices of the `k` largest or smallest, in order. `x` is finite."""
        raise self.lacks("sorting")

    def matmul(self, a: Value, b: Value) -> H:
        """A batched matrix product. The rank is 2 or more."""
        raise self.lacks("matmul")

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> H:
        """A convolution. The weight is (out, in / groups, …), and the bias (out,)."""
        raise self.lacks("convolution")

    def conv_transpose(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> H:
        """A transposed convolution, by an (in, out / groups, …) weight. Padding crops it."""
        raise self.lacks("transposed convolution")

    def max_pool(self, x: Value, window: Window) -> H:
        """Max pooling, in which padding counts as -inf."""
        raise self.lacks("max pooling")

    def avg_pool(self, x: Value, window: Window, count_padding: bool) -> H:
        """Average pooling. With `count_padding`, padding counts as zeros in the mean."""
        raise self.lacks("average pooling")

    def reshape(self, x: Value, shape: Sequence[int | Value]) -> H:
        """The same elements in row-major order, in another shape."""
        raise self.lacks("reshape")

    def transpose(self, x: Value, order: Sequence[int]) -> H:
        """Permute the axes: the result's axis `i` is the input's `order[i]`."""
        raise self.lacks("transpose")

    def expand(self, x: Value, shape: Sequence[int | Value]) -> H:
        """Broadcast the axes of size 1 to a shape of the same rank."""
        raise self.lacks("expand")

    def slice(self, x: Value, axis: int, start: int | Value, length: int | Value, step: int) -> H:
        """Take `length` elements along an axis, all within bounds. The step is positive."""
        raise self.lacks("slice")

    def concat(self, xs: Sequence[Value], axis: int) -> H:
        """Join tensors along an existing axis."""
        raise self.lacks("concat")

    def gather(self, x: Value, indices: Value, axis: int) -> H:
        """Index one axis with non-negative int64 indices, whose axes take its place."""
        raise self.lacks("gather")

    def scatter(self, op: str, x: Value, indices: Value, updates: Value, axis: int) -> H:
        """`torch.scatter` of updates that have the indices' shape: set, add, mul, min or max."""
        raise self.lacks("scatter")

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: float) -> H:
        """Pad with a constant. `before` and `after` have a non-negative amount for every axis."""
        raise self.lacks("pad")

    def size(self, x: Value, axis: int) -> H:
        """The size of an axis at run time, as an int64 tensor of shape (1,)."""
        raise self.lacks("dynamic shapes")

    def arange(self, length: Value) -> H:
        """0, 1, 2, … in int64, for a length that is known only at run time."""
        raise self.lacks("dynamic ranges")

    def scan(
        self,
        state: Sequence[Value],
        steps: Sequence[Value],
        body: Callable[[Sequence[H]], Sequence[Value]],
    ) -> Sequence[H]:
        """A loop along the second axis of `steps`. It gives the last state, then the other results.

        `body` is called once, on the state and one position of each of `steps`. It returns the next
        state, and results that are to be stacked on their second axis.
        """
        raise self.lacks("loops")

    # The converters can write each of these with the primitives above. A builder overrides those
    # that its engine runs better as one op, and raises Unsupported for the cases that it does not.

    def activation(self, op: str, x: Value, *parameters: float) -> H:
        """gelu, gelu_tanh, silu, hardswish, hardsigmoid, leaky_relu(slope), clip(low, high)."""
        raise self.lacks(op)

    def take_along(self, x: Value, indices: Value, axis: int) -> H:
        """`torch.gather`, with indices that have the sizes of `x` on all other axes."""
        raise self.lacks("gather of single elements")

    def split(self, x: Value, lengths: Sequence[int], axis: int) -> Sequence[H]:
        """All of an axis, in pieces of these lengths."""
        raise self.lacks("split")

    def cumsum(self, x: Value, axis: int) -> H:
        """The running sum. Without this primitive, the axis must have a fixed size."""
        raise self.lacks("running sum")

    def linear(self, x: Value, weight: Value, bias: Value | None) -> H:
        """`x @ weight + bias`. The weight is (in, out), and `x` has rank 2 or more.

        The weight is `compressed` only if the product is to be computed in float.
        """
        raise self.lacks("linear")

    def experts(self, x: Value, weight: Value, chosen: Value, count: int) -> H:
        """(tokens, 1 or choices, in) times the `chosen` matrices of a (count × out, in) stack."""
        raise self.lacks("experts")

    def attention(
        self, query: Value, key: Value, value: Value, mask: Value | None, scale: float
    ) -> H:
        """Scaled dot-product attention. A row that the boolean or additive mask hides gives 0."""
        raise self.lacks("attention")

    def scores(self, query: Value, key: Value) -> H:
        """`query @ key.mT` in attention, where both are the results of DQs."""
        raise self.lacks("quantized attention")

    def layer_norm(self, x: Value, weight: Value, bias: Value, eps: float) -> H:
        """Layer normalization over the last axes, as many as the weight has."""
        raise self.lacks("layer norm")

    def resize(self, x: Value, shape: Sequence[int | Value], mode: str, align_corners: bool) -> H:
        """Interpolate. "nearest" reads `floor(i × in / out)`, and "linear" is as in PyTorch."""
        raise self.lacks("resize")
