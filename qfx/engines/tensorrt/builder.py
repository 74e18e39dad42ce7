"""Builds a strongly typed TensorRT network."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import torch

from qfx.converters.builder import Builder, Size, Unsupported, Value, Window, output_names
from qfx.converters.network import Network, combine, is_static
from qfx.engines.tensorrt import binding as library
from qfx.errors import Error
from qfx.ir.numbers import float4
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT4, INT4
from qfx.ir.numbers.grid import Grid
from qfx.ir.types import Handle

if TYPE_CHECKING:
    from tensorrt import DataType, INetworkDefinition, ITensor, Weights

_Dim: TypeAlias = "int | Value | ITensor"
_Inputs: TypeAlias = "Mapping[int, ITensor]"

_TYPES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.int8: "INT8",
    torch.int32: "INT32",
    torch.int64: "INT64",
    INT4: "INT4",
    FLOAT4: "FP4",
    torch.float8_e8m0fnu: "E8M0",
    torch.float8_e4m3fn: "FP8",
}
_RENAMED = {"add": "SUM", "mul": "PROD", "eq": "EQUAL", "lt": "LESS", "mean": "AVG"}
_ACTIVATIONS = {
    "relu": "RELU",
    "sigmoid": "SIGMOID",
    "tanh": "TANH",
    "gelu": "GELU_ERF",
    "gelu_tanh": "GELU_TANH",
    "hardsigmoid": "HARD_SIGMOID",
    "leaky_relu": "LEAKY_RELU",
    "clip": "CLIP",
}
_QUANTIZED = (torch.int8, torch.float8_e4m3fn)
_BLOCKS = (16, 32, 64, 128)
_LARGEST_RANK, _LARGEST_WINDOW, _LARGEST_K = 8, 99_999, 3840


def has_kernel(grid: Grid, shape: Sequence[Size]) -> bool:
    """Whether it keeps a weight in 4 bits or in blocks as it is, and not in float."""
    whole = grid.axis is not None and grid.block in _BLOCKS and shape[grid.axis] % grid.block == 0
    return whole and len(shape) == 2 and grid.format.packed


class TensorRTBuilder(Builder["ITensor", "TensorRTBuilder"]):
    """A handle is an `ITensor`. TensorRT checks each layer as it is added, in a dry run too.

    The builder owns the network and the weights that it points to, so `finish` returns the builder.
    TensorRT has uint8 only in inputs and outputs, so in between such a tensor is held in float32.
    """

    name = "TensorRT"
    floats = (torch.float32, torch.float16, torch.bfloat16)
    float8 = (torch.float8_e4m3fn, FLOAT4)

    def __init__(self, trt: ModuleType, precision: torch.dtype | None = None) -> None:
        self.trt, self.precision = trt, precision
        self.inputs: list[str] = []
        self._kept: list[torch.Tensor] = []

    @functools.cached_property
    def network(self) -> INetworkDefinition:
        flags = 1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return library.new_builder(self.trt).create_network(flags)

    def layer(
        self,
        kind: str,
        *args: object,
        inputs: _Inputs | None = None,
        result: int = 0,
        **fields: object,
    ) -> ITensor:
        """Call `add_<kind>`, set further inputs and fields, and return the layer's output."""
        integers = any(isinstance(x, Value) and x.dtype in _QUANTIZED for x in args)
        if integers and kind not in ("cast", "dequantize"):
            raise self.lacks(f"{kind} of int8 or FP8 tensors")
        args = tuple(x.handle if isinstance(x, Value) else x for x in args)
        with library.errors() as errors:
            layer = getattr(self.network, f"add_{kind}")(*args)
            if layer is not None:
                output = layer.get_output(result)
                layer.name = output.name = f"{self.label} [{self.network.num_layers}]"
                for index, x in (inputs or {}).items():
                    layer.set_input(index, x)
                for field, value in fields.items():
                    setattr(layer, field, value)
                # Reading a shape makes TensorRT check the layer. What it raises varies by version.
                with contextlib.suppress(RuntimeError, ValueError):
                    len(output.shape)
                    return output
        raise Unsupported(f"TensorRT rejects its {kind} layer: {errors}")

    def _type(self, dtype: torch.dtype) -> DataType:
        if dtype not in _TYPES:
            raise self.lacks(f"{dtype} tensors")
        return getattr(self.trt.DataType, _TYPES[dtype])

    def _member(self, enum: str, op: str) -> object:
        if (found := getattr(getattr(self.trt, enum), _RENAMED.get(op, op.upper()), None)) is None:
            raise self.lacks(op)
        return found

    def _dims(self, shape: Sequence[_Dim], unknown: int = -1) -> list[int]:
        if len(shape) > _LARGEST_RANK:
            raise self.lacks(f"tensors of more than {_LARGEST_RANK} axes")
        return [size if isinstance(size, int) else unknown for size in shape]

    def _weights(self, tensor: torch.Tensor) -> Weights:
        self._kept.append(tensor := tensor.contiguous())
        return self.trt.Weights(self._type(tensor.dtype), tensor.data_ptr(), tensor.numel())

    def _vector(self, sizes: Sequence[_Dim]) -> ITensor:
        """A shape tensor, from ints and from values or handles that hold one size each."""
        parts = []
        for static, group in itertools.groupby(sizes, is_static):
            run = list(group)
            parts += [self.constant(torch.tensor(run))] if static else run
        handles = [x.handle if isinstance(x, Value) else x for x in parts]
        return handles[0] if len(handles) == 1 else self.layer("concatenation", handles, axis=0)

    def _sizes(self, x: Value) -> list[_Dim]:
        return [n if is_static(n) else self.size(x, axis) for axis, n in enumerate(x.shape)]

    def input(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> ITensor:
        tensor = self.network.add_input(name, self._type(dtype), self._dims(shape))
        for axis, size in enumerate(shape):
            if not is_static(size):  # Axes of one name are known to be equal.
                tensor.set_dimension_name(axis, str(size))
        self.inputs.append(name)
        held = self._type(torch.float32)
        return self.layer("cast", tensor, held) if dtype == torch.uint8 else tensor

    def constant(self, tensor: torch.Tensor) -> ITensor:
        tensor = tensor.float() if tensor.dtype == torch.uint8 else tensor
        return self.layer("constant", self._dims(tensor.shape), self._weights(tensor))

    def finish(self, outputs: Sequence[Value]) -> TensorRTBuilder:
        for x, name in zip(outputs, output_names(self.inputs, len(outputs)), strict=True):
            tensor = x.handle
            if x.dtype == torch.uint8:
                tensor = self.layer("cast", tensor, self._type(x.dtype))
            elif tensor.is_network_input or tensor.is_network_output:
                tensor = self.layer("identity", tensor)
            tensor.name = name
            self.network.mark_output(tensor)
        return self

    def _qdq(self, kind: str, x: Value, grid: Grid, real: torch.dtype, to: torch.dtype) -> ITensor:
        if grid.zero_point.any() or grid.dtype not in (*_QUANTIZED, INT4):
            zero_point = int(grid.zero_point.flatten()[grid.zero_point.abs().argmax()])
            raise Error(
                f"it is quantized to {grid.dtype} with zero point {zero_point}, and TensorRT takes "
                "only int8 with zero point 0, and int4 and FP8 likewise. Quantize the model with "
                '`target="tensorrt"`, "tensorrt-fp8" or "tensorrt-w4".'
            )
        scale = grid.scale
        if grid.block or not library.has_float32_scales(self.trt):
            info = torch.finfo(real)
            scale = scale.clamp(info.tiny * info.eps, info.max).to(real)
        options: dict[str, Handle] = {} if grid.axis is None else {"axis": grid.axis}
        source = x if x.rank else self.layer("shuffle", x.handle, reshape_dims=[1])
        result = self.layer(kind, source, self.constant(scale), self._type(to), **options)
        return result if x.rank else self.layer("shuffle", result, reshape_dims=[])

    def quantize(self, x: Value, grid: Grid) -> ITensor:
        return self._qdq("quantize", x, grid, x.dtype, grid.dtype)

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> ITensor:
        if x.dtype == torch.int32 and x.constant is not None:  # TensorRT wants a bias in float.
            return self.constant(grid.dequantize(x.constant).to(dtype))
        return self._qdq("dequantize", x, grid, dtype, dtype)

    def decompress(self, weight: Compressed, dtype: torch.dtype) -> ITensor:
        if not has_kernel(weight.grid, weight.shape):
            return self.constant(weight.reals().to(dtype))
        self._kept.append(data := weight.data.contiguous())

        def stored() -> ITensor:
            kind, count = self._type(weight.grid.dtype), math.prod(weight.shape)
            return self.layer(
                "constant", weight.shape, self.trt.Weights(kind, data.data_ptr(), count)
            )

        if (grid := weight.grid).dtype != FLOAT4:
            return self._qdq(
                "dequantize", Value(stored, weight.shape, data.dtype), grid, dtype, dtype
            )
        scales = grid.arguments()[0]
        if grid.global_scale is None:  # Experts of a checkpoint may have had several.
            scales = grid.scale.to(torch.float8_e8m0fnu if grid.block == float4.MXFP4 else dtype)
        return self._from_float4(
            stored(), self.constant(scales), grid.global_scale, grid.axis, dtype
        )

    def _from_float4(
        self, x: ITensor, scales: ITensor, whole: float | None, axis: int | None, dtype: torch.dtype
    ) -> ITensor:
        if whole is not None:
            unit = self.constant(torch.tensor(1 / whole))
            scales = self.layer("dequantize", scales, unit, self._type(dtype))
        return self.layer("dequantize", x, scales, self._type(dtype), axis=axis)

    def round_to_float4(self, x: Value, global_scale: float | None) -> ITensor:
        if x.rank not in (2, 3):
            raise self.lacks("FP4 of such a rank")
        size, kind, unit = float4.MXFP4, torch.float8_e8m0fnu, dict[int, "ITensor"]()
        if global_scale is not None:
            size, kind = float4.NVFP4, float4.SCALES.dtype
            unit[1] = self.constant(torch.tensor(1 / global_scale))
        types = self._type(FLOAT4), self._type(kind)
        values = self.layer("dynamic_quantize", x, x.rank - 1, size, *types, inputs=unit)
        scales = self.network.get_layer(self.network.num_layers - 1).get_output(1)
        return self._from_float4(values, scales, global_scale, x.rank - 1, x.dtype)

    def cast(self, x: Value, dtype: torch.dtype) -> ITensor:
        if dtype in (torch.int8, torch.uint8):
            raise self.lacks(f"cast to {dtype} that wraps around")
        if x.dtype == torch.int8 and dtype != torch.float32:
            return self.layer("cast", self.cast(x, torch.float32), self._type(dtype))
        return self.layer("cast", x, self._type(dtype))

    def unary(self, op: str, x: Value) -> ITensor:
        if op in _ACTIVATIONS:
            return self.activation(op, x)
        if op == "neg" and not x.dtype.is_floating_point:
            return Network(self).binary("sub", 0, x).handle
        return self.layer("unary", x, self._member("UnaryOperation", op))

    def trigonometric(self, op: str, x: Value) -> ITensor:
        return self.unary(op, x)

    def activation(self, op: str, x: Value, *parameters: float) -> ITensor:
        if op not in _ACTIVATIONS:
            raise self.lacks(op)
        parameters = (1 / 6, 0.5) if op == "hardsigmoid" else parameters
        if not all(map(math.isfinite, parameters)):
            raise self.lacks(f"{op} with infinite parameters")
        kind = getattr(self.trt.ActivationType, _ACTIVATIONS[op])
        options: dict[str, Handle] = dict(zip(("alpha", "beta"), parameters, strict=False))
        return self.layer("activation", x, kind, **options)

    def binary(self, op: str, a: Value, b: Value) -> ITensor:
        if a.dtype == torch.uint8 and op not in ("eq", "lt", "min", "max"):
            raise self.lacks("uint8 arithmetic that wraps around")
        return self.layer("elementwise", a, b, self._member("ElementWiseOperation", op))

    def where(self, condition: Value, a: Value, b: Value) -> ITensor:
        return self.layer("select", condition, a, b)

    def _wide(self, x: Value) -> ITensor:
        """A strongly typed layer sums in its operands' type, where PyTorch sums in float32."""
        return self.cast(x, torch.float32) if x.dtype in self.floats[1:] else x

    def _narrow(self, result: ITensor, like: Value) -> ITensor:
        narrow = like.dtype in self.floats[1:]
        return self.layer("cast", result, self._type(like.dtype)) if narrow else result

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> ITensor:
        area = x.shape[2:]
        pools = op == "mean" and x.source and x.rank == 4 and list(axes) == [2, 3]
        if pools and is_static(*area) and math.prod(area) <= _LARGEST_WINDOW:
            # Of the two layers, only pooling is documented to run in int8.
            return self.avg_pool(x, Window(area, (1, 1), (0, 0), (0, 0), (1, 1)), False)
        kind = self._member("ReduceOperation", op)
        return self._narrow(self.layer("reduce", self._wide(x), kind, _mask(axes), True), x)

    def softmax(self, x: Value, axis: int) -> ITensor:
        if x.rank > 1:
            return self.layer("softmax", x, axes=_mask([axis]))
        row = self.layer("shuffle", x, reshape_dims=[1, -1])  # It takes two axes or more.
        return self.layer("shuffle", self.layer("softmax", row, axes=_mask([1])), reshape_dims=[-1])

    def cumsum(self, x: Value, axis: int) -> ITensor:
        if not hasattr(self.network, "add_cumulative"):  # It came with TensorRT 10.8.
            raise self.lacks("running sum")
        options = self.constant(torch.tensor(axis)), self.trt.CumulativeOperation.SUM, False, False
        return self._narrow(self.layer("cumulative", self._wide(x), *options), x)

    def top_k(self, x: Value, k: int | Value, axis: int, largest: bool) -> ITensor:
        if not isinstance(k, int) or k > _LARGEST_K:
            raise self.lacks(f"sorting of more than {_LARGEST_K} elements, or of a varying number")
        kind = self._member("TopKOperation", "max" if largest else "min")
        line = x.rank == 1  # It takes two axes or more.
        rows = Network(self).reshape(x, (1,) * line + x.shape)
        indices = self.layer("topk", rows, kind, k, _mask([axis + line]), result=1)
        indices = self.layer("cast", indices, self._type(torch.int64))
        return self.layer("shuffle", indices, reshape_dims=[k]) if line else indices

    def layer_norm(self, x: Value, weight: Value, bias: Value, eps: float) -> ITensor:
        shape = (1,) * (x.rank - weight.rank) + weight.shape
        operands = [x, *(Network(self).reshape(operand, shape) for operand in (weight, bias))]
        kind = "normalization" + "_v2" * hasattr(self.network, "add_normalization_v2")
        axes = _mask(range(x.rank - weight.rank, x.rank))
        return self._narrow(self.layer(kind, *map(self._wide, operands), axes, epsilon=eps), x)

    def matmul(self, a: Value, b: Value) -> ITensor:
        plain = self.trt.MatrixOperation.NONE
        return self.layer("matrix_multiply", a, plain, b, plain)

    def _sliding(
        self, kind: str, x: Value, window: Window, *args: object, **options: Handle
    ) -> ITensor:
        """Windows have two axes or three, so one with a single axis gets a second, of size 1."""
        line = x.rank == 3
        options |= {
            "stride_nd": window.stride + (1,) * line,
            "pre_padding": window.before + (0,) * line,
            "post_padding": window.after + (0,) * line,
        }
        if not line:
            return self.layer(kind, x, *args, **options)
        image = self.layer("shuffle", x, reshape_dims=[0, 0, 0, 1])  # 0 keeps an axis's size.
        result = self.layer(kind, image, *args, **options)
        return self.layer("shuffle", result, reshape_dims=[0, 0, 0])

    def _convolve(
        self, kind: str, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> ITensor:
        if not is_static(*weight.shape):
            raise self.lacks("convolution with a weight whose shape varies")
        extra = (1,) * (x.rank == 3)
        maps = weight.shape[0] if kind == "convolution_nd" else weight.shape[1] * groups
        weight = Network(self).reshape(weight, weight.shape + extra)
        weights, inputs = [self.trt.Weights(self._type(x.dtype))] * 2, {}
        for i, operand in enumerate((weight, bias)):
            if operand is not None and operand.constant is not None:
                weights[i] = self._weights(operand.constant.to(x.dtype))
            elif operand is not None:
                inputs[i + 1] = operand.handle
        options = {"inputs": inputs, "num_groups": groups, "dilation_nd": window.dilation + extra}
        return self._sliding(kind, x, window, maps, window.kernel + extra, *weights, **options)

    def conv(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> ITensor:
        return self._convolve("convolution_nd", x, weight, bias, window, groups)

    def conv_transpose(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> ITensor:
        if max(window.stride) > 1 and max(window.dilation) > 1:  # No kernel does both.
            weight, ones = self._dilated(weight, window.dilation), (1,) * len(window.kernel)
            window = dataclasses.replace(window, kernel=weight.shape[2:], dilation=ones)
        return self._convolve("deconvolution_nd", x, weight, bias, window, groups)

    def _dilated(self, weight: Value, dilation: Sequence[int]) -> Value:
        """A dilated weight as a plain one, with zeros in the gaps."""
        if weight.source and (weight.source[1].axis or 0) < 2:
            integers, grid = weight.source
            return Network(self).dequantize(self._dilated(integers, dilation), grid, weight.dtype)
        if weight.constant is None:
            raise self.lacks("strided and dilated transposed convolution of a computed weight")
        sizes = [(n - 1) * gap + 1 for n, gap in zip(weight.shape[2:], dilation, strict=True)]
        spread = weight.constant.new_zeros(*weight.shape[:2], *sizes)
        taps = [slice(None, None, gap) for gap in (1, 1, *dilation)]
        spread[tuple(taps)] = weight.constant
        return Network(self).constant(spread)

    def _pool(self, op: str, x: Value, window: Window, **options: bool) -> ITensor:
        kind, kernel = getattr(self.trt.PoolingType, op), window.kernel + (1,) * (x.rank == 3)
        return self._sliding("pooling_nd", x, window, kind, kernel, **options)

    def max_pool(self, x: Value, window: Window) -> ITensor:
        if set(window.dilation) == {1}:
            return self._pool("MAX", x, window)
        if not is_static(*x.shape[2:]):
            raise self.lacks("dilated pooling over sizes that vary")
        net, counts = Network(self), window.counts(x.shape[2:])
        x = net.pad(x, window.before, window.after, -math.inf)
        steps = zip(window.kernel, window.stride, window.dilation, counts, strict=True)
        for axis, (size, stride, gap, count) in enumerate(steps, 2):
            taps = [net.slice(x, axis, i * gap, count, stride) for i in range(size)]
            x = combine(net, "max", taps)
        return x.handle

    def avg_pool(self, x: Value, window: Window, count_padding: bool) -> ITensor:
        if not count_padding and any(window.before + window.after):  # It may count it anyway.
            net, counts = Network(self), window.counts(x.shape[2:])
            one = net.constant(torch.ones([1] * x.rank, dtype=x.dtype))
            ones = net.emit(self.expand, (1, 1, *x.shape[2:]), one, [1, 1, *self._sizes(x)[2:]])
            means, shares = (
                net.emit(self.avg_pool, (*y.shape[:2], *counts), y, window, True) for y in (x, ones)
            )
            return net.binary("div", means, shares).handle
        if window.before != window.after:  # TensorRT counts only even padding.
            x, none = Network(self).pad(x, window.before, window.after, 0), (0,) * (x.rank - 2)
            window = dataclasses.replace(window, before=none, after=none)
        return self._pool("AVERAGE", x, window, average_count_excludes_padding=False)

    def _shaped(
        self, kind: str, x: Value, attribute: str, shape: Sequence[_Dim], **more: Handle
    ) -> ITensor:
        """A layer whose shape is an attribute if it is static, and a second input otherwise."""
        dims = self._dims(shape)
        given = {attribute: dims} if is_static(*shape) else {"inputs": {1: self._vector(shape)}}
        return self.layer(kind, x, **given, **more)

    def reshape(self, x: Value, shape: Sequence[int | Value]) -> ITensor:
        if sum(not is_static(size) for size in shape) == 1:
            shape = self._dims(shape)
        return self._shaped("shuffle", x, "reshape_dims", shape)

    def resize(
        self, x: Value, shape: Sequence[int | Value], mode: str, align_corners: bool
    ) -> ITensor:
        linear = "ALIGN_CORNERS" if align_corners else "HALF_PIXEL"
        places = "ASYMMETRIC" if mode == "nearest" else linear
        options = {
            "resize_mode": getattr(self.trt.InterpolationMode, mode.upper()),
            "coordinate_transformation": getattr(self.trt.ResizeCoordinateTransformation, places),
            "nearest_rounding": self.trt.ResizeRoundMode.FLOOR,
        }
        return self._shaped("resize", x, "shape", shape, **options)

    def transpose(self, x: Value, order: Sequence[int]) -> ITensor:
        return self.layer("shuffle", x, first_transpose=list(order))

    def _slice(
        self, x: Value, start: list[_Dim], shape: list[_Dim], step: list[int], fill: ITensor = None
    ) -> ITensor:
        given = enumerate((start, shape), 1)
        inputs = {i: self._vector(sizes) for i, sizes in given if not is_static(*sizes)}
        options = {}
        if fill is not None:
            inputs[4], options["mode"] = fill, self.trt.SampleMode.FILL
        static = self._dims(start, 0), self._dims(shape, 0)
        return self.layer("slice", x, *static, step, inputs=inputs, **options)

    def expand(self, x: Value, shape: Sequence[int | Value]) -> ITensor:
        return self._slice(x, [0] * x.rank, list(shape), [int(size != 1) for size in x.shape])

    def slice(
        self, x: Value, axis: int, start: int | Value, length: int | Value, step: int
    ) -> ITensor:
        starts: list[_Dim] = [0] * x.rank
        shape, stride = self._sizes(x), [1] * x.rank
        starts[axis], shape[axis], stride[axis] = start, length, step
        return self._slice(x, starts, shape, stride)

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: float) -> ITensor:
        shape = self._sizes(x)
        for axis, more in enumerate(map(sum, zip(before, after, strict=True))):
            if isinstance(size := shape[axis], int):
                shape[axis] = size + more
            elif more:
                add = self.trt.ElementWiseOperation.SUM
                shape[axis] = self.layer("elementwise", size, self._vector([more]), add)
        fill = self.constant(torch.tensor(value).to(x.dtype))
        return self._slice(x, [-amount for amount in before], shape, [1] * x.rank, fill)

    def concat(self, xs: Sequence[Value], axis: int) -> ITensor:
        if xs[0].dtype == torch.int8:
            raise self.lacks("concatenation of int8 tensors")
        return self.layer("concatenation", [x.handle for x in xs], axis=axis)

    def gather(self, x: Value, indices: Value, axis: int) -> ITensor:
        return self.layer("gather", x, indices, axis)

    def take_along(self, x: Value, indices: Value, axis: int) -> ITensor:
        return self.layer("gather_v2", x, indices, self.trt.GatherMode.ELEMENT, axis=axis)

    def scatter(self, op: str, x: Value, indices: Value, updates: Value, axis: int) -> ITensor:
        if op != "set":
            raise self.lacks("scatter that reduces")
        return self.layer("scatter", x, indices, updates, self.trt.ScatterMode.ELEMENT, axis=axis)

    def size(self, x: Value, axis: int) -> ITensor:
        return self.layer("slice", self.layer("shape", x.handle), [axis], [1], [1])

    def arange(self, length: Value) -> ITensor:
        first, step = self.constant(torch.tensor(0)), self._vector([1])
        operation, inputs = self.trt.FillOperation.LINSPACE, {0: length.handle, 1: first, 2: step}
        return self.layer("fill", [0], operation, self._type(torch.int64), inputs=inputs)


def _mask(axes: Sequence[int]) -> int:
    return sum(1 << axis for axis in axes)
