"""ONNX in the forms for which ONNX Runtime has int8 kernels."""

from collections.abc import Sequence

import onnx
import torch

from qfx.converters.builder import Value, Window
from qfx.engines.onnx.builder import redirect, window_attributes
from qfx.engines.onnx.cpu_builder import CpuBuilder, can_saturate, to_unsigned, unsigned
from qfx.ir.grid import Grid


class OnnxRuntimeBuilder(CpuBuilder):
    def __init__(self, name: str, saturates: bool) -> None:
        super().__init__(name, saturates)
        self._integer_convs: dict[str, str] = {}

    def exact(self, x: Value, integers: Value, grid: Grid) -> Value | str:
        """ONNX Runtime's uint8 × uint8 kernels widen to 16 bits first."""
        signed_constant = integers.constant is not None and grid.dtype == torch.int8
        return self.unsigned_constant(integers, grid) if signed_constant else x

    def linear(self, x: Value, weight: Value, bias: Value | None) -> str:
        if (dynamic := self.dynamic_product(x, weight)) is None:
            return super().linear(x, weight, bias)
        sums, product = dynamic
        self.work[product] = self.work[self._counted(sums, *x.shape, weight.shape[1])]
        return product if bias is None else self.node("Add", product, bias)

    def integer_weights(self, stored: Value, grid: Grid) -> tuple[Value | str, str]:
        data = stored.constant
        if data is None or not (self.saturates and can_saturate(data.T, grid, 0)):
            return super().integer_weights(stored, grid)
        middle = unsigned(grid).zero_point.to(torch.uint8)
        return self.constant(to_unsigned(data)), self.constant(middle)

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> str:
        """QLinearConv needs a quantized result, so also build a ConvInteger for a float one."""
        conv = super().conv(x, weight, bias, window, groups)
        if not (x.source and weight.source) or x.source[0].constant is not None:
            return conv
        (data, grid), (stored, weight_grid) = self.integers(*x.source), weight.source
        plain = grid.dtype == torch.uint8 and grid.axis is None and weight_grid.axis in (None, 0)
        symmetric = weight_grid.dtype == torch.int8 and not weight_grid.zero_point.any()
        if not (plain and symmetric) or stored.constant is None:
            return conv
        weights, middle = stored.constant, torch.tensor(0, dtype=torch.int8)
        if self.saturates and can_saturate(weights, weight_grid, 0):
            weights, middle = to_unsigned(weights), torch.tensor(128, dtype=torch.uint8)
        constants = map(self.constant, (weights, grid.zero_point.to(torch.uint8), middle))
        sums = self.node("ConvInteger", data, *constants, group=groups, **window_attributes(window))
        self.work[sums] = self.work[conv]
        scale = self.constant(grid.scale * weight_grid.over(weight.shape[1:])[0])
        result = self.node("Mul", self.node("Cast", sums, to=onnx.TensorProto.FLOAT), scale)
        if bias is not None:
            channels = self._integers((-1,) + (1,) * len(window.kernel))
            result = self.node("Add", result, self.node("Reshape", bias, channels))
        self._integer_convs[conv] = result
        return conv

    def finish(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        self.name_outputs(outputs)
        readers = self.readers()

        def requantized(name: str) -> bool:
            if [reader.op for reader in readers[name]] != ["QuantizeLinear"]:
                return False
            zero_point = self.constants[readers[name][0].inputs[2]]
            return zero_point.dtype == torch.uint8 and not zero_point.ndim

        for conv, result in self._integer_convs.items():
            if not requantized(conv):
                redirect(readers[conv], conv, result)
        return self.model()
