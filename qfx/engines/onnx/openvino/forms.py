"""ONNX in the forms for which OpenVINO has its fastest kernels."""

import dataclasses
import functools

import torch

from qfx.converters.builder import Value, Window
from qfx.converters.network import broadcast_shape
from qfx.engines.onnx.cpu_builder import can_saturate
from qfx.engines.onnx.openvino.experts import Grouping
from qfx.engines.onnx.openvino.facts import Fact
from qfx.ir.numbers.grid import Grid


class Forms(Grouping):
    sorts_stably = False

    def __init__(
        self,
        name: str,
        saturates: bool,
        linear_as_conv: bool | None = None,
        int8_attention: bool = True,
    ) -> None:
        super().__init__(name, saturates)
        self._int8_attention = int8_attention
        self._linear_as_conv = saturates if linear_as_conv is None else linear_as_conv

    def second(self, x: Value, layout: str) -> Value | str:
        if x.compressed and x.source is None:  # Only its linear layers have a kernel for these.
            return self.constant(x.compressed.reals())
        if self.saturates and x.source is None:
            return self.in_float(x)
        return super().second(x, layout)

    def exact(self, x: Value, integers: Value, grid: Grid) -> Value | str:
        """OpenVINO has no other int8 kernel, so hide from it that the operand is quantized."""
        if integers.constant is not None:
            return self.constant(grid.dequantize(integers.constant))
        return self.apart(x)

    def linear(self, x: Value, weight: Value, bias: Value | None) -> str:
        if not weight.compressed:
            plain = not self.is_conv(x, weight)
            return super().linear(x, weight, bias) if plain else self._as_conv(x, weight, bias)
        # This kernel takes float inputs, and dequantizes the weights as it goes.
        product = self.node("MatMul", self.in_float(x), self.weights_only(weight.compressed))
        self.noted(product, Fact.FLOAT_SUMS)
        return product if bias is None else self.node("Add", product, bias)

    def is_conv(self, x: Value, weight: Value) -> bool:
        """Whether a linear layer is to run as a conv, and an int8 kernel takes both operands."""
        if not (self._linear_as_conv and x.source and weight.source):
            return False
        (integers, grid), (given, own) = weight.source, x.source
        if integers.constant is None or given.constant is not None or weight.shape[0] == 1:
            return False
        saturates = self.saturates and can_saturate(integers.constant.T, grid, 0)
        return grid.axis != 0 and own.axis is None and not saturates

    def _as_conv(self, x: Value, weight: Value, bias: Value | None) -> str:
        """Without VNNI its int8 conv kernel is twice as fast as its matrix product's.

        It keeps a conv's channels last, so the transposes around this one move no data.
        """
        assert weight.source and weight.source[0].constant is not None
        (inputs, outputs), grid = weight.shape, weight.source[1]
        integers = self.constant(weight.source[0].constant.T[..., None, None])
        by_rows = dataclasses.replace(grid, axis=grid.axis and 0)
        kernel = self.rounding("DequantizeLinear", integers, by_rows)
        image = self.node("Reshape", x, self.vector([1, 1, -1, inputs]))
        conv = self.node("Conv", self.node("Transpose", image, perm=[0, 3, 1, 2]), kernel, bias)
        self.counted(self.noted(conv, Fact.SUMS), *x.shape, outputs)
        result = self.node("Transpose", conv, perm=[0, 2, 3, 1])
        shape = self.node("Shape", x, end=-1), self.vector([outputs])
        return self.node("Reshape", result, self.node("Concat", *shape, axis=0))

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> str:
        biased = bias is not None and bias.constant is not None and bias.constant.any()
        return self.noted(super().conv(x, weight, bias, window, groups), Fact.SUMS, not biased)

    def matmul(self, a: Value, b: Value) -> str:
        """It multiplies two activations in int8 only if both their zero points are 0."""
        quantized = a.source and b.source
        if a.source and b.source and b.source[0].constant is None and a.source[0].constant is None:
            signed = functools.partial(self.rounding, "DequantizeLinear", *a.source)
            a = Value(signed, a.shape, a.dtype)
        product = self.noted(super().matmul(a, b), Fact.INT8_PRODUCT, quantized)
        if not (b.source or self.has(b, Fact.INTEGERS)):
            del self.work[product]  # It may share a kernel with attention's int8 scores.
        return product

    def scores(self, query: Value, key: Value) -> str:
        """With VNNI, this product, the softmax and the next product become one kernel.

        That kernel takes in a Transpose after the key's DQ. One before the Q would be a slow copy.
        """
        assert query.source is not None
        if self._int8_attention:
            first = self.rounding("DequantizeLinear", *query.source)
            second = self.second(key, "any")
        else:
            first, second = self.in_float(query).handle, self.in_float(key)
        order = [*range(key.rank - 2), key.rank - 1, key.rank - 2]
        product = self.node("MatMul", first, self.node("Transpose", second, perm=order))
        batch = broadcast_shape(query.shape[:-2], key.shape[:-2])
        return self.counted(product, *batch, query.shape[-2], *key.shape[-2:])

    def binary(self, op: str, a: Value, b: Value) -> str:
        result = super().binary(op, a, b)
        if op in ("mul", "div") and b.constant is not None and a.handle in self.work:
            self.work[result] = self.work[a.handle]  # The fused kernel may have only this name.
        activated = self.has(a, Fact.ACTIVATED) and _smooths(op, b.constant)
        return self.noted(result, Fact.ACTIVATED, activated)


def _smooths(op: str, constant: torch.Tensor | None) -> bool:
    """Whether an op gives each channel of one axis a positive factor, or a shift."""
    if constant is None or constant.numel() not in constant.shape or not constant.isfinite().all():
        return False
    return op == "add" or (op == "mul" and bool((constant > 0).all()))
