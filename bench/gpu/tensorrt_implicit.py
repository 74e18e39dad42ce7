"""TensorRT 10's implicit int8, as a peer: a float network, with a range on each tensor."""

import dataclasses
import functools
from typing import Any

import torch

from qfx.converters import Network, Value
from qfx.engines.tensorrt import binding as tensorrt_library
from qfx.engines.tensorrt.builder import TensorRTBuilder
from qfx.engines.tensorrt.engine import TensorRT
from qfx.ir.numbers.grid import Grid
from qfx.targets import get_target

_EXPLICIT = get_target("tensorrt")
# TensorRT chooses what to run in int8, so it needs the range of every layer's inputs and result.
TARGET = dataclasses.replace(
    _EXPLICIT,
    name="tensorrt-implicit",
    anchors=_EXPLICIT.anchors | _EXPLICIT.followers,
    fused=frozenset(),
    quantize_outputs=True,
    fuse_residual=False,
)


class RangeBuilder(TensorRTBuilder):
    """Turns each Q/DQ pair into the range that its observer chose."""

    @functools.cached_property
    def network(self) -> Any:
        return tensorrt_library.new_builder(self.trt).create_network(0)

    def quantize(self, x: Value, grid: Grid) -> Any:
        limit = 127 * float(grid.scale)
        x.handle.set_dynamic_range(-limit, limit)
        return x.handle

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> Any:
        return x.handle if x.constant is None else self.constant(grid.dequantize(x.constant))

    def conv(self, x: Value, weight: Value, *args: Any) -> Any:
        if weight.source:
            integers, grid = weight.source
            weight = Network(self).constant(grid.dequantize(integers.constant))
        return super().conv(x, weight, *args)


class Implicit(TensorRT):
    def available(self) -> bool:
        return hasattr(self.trt.ITensor, "set_dynamic_range")

    def builder(self) -> RangeBuilder:
        return RangeBuilder(self.trt)

    def configure(self, config: Any) -> None:
        super().configure(config)
        for flag in (self.trt.BuilderFlag.INT8, self.trt.BuilderFlag.FP16):
            config.set_flag(flag)
