"""ONNX in the forms for which the CPU engines have fast and exact int8 kernels."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence

import onnx
import torch

from qfx.converters.builder import Size, Value, Window
from qfx.converters.network import broadcast_shape
from qfx.engines.onnx.builder import OnnxBuilder, window_attributes
from qfx.ir.numbers.grid import Grid
from qfx.observers.paired import PAIR_LIMIT, largest_pair


def can_saturate(integers: torch.Tensor | None, grid: Grid, axis: int | None) -> bool:
    """Whether a second operand can overflow a kernel without VNNI. `axis` is 0 for (out, in, …)."""
    if grid.dtype not in (torch.int8, torch.uint8):
        return False
    shift = 128 if grid.dtype == torch.uint8 else 0
    if integers is None:
        return 2 * max(shift - grid.qmin, grid.qmax - shift) > PAIR_LIMIT
    return bool(largest_pair(integers.short() - shift, axis).max() > PAIR_LIMIT)


def unsigned(grid: Grid) -> Grid:
    shifted = {name: getattr(grid, name) + 128 for name in ("zero_point", "qmin", "qmax")}
    return dataclasses.replace(grid, dtype=torch.uint8, **shifted)


def to_unsigned(integers: torch.Tensor) -> torch.Tensor:
    """int8 plus 128, as uint8."""
    return integers.view(torch.uint8) ^ 128


def _clamp_is_redundant(x: Value, grid: Grid, low: float, high: float) -> bool:
    """Whether a Q gives the same integers with and without a clamp to these bounds before it."""
    if grid.format.bits > 8:  # OpenVINO can leave out such a Q, and then needs the clamp.
        return False
    whole = dataclasses.replace(grid, qmin=grid.format.min, qmax=grid.format.max)
    (lowest, highest), margin = whole.limits(x.shape), grid.over(x.shape)[0] / 4
    return bool(((low < lowest + margin) & (high > highest - margin)).all())


@dataclasses.dataclass(frozen=True)
class Product:
    """A convolution or matrix product: its ONNX node, the user's layer and its multiply-adds."""

    node: str
    layer: str
    multiply_adds: int


