"""ONNX in the forms that OpenVINO runs fast and rightly."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from qfx.converters.builder import Value, Window
from qfx.converters.cpu import CpuBuilder, can_saturate
from qfx.converters.network import is_static
from qfx.ir.qdq import Grid

# OpenVINO moves a DQ past these, so that a product after them takes the integers.
_TRANSPARENT = {"Reshape", "Transpose", "Expand", "Slice", "Concat", "Gather", "Pad", "Resize"}
_TRANSPARENT |= {"MaxPool", "ReduceMax", "ReduceMin", "Relu", "Clip", "Mul", "Div", "Add", "Sub"}


def _from_zero(x: Value) -> bool:
    """Whether the engine holds `x` as integers whose zero point is 0."""
    grid = x.source[1] if x.source else None
    return grid is not None and grid.dtype == torch.uint8 and not grid.zero_point.any()


class OpenVinoBuilder(CpuBuilder):
    def __init__(self, name: str, saturates: bool) -> None:
        super().__init__(name, saturates)
        self._traces_to_integers: set[str] = set()
        self._pads_points = False

    def node(self, op: str, *inputs: Value | str | None, **attributes: Any) -> str:
        result = super().node(op, *inputs, **attributes)
        names = (x.handle if isinstance(x, Value) else x for x in inputs)
        traced = op in _TRANSPARENT and not self._traces_to_integers.isdisjoint(names)
        if traced or op == "DequantizeLinear":
            self._traces_to_integers.add(result)
        return result

    def second(self, x: Value, layout: str) -> Value | str:
        if self.saturates and x.source is None and x.handle in self._traces_to_integers:
            return self._hidden(x)
        return super().second(x, layout)

    def linear(self, x: Value, weight: Value, bias: Value | None) -> str:
        if self.saturates and (kernel := self._pointwise_kernel(x, weight)):
            return self._as_conv(x, kernel, weight.shape, bias)
        if x.rank > 2 or not is_static(*weight.shape):
            return super().linear(x, weight, bias)
        # It fuses a chain of products of rank 2, and then may lose a bias or fail to compile.
        stack = self.node("Reshape", self.first(x), self._integers([1, -1, weight.shape[0]]))
        result = super().linear(Value(lambda: stack, (1, *x.shape), x.dtype), weight, bias)
        return self.node("Reshape", result, self._integers([-1, weight.shape[1]]))

    def _pointwise_kernel(self, x: Value, weight: Value) -> str | None:
        """A linear layer's weight as a conv's, if an int8 kernel can take both operands."""
        if not (x.source and weight.source) or weight.source[0].constant is None:
            return None
        integers, grid = weight.source[0].constant.T, weight.source[1]
        odd = grid.axis == 0 or x.source[1].axis is not None or x.source[0].constant is not None
        if odd or weight.shape[0] == 1 or can_saturate(integers, grid, 0):
            return None
        grid = dataclasses.replace(grid, axis=grid.axis and 0)
        return self.rounding("DequantizeLinear", self.constant(integers[..., None, None]), grid)

    def _as_conv(self, x: Value, kernel: str, sizes: Sequence[int], bias: Value | None) -> str:
        """Without VNNI its int8 conv kernel is twice as fast as its matrix product's.

        It keeps a conv's channels last, so the transposes around this one move no data.
        """
        inputs, outputs = sizes
        image = self.node("Reshape", x, self._integers([1, 1, -1, inputs]))
        conv = self.node("Conv", self.node("Transpose", image, perm=[0, 3, 1, 2]), kernel, bias)
        result = self.node("Transpose", self._counted(conv, *x.shape, outputs), perm=[0, 2, 3, 1])
        shape = self.node("Shape", x, end=-1), self._integers([outputs])
        return self.node("Reshape", result, self.node("Concat", *shape, axis=0))

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> str:
        padded, rank = any(window.before + window.after), len(window.kernel)
        # Its grouped 3-D kernel pads with 0, not the zero point.
        if x.rank == 5 and groups > 1 and weight.shape[1] > 1 and padded and not _from_zero(x):
            x = self._in_float(x)
        result = super().conv(x, weight, bias, window, groups)
        if max(window.kernel) > 1:
            return result
        # It moves a pointwise conv's stride into the pointwise convs before it, and forgets
        # their padding and its own. Once there is such padding, a slice takes the stride's place.
        self._pads_points |= padded or x.handle.startswith("Pad")
        if not self._pads_points or max(window.stride) == 1:
            return result
        every = dataclasses.replace(window, stride=(1,) * rank)
        dense = super().conv(x, weight, bias, every, groups)
        self.work[dense] = self.work[result]
        bounds = [0] * rank, [2**31 - 1] * rank, range(2, 2 + rank), window.stride
        return self.node("Slice", dense, *map(self._integers, bounds))

    def _hidden(self, x: Value) -> str:
        return self.node("Max", x, self.constant(torch.tensor(torch.finfo().min)))

    def _apart(self, x: str) -> str:
        """The same values. It fuses only an op that has one reader, and this is two."""
        return self.node("Max", x, x)

    def matmul(self, a: Value, b: Value) -> str:
        """It multiplies two activations in int8 only if both their zero points are 0."""
        if a.source and b.source and b.source[0].constant is None and a.source[0].constant is None:
            a = Value(
                functools.partial(self.rounding, "DequantizeLinear", *a.source), a.shape, a.dtype
            )
        return super().matmul(a, b)

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> str:
        """Its reductions from or to integers go wrong when it fuses the next op into them."""
        if not x.dtype.is_floating_point:
            wide = Value(lambda: self.cast(x, torch.float32), x.shape, torch.float32)
            return self.node("Cast", self.reduce(op, wide, axes), to=self._type(x.dtype))
        pools = op == "mean" and x.rank == 4 and list(axes) == [2, 3]
        x = x if pools or op in ("min", "max") else self._in_float(x)
        if 1 in x.shape and x.handle.startswith(("Reshape", "Transpose")):
            # It moves a new axis of size 1 past a reduction, and puts it in the wrong place.
            x = dataclasses.replace(x, make=functools.partial(self._apart, x.handle))
        result = super().reduce(op, x, axes)
        return self._apart(result) if op in ("min", "max") else result

    def gather(self, x: Value, indices: Value, axis: int) -> str:
        """It cannot move a scale that varies along the axis past a gather, but tries to."""
        stored = x.source and x.source[0].constant is not None
        return super().gather(x if stored else self._in_float(x), indices, axis)

    def avg_pool(self, x: Value, window: Window, count_padding: bool) -> str:
        """In int8 it has no kernel for some 1-D pools, and pads with 0, not the zero point."""
        right = x.rank > 3 and (_from_zero(x) or not count_padding)
        return super().avg_pool(x if right else self._in_float(x), window, count_padding)

    def _in_float(self, x: Value) -> Value:
        traced = x.handle in self._traces_to_integers
        return Value(lambda: self._hidden(x), x.shape, x.dtype) if traced else x

    def binary(self, op: str, a: Value, b: Value) -> str:
        result = super().binary(op, a, b)
        if op in ("mul", "div") and b.constant is not None and a.handle in self.work:
            self.work[result] = self.work[a.handle]  # The fused kernel may have only this name.
        return result

    def exact(self, x: Value, integers: Value, grid: Grid) -> str:
        """OpenVINO has no other int8 kernel, so hide from it that the operand is quantized."""
        if integers.constant is not None:
            return self.constant(grid.dequantize(integers.constant))
        return self._hidden(x)
