"""ONNX in the forms that OpenVINO runs fast and rightly.

Some of its rewrites give wrong results. `_apart` keeps it from each, and `tests/test_faults.py` has
a model for each.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import onnx
import torch

from qfx.converters.builder import Value, Window
from qfx.converters.network import Network, broadcast_shape, is_static
from qfx.engines.onnx.builder import redirect
from qfx.engines.onnx.cpu_builder import CpuBuilder, can_saturate
from qfx.ir.compressed import Compressed
from qfx.ir.grid import Grid
from qfx.ir.types import Runtime

_ELEMENTWISE = {"Relu", "Clip", "Mul", "Div", "Add", "Sub"}
# OpenVINO moves a DQ past these, so that a product after them takes the integers.
_TRANSPARENT = {"Reshape", "Transpose", "Expand", "Slice", "Concat", "Gather", "Pad", "Resize"}
_TRANSPARENT |= {"MaxPool", "ReduceMax", "ReduceMin", *_ELEMENTWISE}
_VECTOR = 64  # Bytes, with AVX-512.


def _from_zero(x: Value) -> bool:
    """Whether the engine holds `x` as integers whose zero point is 0."""
    grid = x.source[1] if x.source else None
    return grid is not None and grid.dtype == torch.uint8 and not grid.zero_point.any()


def _smooths(op: str, constant: torch.Tensor) -> bool:
    """Whether an op gives each channel of one axis a positive factor, or a shift."""
    one_axis = constant.numel() in constant.shape and bool(constant.isfinite().all())
    return one_axis and (op == "add" or (op == "mul" and bool((constant > 0).all())))


class OpenVinoBuilder(CpuBuilder):
    """Follows what the engine may move or fuse from one op to the next.

    Attributes:
        _dequantized: The tensors that it may hold as integers.
        _scaled: Those that it may hold as a product's sums, to be scaled later.
        _float_sums: Those of these whose kernel scales the weights instead.
        _no_vectors: Those whose kernel misreads a fused constant that has a value for each channel:
            a reduction over the last of three axes, and a product of two activations.
        _activated: The results of GELU or hardswish, also once SmoothQuant has scaled them.
        _joined: Concatenations, their Qs and their DQs.
        _unfusable: Those that it must not compute inside the next Q, or a reduction along rows.
    """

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
        self._dequantized, self._scaled = set[str](), set[str]()
        self._no_vectors, self._unfusable, self._activated = set[str](), set[str](), set[str]()
        self._joined, self._float_sums, self._pads_points = set[str](), set[str](), False
        self._int8_products, self._unmended = set[str](), dict[tuple[str, str], str]()

    def node(self, op: str, *inputs: Value | str | None, **attributes: object) -> str:
        result = super().node(op, *inputs, **attributes)
        names = [x.handle if isinstance(x, Value) else x for x in inputs if x]
        if op == "DequantizeLinear" or (op in _TRANSPARENT and self._dequantized & {*names}):
            self._dequantized.add(result)
        varying = [name for name in names if name not in self.constants]
        if op == "Concat" or (op.endswith("uantizeLinear") and names[0] in self._joined):
            self._joined.add(result)
        elif op in _ELEMENTWISE and len(varying) == 1 and self._is_rejoined(varying[0]):
            self._unfusable.add(result)
        if op in ("Gelu", "HardSwish"):
            self._activated.add(result)
        if op == "MatMul":
            self._scaled.add(result)
        elif op == "Reshape" or (len(varying) == 1 and op not in ("Conv", "QuantizeLinear")):
            for known in (self._scaled, self._no_vectors, self._unfusable):
                if known.intersection(varying[:1]):
                    known.add(result)
        return result

    def _is_rejoined(self, name: str) -> bool:
        return name in self._joined and name.startswith("DequantizeLinear")

    def _apart(self, x: Value) -> Value:
        """The same values, from an op that it neither fuses nor moves anything past."""
        return Value(lambda: self._barrier(x), x.shape, x.dtype)

    def _barrier(self, x: Value | str) -> str:
        return self.node("Max", x, x)

    def _in_float(self, x: Value) -> Value:
        return self._apart(x) if x.handle in self._dequantized else x

    def model(self) -> onnx.ModelProto:
        """Two workarounds depend on how many nodes read a tensor, which is known only now."""
        readers, nodes, self._nodes = self.readers(), self._nodes, []
        for node in nodes:
            if node.op == "Conv" and len(readers[node.inputs[0]]) == 1:
                self._skip_first(node.inputs, node.attributes)
            self._nodes.append(node)
            # With dynamic shapes, it may apply a product's scale once for each use, as in y * y.
            uses = [x for reader in readers[node.output] for x in reader.inputs if x == node.output]
            several = self._symbols and len(uses) > 1 and node.output not in self._float_sums
            if several and node.op.startswith(("MatMul", "Conv")) and node.output in self._scaled:
                redirect(readers[node.output], node.output, self._barrier(node.output))
        return super().model()

    def _skip_first(self, inputs: list[str], conv: dict[str, Runtime]) -> None:
        """It moves a lone pointwise conv's stride into the DQ, and then gets no int8 kernel."""
        stride = conv.get("strides", (1,))
        if max(stride) > 1 and max(conv["kernel_shape"]) == 1 and not any(conv["pads"]):
            inputs[0], conv["strides"] = self._every(inputs[0], stride), (1,) * len(stride)

    def _every(self, x: str, stride: Sequence[int]) -> str:
        bounds = [0] * len(stride), [2**31 - 1] * len(stride), range(2, 2 + len(stride)), stride
        return self.node("Slice", x, *map(self._integers, bounds))

    def quantize(self, x: Value, grid: Grid) -> str:
        """It moves arithmetic with constants into the ends of the next Q's range.

        It fails if they then meet, as after a ReLU that was never active. A Q that is a kernel of
        its own reads only the first channel's. And it crashes on two Qs after a concatenation.
        """
        if grid.format.bits > 8 and grid.axis is None:  # It drops such a Q, and its saturation.
            clipped = self.activation("clip", x, *map(float, grid.limits(x.shape)))
            x = Value(lambda: clipped, x.shape, x.dtype)
        unsafe = x.handle in self._unfusable or self._is_rejoined(x.handle)
        tiny = grid.scale.min() < torch.finfo().eps
        if unsafe and not tiny and x.handle in self._activated:
            same = self.node("LeakyRelu", x, alpha=1.0)  # Unlike `_apart`, it joins a kernel.
            return super().quantize(Value(lambda: same, x.shape, x.dtype), grid)
        return super().quantize(self._apart(x) if unsafe or tiny else x, grid)

    def second(self, x: Value, layout: str) -> Value | str:
        if x.compressed and x.source is None:  # Only its linear layers have a kernel for these.
            return self.constant(x.compressed.reals())
        if self.saturates and x.source is None:
            return self._in_float(x)
        return super().second(x, layout)

    def exact(self, x: Value, integers: Value, grid: Grid) -> Value | str:
        """OpenVINO has no other int8 kernel, so hide from it that the operand is quantized."""
        if integers.constant is not None:
            return self.constant(grid.dequantize(integers.constant))
        return self._apart(x)

    def linear(self, x: Value, weight: Value, bias: Value | None) -> str:
        if weight.shape == (1, 1):  # It fails to compile some products by such a matrix.
            product = self.node("Mul", x, weight)
            return product if bias is None else self.node("Add", product, bias)
        if weight.compressed:
            return self._compressed_linear(x, weight.compressed, bias)
        if self._linear_as_conv and (kernel := self._pointwise_kernel(x, weight)):
            return self._as_conv(x, kernel, weight.shape, bias)
        if x.rank > 2 or not is_static(*weight.shape):
            return super().linear(x, weight, bias)
        # It fuses a chain of products of rank 2, and then may lose a bias or a zero point.
        stack = self.node("Reshape", self.first(x), self._integers([1, -1, weight.shape[0]]))
        result = super().linear(Value(lambda: stack, (1, *x.shape), x.dtype), weight, bias)
        if bias is None or (bias.constant is not None and not bias.constant.any()):
            result = self._barrier(result)  # Or else it would take the two reshapes away.
        return self.node("Reshape", result, self._integers([-1, weight.shape[1]]))

    def _compressed_linear(self, x: Value, weight: Compressed, bias: Value | None) -> str:
        """Its kernel takes float inputs, and dequantizes the weights as it goes."""
        product = self.node("MatMul", self._in_float(x), self.weights_only(weight))
        self._float_sums.add(product)
        return product if bias is None else self.node("Add", product, bias)

    def _pointwise_kernel(self, x: Value, weight: Value) -> str | None:
        """A linear layer's weight as a conv's, if an int8 kernel can take both operands."""
        if not (x.source and weight.source) or weight.source[0].constant is None:
            return None
        integers, grid = weight.source[0].constant.T, weight.source[1]
        odd = grid.axis == 0 or x.source[1].axis is not None or x.source[0].constant is not None
        if odd or weight.shape[0] == 1 or (self.saturates and can_saturate(integers, grid, 0)):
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
        self._scaled.add(conv)
        result = self.node("Transpose", self._counted(conv, *x.shape, outputs), perm=[0, 2, 3, 1])
        shape = self.node("Shape", x, end=-1), self._integers([outputs])
        return self.node("Reshape", result, self.node("Concat", *shape, axis=0))

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> str:
        padded, rank = any(window.before + window.after), len(window.kernel)
        # Its kernel for several results from each channel is wrong at some sizes and numbers of
        # threads. With each channel repeated, the conv is a depthwise one.
        if x.source and weight.shape[1] == 1 < groups != weight.shape[0] and is_static(groups):
            x, groups = self._repeated(x, weight.shape[0] // groups), weight.shape[0]
        # Its grouped 3-D kernel pads with 0, not the zero point. Its depthwise one is right.
        depthwise = weight.shape[:2] == (groups, 1)
        if depthwise and groups > 1 and max(window.kernel) == 1 and self._symbols:
            return self._as_arithmetic(x, weight, bias, window)
        if rank == 3 and groups > 1 and not depthwise and padded and not _from_zero(x):
            x = self._in_float(x)
        # It moves a pointwise conv's stride into the pointwise convs before it, and forgets
        # their padding and its own. Once there is such padding, a slice takes the stride's place.
        pointwise = max(window.kernel) == 1
        self._pads_points |= pointwise and (padded or x.handle.startswith("Pad"))
        sliced = pointwise and self._pads_points and max(window.stride) > 1
        every = dataclasses.replace(window, stride=(1,) * rank)
        result = super().conv(x, weight, bias, every if sliced else window, groups)
        if bias is None or bias.constant is None or not bias.constant.any():
            self._scaled.add(result)
        if not sliced:
            return result
        self._counted(result, x.shape[0], *window.counts(x.shape[2:]), *weight.shape)
        return self._every(result, window.stride)

    def _as_arithmetic(self, x: Value, weight: Value, bias: Value | None, window: Window) -> str:
        """With dynamic shapes, its depthwise kernel is wrong for a window of one element."""
        x = Network(self).pad(self._apart(x), window.before, window.after, 0)
        shape = self._integers([-1, *[1] * len(window.kernel)])
        factors = self.node("Reshape", self._apart(weight), shape)
        result = self.node("Mul", self._every(x.handle, window.stride), factors)
        if bias is not None:
            result = self.node("Add", result, self.node("Reshape", bias, shape))
        return self._barrier(result)

    def _repeated(self, x: Value, times: int) -> Value:
        channels = self.constant(torch.arange(x.shape[1]).repeat_interleave(times))
        result = self.node("Gather", x, channels, axis=1)
        shape = (x.shape[0], x.shape[1] * times, *x.shape[2:])
        return Value(lambda: result, shape, x.dtype)

    def conv_transpose(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> str:
        """For some sizes it falls back on a float kernel, and then scales and adds separately."""
        result = super().conv_transpose(x, weight, bias, window, groups)
        self._scaled.add(result)
        self._unfusable.add(result)
        return result

    def matmul(self, a: Value, b: Value) -> str:
        """It multiplies two activations in int8 only if both their zero points are 0."""
        quantized = a.source and b.source
        if a.source and b.source and b.source[0].constant is None and a.source[0].constant is None:
            signed = functools.partial(self.rounding, "DequantizeLinear", *a.source)
            a = Value(signed, a.shape, a.dtype)
        self._no_vectors.add(product := super().matmul(a, b))
        if quantized:
            self._int8_products.add(product)
        elif not (b.source or b.handle in self._dequantized):
            del self.work[product]  # It may share a kernel with attention's int8 scores.
        return product

    def scores(self, query: Value, key: Value) -> str:
        """With VNNI, this product, the softmax and the next product become one kernel.

        That kernel takes in a Transpose after the key's DQ. One before the Q would be a slow copy.
        """
        assert query.source is not None
        if self._int8_attention:
            first, second = (
                self.rounding("DequantizeLinear", *query.source),
                self.second(key, "any"),
            )
        else:
            first, second = self._in_float(query).handle, self._in_float(key)
        order = [*range(key.rank - 2), key.rank - 1, key.rank - 2]
        product = self.node("MatMul", first, self.node("Transpose", second, perm=order))
        self._no_vectors.add(product)
        batch = broadcast_shape(query.shape[:-2], key.shape[:-2])
        return self._counted(product, *batch, query.shape[-2], *key.shape[-2:])

    def reshape(self, x: Value, shape: Sequence[int | Value]) -> str:
        """It cannot move a product's per-channel scales past a new last axis, but tries to."""
        new_axis = x.handle in self._scaled and tuple(shape[-1:]) == (1,) != x.shape[-1:]
        return super().reshape(self._apart(x) if new_axis else x, shape)

    def concat(self, xs: Sequence[Value], axis: int) -> str:
        """It moves a Q up through this, and then cannot slice the joined zero points."""
        result = super().concat(xs, axis)
        if any(x.handle.startswith("Slice") for x in xs):
            self._unfusable.add(result)
        return result

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> str:
        """It starts an extreme from a finite number, so its max of only -inf would be finite.

        Mending that takes three more passes, which attention's scores are spared.
        """
        result = self._reduce(op, x, axes)
        finite = x.handle in self._dequantized or x.handle in self._int8_products
        if op in ("sum", "mean") or not x.dtype.is_floating_point or finite:
            return result
        end = self.constant(torch.tensor(-math.inf if op == "max" else math.inf))
        at_end = self.node("Equal", self._apart(x), end)
        all_are = self._reduce("min", Value(lambda: at_end, x.shape, torch.bool), axes)
        mended = self._barrier(self.node("Where", all_are, end, result))
        self._unmended[op, mended] = result
        return mended

    def _reduce(self, op: str, x: Value, axes: Sequence[int]) -> str:
        """These go wrong if it fuses the next op: any from or to integers, and any along rows."""
        if not x.dtype.is_floating_point:
            wide = Value(lambda: self.cast(x, torch.float32), x.shape, torch.float32)
            return self.node("Cast", self._reduce(op, wide, axes), to=self._type(x.dtype))
        rows, extreme = x.rank == 3 and list(axes) == [2], op in ("min", "max")
        pools = op == "mean" and x.rank == 4 and list(axes) == [2, 3]
        # It moves a new axis of size 1 past a reduction, and puts it in the wrong place.
        new_axis = 1 in x.shape[min(axes) :] and x.handle.startswith("Reshape")
        if new_axis or (rows and (x.handle in self._scaled or x.handle in self._unfusable)):
            x = self._apart(x)
        elif rows or not (pools or extreme):
            x = self._in_float(x)
        result = super().reduce(op, x, axes)
        if rows:
            self._no_vectors.add(result)
        return self._barrier(result) if extreme else result

    def binary(self, op: str, a: Value, b: Value) -> str:
        raw = self._unmended.get((op, a.handle))
        if raw and b.constant is not None and b.constant.isfinite().all():
            a = Value(lambda: raw, a.shape, a.dtype)  # The bound hides the difference.
        by_channel = [x for x in (a, b) if x.constant is not None and x.constant.numel() > 1]
        if by_channel:
            # With dynamic shapes, a linear layer misreads a fused constant for each row, too.
            by_row = self._symbols and by_channel[0].shape[-1] == 1
            a, b = (
                self._apart(x)
                if x.handle in self._no_vectors or (by_row and x.handle in self._scaled)
                else x
                for x in (a, b)
            )
        result = super().binary(op, a, b)
        if by_channel:
            self._unfusable.add(result)
        if a.handle in self._activated and b.constant is not None and _smooths(op, b.constant):
            self._activated.add(result)
        if op in ("mul", "div") and b.constant is not None and a.handle in self.work:
            self.work[result] = self.work[a.handle]  # The fused kernel may have only this name.
        return result

    def activation(self, op: str, x: Value, *parameters: float) -> str:
        """It clamps integers, and so rounds the bounds."""
        return super().activation(op, self._in_float(x) if op == "clip" else x, *parameters)

    def layer_norm(self, x: Value, weight: Value, bias: Value, eps: float) -> str:
        """With no shift for each channel after it, a negative factor turns the next Q's range."""
        result = super().layer_norm(x, weight, bias, eps)
        negative = weight.constant is not None and bool((weight.constant < 0).any())
        if negative and bias.constant is not None and len(bias.constant.unique()) == 1:
            self._unfusable.add(result)
        return result

    def gather(self, x: Value, indices: Value, axis: int) -> str:
        """It cannot move a scale that varies along the axis past a gather, but tries to."""
        stored = x.source and x.source[0].constant is not None
        if x.rank == 1 and x.dtype != torch.bool and x.handle.startswith("Concat"):
            x = self._apart(x)  # It would pick an input, and leave the output unwritten.
        return super().gather(x if stored else self._in_float(x), indices, axis)

    def take_along(self, x: Value, indices: Value, axis: int) -> str:
        """It drops a slice before this op, and then finds that the shapes differ."""
        if x.handle.startswith("Slice"):
            raise self.lacks("gather of single elements from a slice")
        return super().take_along(x, indices, axis)

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: float) -> str:
        """It pads integers with 0, not the zero point."""
        plain = value == 0 and _from_zero(x)
        return super().pad(x if plain else self._apart(x), before, after, value)

    def max_pool(self, x: Value, window: Window) -> str:
        """It takes the scales of a product's columns for those of channels, if they are as many."""
        return super().max_pool(self._apart(x) if x.handle.startswith("MatMul") else x, window)

    def avg_pool(self, x: Value, window: Window, count_padding: bool) -> str:
        """It moves any shift past the padding, and in int8 fails on less than a vector of data."""
        sizes = zip(x.shape[1:], (x.shape[1], *window.counts(x.shape[2:])), strict=True)
        if (count_padding and not _from_zero(x)) or x.handle.startswith("MatMul"):
            x = self._apart(x)
        elif x.rank == 3 or math.prod(min(p) for p in sizes if is_static(*p)) < _VECTOR:
            x = self._in_float(x)
        return super().avg_pool(x, window, count_padding)