class CpuBuilder(OnnxBuilder):
    """Holds int8 activations as uint8, which is what x86 kernels take.

    Attributes:
        saturates: Whether the engine's uint8 × int8 kernels saturate on this machine.
        work: From a node that a kernel may be named after, to the product that it stands for.
    """

    float8 = ()  # Neither engine has kernels for it, and their rewrites lose its rounding.

    def __init__(self, name: str, saturates: bool) -> None:
        super().__init__()
        self.name, self.saturates = name, saturates
        self.work: dict[str, Product] = {}
        self._as_uint8: dict[str, str] = {}
        self._clamps: dict[str, tuple[Value, Sequence[float]]] = {}
        self._read_as_uint8: set[str] = set()

    def unary(self, op: str, x: Value) -> str:
        result = super().unary(op, x)
        if op == "relu":
            self._clamps[result] = x, (0.0, math.inf)
        return result

    def activation(self, op: str, x: Value, *parameters: float) -> str:
        result = super().activation(op, x, *parameters)
        if op == "clip":
            self._clamps[result] = x, parameters
        return result

    def quantize(self, x: Value, grid: Grid) -> str:
        while x.handle in self._clamps and _clamp_is_redundant(x, grid, *self._clamps[x.handle][1]):
            x = self._clamps[x.handle][0]  # Engines fuse less, or nothing, across a clamp.
        signed = super().quantize(x, grid)
        if grid.dtype == torch.int8:  # Both forms are built, and `finish` drops what is not read.
            self._as_uint8[signed] = super().quantize(x, unsigned(grid))
        return signed

    def integers(self, x: Value, grid: Grid) -> tuple[str, Grid]:
        """An activation's integers, in uint8 if they have 8 bits."""
        if x.handle in self._as_uint8:
            self._read_as_uint8.add(x.handle)
            return self._as_uint8[x.handle], unsigned(grid)
        if grid.dtype != torch.int8 or x.constant is not None:
            return x.handle, grid
        return self._shifted(x.handle, 128, torch.uint8), unsigned(grid)

    def _shifted(self, integers: str, offset: int, dtype: torch.dtype) -> str:
        wide = self.node("Cast", integers, to=onnx.TensorProto.INT32)
        moved = self.node("Add", wide, self.constant(torch.tensor(offset, dtype=torch.int32)))
        return self.node("Cast", moved, to=self._type(dtype))

    def name_outputs(self, outputs: Sequence[Value]) -> None:
        """A Q's int8 and uint8 forms can round a tie differently, so return the one in use."""

        def as_read(x: Value) -> Value:
            if x.handle not in self._read_as_uint8:
                return x
            signed = self._shifted(self._as_uint8[x.handle], -128, torch.int8)
            return Value(lambda: signed, x.shape, x.dtype)

        super().name_outputs([as_read(x) for x in outputs])
        for x, output in zip(outputs, self._outputs, strict=True):
            if x.handle in self.work:  # A kernel may take the name of the output that it writes.
                self.work[output.name] = self.work[x.handle]

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> str:
        return self.rounding("DequantizeLinear", *self.integers(x, grid))

    def first(self, x: Value) -> Value | str:
        """A product's first operand, in uint8 even if it is a constant."""
        if x.source and x.source[0].constant is not None and x.source[1].dtype == torch.int8:
            return self.unsigned_constant(*x.source)
        return x

    def second(self, x: Value, layout: str) -> Value | str:
        """A product's second operand. `layout` is "out, in", "in, out" or "any"."""
        if x.source is None:
            return x
        integers, grid = x.source
        data = integers.constant
        data = data.T if data is not None and layout == "in, out" else data
        if self.saturates and can_saturate(data, grid, None if layout == "any" else 0):
            return self.exact(x, integers, grid)
        return self.rounding("DequantizeLinear", integers, grid)

    def exact(self, x: Value, integers: Value, grid: Grid) -> Value | str:
        """The operand in a form that no saturating kernel takes."""
        raise NotImplementedError

    def unsigned_constant(self, integers: Value, grid: Grid) -> str:
        assert integers.constant is not None
        shifted = self.constant(to_unsigned(integers.constant))
        return self.rounding("DequantizeLinear", shifted, unsigned(grid))

    def products_in(self, kernels: Iterable[str]) -> set[Product]:
        """The products that these kernels compute. Each is text with its ONNX nodes' names."""
        names = (name for text in kernels for name in re.findall(r"\w+:\d+|output_\d+", text))
        return {self.work[name] for name in names if name in self.work}

    def counted(self, name: str, *sizes: Size) -> str:
        self.work[name] = Product(name, self.label, math.prod(sizes))
        return name

    def matmul(self, a: Value, b: Value) -> str:
        product = self.node("MatMul", self.first(a), self.second(b, "any"))
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        return self.counted(product, *batch, *a.shape[-2:], b.shape[-1])

    def linear(self, x: Value, weight: Value, bias: Value | None) -> str:
        product = self.node("MatMul", self.first(x), self.second(weight, "in, out"))
        self.counted(product, *x.shape, weight.shape[1])
        return product if bias is None else self.node("Add", product, bias)

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> str:
        operands = self.first(x), self.second(weight, "out, in"), bias
        conv = self.node("Conv", *operands, group=groups, **window_attributes(window))
        return self.counted(conv, x.shape[0], *window.counts(x.shape[2:]), *weight.shape)

    def conv_transpose(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> str:
        operands = self.first(x), self.second(weight, "any"), bias
        conv = self.node("ConvTranspose", *operands, group=groups, **window_attributes(window))
        return self.counted(conv, *x.shape, *weight.shape[1:])
