"""ONNX that both CPU engines compute exactly with their default settings, on any CPU."""

import torch

from qfx.converters.builder import Value
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.onnx.openvino.builder import OpenVinoBuilder
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.grid import Grid

_NEARLY_ZERO = 2.0**-16  # OpenVINO would drop a zero point of 0.


class ForBothEngines(OpenVinoBuilder):
    """OpenVINO's forms, but for those that ONNX Runtime cannot load or that either would round.

    Attributes:
        float_layers: The layers that are kept from int8 kernels, which saturate without VNNI.
    """

    def __init__(self, vnni: bool) -> None:
        super().__init__("ONNX", saturates=not vnni, linear_as_conv=False)
        self.float_layers: dict[str, None] = {}

    def exact(self, x: Value, integers: Value, grid: Grid) -> Value:
        if integers.constant is not None:
            self.float_layers[self.label] = None
        return self.apart(x)

    def scores(self, query: Value, key: Value) -> str:
        return OnnxBuilder.scores(self, query, key)

    def weights_only(self, weight: Compressed) -> str:
        """Both engines round the input of a product whose weight comes from a DQ.

        With a zero point in float, OpenVINO keeps the weight compressed and rounds nothing.
        """
        weight = weight.transposed().settled()
        grid, (outputs, inputs) = weight.grid, weight.shape
        if grid.block and (grid.axis != 1 or inputs % grid.block):
            return self.constant(weight.reals().T)
        shape = (outputs, inputs // grid.block, grid.block) if grid.block else weight.shape
        parts = grid.zero_point.float(), grid.scale
        zero_point, scale = (x[..., None] for x in parts) if grid.block else grid.over(shape)[::-1]
        zero_point = zero_point.float() if zero_point.any() else zero_point + _NEARLY_ZERO
        stored = self._stored(weight.data, shape, grid.dtype)
        steps = self.node("Cast", stored, to=self._type(torch.float32))
        steps = self.node("Sub", steps, self.constant(zero_point))
        reals = self.node("Mul", steps, self.constant(scale))
        reals = self.node("Reshape", reals, self.vector(weight.shape))
        return self.node("Transpose", reals, perm=[1, 0])
