"""Experts as OpenVINO's grouped product, which takes rows in the order of their experts."""

import importlib

import onnx
import torch

from qfx.converters.builder import Value
from qfx.engines.onnx.openvino.facts import Following
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.types import Handle

_GROUPED = "GroupedProduct"


def extensions(model: onnx.ModelProto) -> list[Handle]:
    if not any(node.op_type == _GROUPED for node in model.graph.node):
        return []
    frontend = importlib.import_module("openvino.frontend.onnx")
    return [frontend.OpExtension("opset17.GroupedMatMul", _GROUPED)]


class Grouping(Following):
    def __init__(self, name: str, saturates: bool) -> None:
        super().__init__(name, saturates)
        self._orders: dict[str, tuple[str, str, str]] = {}

    def experts(self, x: Value, weight: Value, chosen: Value, count: int) -> str:
        stored = weight.compressed
        fits = stored.grid.format.integer and stored.grid.format.bits <= 8 if stored else True
        if not (fits and count > 1 and (stored or weight.constant is not None)):
            raise self.lacks("such experts")
        if chosen.handle not in self._orders:
            self._orders[chosen.handle] = self._sorted(chosen, count)
        order, back, ends = self._orders[chosen.handle]
        if x.shape[1] == 1:
            order = self.node("Div", order, self.constant(torch.tensor(chosen.shape[1])))
        rows = self.node("Reshape", self.in_float(x), self.vector([-1, x.shape[2]]))
        matrices = self._stack(stored, count) if stored else self._floats(weight, count)
        product = self.node(_GROUPED, self.node("Gather", rows, order, axis=0), matrices, ends)
        shape = self.vector([-1, chosen.shape[1], weight.shape[0] // count])
        return self.node("Reshape", self.node("Gather", product, back, axis=0), shape)

    def _sorted(self, chosen: Value, count: int) -> tuple[str, str, str]:
        """The order of the choices by expert, its inverse, and where each expert's choices end."""
        flat = self.node("Reshape", chosen, self.vector([-1]))
        size = self.node("Shape", flat)

        def order_of(x: str) -> str:
            self.node("TopK", x, size, axis=0, largest=0)
            return self.ops()[-1].outputs[1]

        early = self.node("LessOrEqual", flat, self.constant(torch.arange(count)[:, None]))
        early = self.node("Cast", early, to=onnx.TensorProto.INT32)
        ends = self.node("ReduceSum", early, self.vector([1]), keepdims=0)
        return (order := order_of(flat)), order_of(order), ends

    def _floats(self, weight: Value, count: int) -> str:
        assert weight.constant is not None
        return self.constant(weight.constant.float().unflatten(0, (count, -1)))

    def _stack(self, weight: Compressed, count: int) -> str:
        """(experts, outputs, inputs), in the one form that it keeps compressed."""
        grid, (rows, inputs) = weight.grid, weight.shape
        whole = count, rows // count, inputs
        shape = (*whole[:2], inputs // grid.block, grid.block) if grid.block else whole
        if grid.axis != (1 if grid.block else 0) or inputs % (grid.block or 1):
            raise self.lacks("experts with such scales")

        def reals(data: torch.Tensor, sizes: tuple[int, ...]) -> str:
            return self.node(
                "Cast", self._stored(data, sizes, grid.dtype), to=onnx.TensorProto.FLOAT
            )

        steps, each = reals(weight.data, shape), (*shape[:-1], 1)
        if grid.zero_point.any():
            steps = self.node("Sub", steps, reals(grid.format.pack(grid.zero_point), each))
        result = self.node("Mul", steps, self.constant(grid.scale.reshape(each)))
        return self.node("Reshape", result, self.vector(whole)) if grid.block else result
