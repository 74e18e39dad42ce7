"""ONNX in the forms for which ONNX Runtime has int8 kernels."""

from collections.abc import Sequence

import onnx
import torch
from torch.nn.functional import pad

from qfx.converters.builder import Value, Window
from qfx.converters.network import Network
from qfx.engines.onnx.builder import CONTRIB, redirect, window_attributes
from qfx.engines.onnx.cpu_builder import CpuBuilder, can_saturate, to_unsigned, unsigned
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import UINT4, format_of
from qfx.ir.numbers.grid import Grid

_BLOCKS = (16, 32, 64, 128, 256)


def fits_nbits(grid: Grid, input_axis: int) -> bool:
    """Whether MatMulNBits can take a matrix, whose inputs run along this axis."""
    by_output = (grid.axis == input_axis) == bool(grid.block) and grid.block in (None, *_BLOCKS)
    return by_output and grid.format.integer and grid.format.bits <= 8


class OnnxRuntimeBuilder(CpuBuilder):
    def __init__(self, name: str, saturates: bool) -> None:
        super().__init__(name, saturates)
        self._float_results: dict[str, str] = {}

    def exact(self, x: Value, integers: Value, grid: Grid) -> Value | str:
        """ONNX Runtime's uint8 × uint8 kernels widen to 16 bits first."""
        signed_constant = integers.constant is not None and grid.dtype == torch.int8
        return self.unsigned_constant(integers, grid) if signed_constant else x

    def linear(self, x: Value, weight: Value, bias: Value | None) -> str:
        if (dynamic := self.dynamic_product(x, weight)) is None:
            stored = weight.compressed and weight.compressed.transposed().settled()
            if not stored or not fits_nbits(stored.grid, 1):
                return super().linear(x, weight, bias)
            product = self._nbits(x, stored)
            return product if bias is None else self.node("Add", product, bias)
        sums, product = dynamic
        self.work[product] = self.work[self.counted(sums, *x.shape, weight.shape[1])]
        return product if bias is None else self.node("Add", product, bias)

    def _nbits(self, x: Value, weight: Compressed) -> str:
        """A product by an (out, in) matrix.

        Its 8-bit kernel is quick only if it may round `x`. So 8 bits are two products of 4.
        """
        (outputs, inputs), grid, pack = weight.shape, weight.grid, format_of(UINT4).pack
        block = grid.block or 128
        blocks = -(-inputs // block)
        scale, zero_point = (
            part.reshape(-1, blocks if grid.block else 1).expand(outputs, blocks)
            for part in (grid.scale, grid.zero_point)
        )
        shift = -grid.format.min  # It takes only unsigned values.
        zero_point = pad(zero_point + shift, (0, blocks % 2))

        def product(data: torch.Tensor, zero_point: torch.Tensor, factor: int) -> str:
            parts = data.reshape(outputs, blocks, -1), (scale * factor).flatten(), pack(zero_point)
            sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": block}
            return self.node("MatMulNBits", x, *map(self.constant, parts), domain=CONTRIB, **sizes)

        if grid.dtype == UINT4 and inputs % block == 0:
            return self.counted(product(weight.data, zero_point, 1), *x.shape, outputs)
        values = pad(weight.values().view(torch.uint8) + shift, (0, -inputs % block))
        low = self.counted(product(pack(values), zero_point, 1), *x.shape, outputs)
        if grid.format.packed:
            return low
        return self.node("Add", low, product(pack(values >> 4), zero_point >> 4, 16))

    def integer_weights(self, stored: Value, grid: Grid) -> tuple[Value | str, str]:
        data = stored.constant
        if data is None or not (self.saturates and can_saturate(data.T, grid, 0)):
            return super().integer_weights(stored, grid)
        middle = unsigned(grid).zero_point.to(torch.uint8)
        return self.constant(to_unsigned(data)), self.constant(middle)

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> str:
        """QLinearConv needs a quantized result, so also build a form for a float one."""
        # It would dequantize the weight on each call. But after a DQ it rounds a float one again.
        if weight.compressed and not x.source:
            weight = Network(self).constant(weight.compressed.reals())
        conv = super().conv(x, weight, bias, window, groups)
        if not (x.source and weight.source) or x.source[0].constant is not None:
            return conv
        (data, grid), (stored, weight_grid) = self.integers(*x.source), weight.source
        plain = grid.dtype == torch.uint8 and grid.axis is None and weight_grid.axis in (None, 0)
        symmetric = weight_grid.dtype == torch.int8 and not weight_grid.zero_point.any()
        if not (plain and symmetric) or stored.constant is None:
            return conv
        attributes = {"group": groups, **window_attributes(window)}
        if groups > 1 and weight.shape[1] == 1:  # ConvInteger has no quick depthwise kernel.
            offset = self.constant(grid.zero_point.float())
            steps = self.node("Sub", self.node("Cast", data, to=onnx.TensorProto.FLOAT), offset)
            reals = self.constant(stored.constant * weight_grid.over(weight.shape)[0] * grid.scale)
            self._float_results[conv] = self.node("Conv", steps, reals, bias, **attributes)
            return conv
        weights, middle = stored.constant, torch.tensor(0, dtype=torch.int8)
        if self.saturates and can_saturate(weights, weight_grid, 0):
            weights, middle = to_unsigned(weights), torch.tensor(128, dtype=torch.uint8)
        constants = map(self.constant, (weights, grid.zero_point.to(torch.uint8), middle))
        sums = self.node("ConvInteger", data, *constants, **attributes)
        self.work[sums] = self.work[conv]
        scale = self.constant(grid.scale * weight_grid.over(weight.shape[1:])[0])
        result = self.node("Mul", self.node("Cast", sums, to=onnx.TensorProto.FLOAT), scale)
        if bias is not None:
            channels = self.vector((-1,) + (1,) * len(window.kernel))
            result = self.node("Add", result, self.node("Reshape", bias, channels))
        self._float_results[conv] = result
        return conv

    def finish(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        self.name_outputs(outputs)
        readers = self.readers()

        def requantized(name: str) -> bool:
            if [reader.op for reader in readers[name]] != ["QuantizeLinear"]:
                return False
            zero_point = self.constants[readers[name][0].inputs[2]]
            return zero_point.dtype == torch.uint8 and not zero_point.ndim

        for conv, result in self._float_results.items():
            if not requantized(conv):
                redirect(readers[conv], conv, result)
        return self.model()
