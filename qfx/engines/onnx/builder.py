"""Builds an ONNX model in the Q/DQ format."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import onnx
import torch
from onnx import TensorProto, helper

from qfx.converters.builder import Builder, Size, Unsupported, Value, Window, output_names
from qfx.converters.network import Network
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT8, INT4, UINT4, Format
from qfx.ir.numbers.grid import Grid
from qfx.ir.types import Runtime

OPSET, IR_VERSION = 21, 10
CONTRIB = "com.microsoft"  # The domain of ONNX Runtime's own ops.
_LARGEST_MODEL = 2**31 - 2**24  # A protocol buffer holds less than 2 GiB.
_LARGEST_VECTOR = 2**28
_SMALLEST_SHARED = 4096  # In bytes. Sharing less saves nothing.
TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.bool: TensorProto.BOOL,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.int16: TensorProto.INT16,
    torch.uint16: TensorProto.UINT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    INT4: TensorProto.INT4,
    UINT4: TensorProto.UINT4,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.float8_e4m3fnuz: TensorProto.FLOAT8E4M3FNUZ,
    torch.float8_e5m2: TensorProto.FLOAT8E5M2,
}
_RENAMED = {"eq": "Equal", "lt": "Less"}
_FURTHER_OUTPUTS = {"DynamicQuantizeLinear": (".scale", ".zero_point"), "TopK": (".indices",)}


@dataclasses.dataclass
class Op:
    """An ONNX node. A loop has a `body`, and among its inputs all that that reads from outside."""

    op: str
    inputs: list[str]
    output: str
    attributes: dict[str, Runtime]
    label: str
    count: int = 0  # Of its outputs, if that differs between nodes of its op.
    body: "Body | None" = None

    @property
    def outputs(self) -> list[str]:
        if self.count:
            return [f"{self.output}.{i}" for i in range(self.count)]
        return [self.output + suffix for suffix in ("", *_FURTHER_OUTPUTS.get(self.op, ()))]

    def proto(self) -> onnx.NodeProto:
        name, inputs, attributes = f"{self.output} {self.label}", self.inputs, self.attributes
        if body := self.body:
            graph = helper.make_graph(
                [op.proto() for op in body.ops], name, body.inputs, body.outputs
            )
            inputs, attributes = inputs[: len(body.inputs)], {"body": graph}
        return helper.make_node(self.op, inputs, self.outputs, name, **attributes)


@dataclasses.dataclass
class Body:
    ops: list[Op]
    inputs: list[onnx.ValueInfoProto]
    outputs: list[onnx.ValueInfoProto]


class OnnxBuilder(Builder):
    """A handle is a tensor's name. Nothing is serialized before `finish`, so dry runs are cheap.

    Attributes:
        shares_weights: Whether `finish` leaves the weights out of the model, and in `weights`.
        weights_apart: The same, for a file's external data. A model past 2 GiB has that anyway.
    """

    name = "ONNX"
    sorts_stably = True
    float8: tuple[torch.dtype, ...] = FLOAT8
    shares_weights = weights_apart = False

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self._layouts: dict[str, tuple[int, Sequence[int]]] = {}
        self._names: dict[object, str] = {}
        self._nodes: list[Op] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._dynamic: dict[str, list[str]] = {}
        self._reals: dict[str, Value] = {}  # What each Q reads.
        self._numbers = itertools.count()
        self._symbols: dict[Size, str] = collections.defaultdict(lambda: f"n{len(self._symbols)}")

    def node(self, op: str, *inputs: Value | str | None, **attributes: object) -> str:
        names = [x.handle if isinstance(x, Value) else x or "" for x in inputs]
        while not names[-1]:
            names.pop()
        output = f"{op}:{next(self._numbers)}"
        self._nodes.append(Op(op, names, output, attributes, self.label))
        return output

    def _type(self, dtype: torch.dtype) -> int:
        if dtype not in TYPES:
            raise self.lacks(f"{dtype} tensors")
        return TYPES[dtype]

    def _info(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> onnx.ValueInfoProto:
        sizes = [size if isinstance(size, int) else self._symbols[size] for size in shape]
        return helper.make_tensor_value_info(name, self._type(dtype), sizes)

    def vector(self, sizes: Sequence[int | Value]) -> str:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(torch.tensor(list(sizes), dtype=torch.int64))
        parts = [self.vector([size]) if isinstance(size, int) else size for size in sizes]
        return self.node("Concat", *parts, axis=0)

    def input(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> str:
        self._inputs.append(self._info(name, shape, dtype))
        return name

    def constant(self, tensor: torch.Tensor) -> str:
        return self._stored(tensor, tensor.shape, tensor.dtype)

    def _stored(self, data: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> str:
        """A constant of ONNX's own type and shape. A matrix that is given again is stored once."""
        name, layout = f"constant:{next(self._numbers)}", (self._type(dtype), tuple(shape))
        if data.ndim > 1:
            name = self._names.setdefault((data.data_ptr(), data.stride(), layout), name)
        self.constants.setdefault(name, data.view(torch.uint8) if dtype in FLOAT8 else data)
        self._layouts[name] = layout
        return name

    def _in_format(self, values: torch.Tensor, number: Format) -> str:
        return self._stored(number.pack(values), values.shape, number.dtype)

    def finish(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        self.name_outputs(outputs)
        return self.model()

    def name_outputs(self, outputs: Sequence[Value]) -> None:
        names = output_names([info.name for info in self._inputs], len(outputs))
        for x, name in zip(outputs, names, strict=True):
            self._nodes.append(Op("Identity", [x.handle], name, {}, "an output"))
            self._outputs.append(self._info(name, x.shape, x.dtype))

    def live_nodes(self) -> list[Op]:
        needed, live = {info.name for info in self._outputs}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                live.append(node)
        return live[::-1]

    def readers(self) -> dict[str, list[Op]]:
        """For each tensor, the live nodes that read it."""
        found = collections.defaultdict(list)
        for node in self.live_nodes():
            for name in dict.fromkeys(node.inputs):
                found[name].append(node)
        return found

    def model(self) -> onnx.ModelProto:
        nodes = list(map(Op.proto, live := self.live_nodes()))
        model = helper.make_model(
            helper.make_graph(nodes, "qfx", self._inputs, self._outputs),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="qfx",
        )
        if any(node.domain == CONTRIB for node in nodes):
            model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
        needed = {name for node in live for name in node.inputs}
        constants = {name: tensor for name, tensor in self.constants.items() if name in needed}
        apart = self.weights_apart or sum(x.nbytes for x in constants.values()) > _LARGEST_MODEL
        for name, tensor in constants.items():
            kind, shape = self._layouts[name]
            # Engines read vectors, such as scales and sizes, while they parse the model.
            leaves = tensor.ndim > 1 if self.shares_weights else apart and len(shape) > 1
            if (leaves and tensor.nbytes >= _SMALLEST_SHARED) or tensor.nbytes > _LARGEST_VECTOR:
                self.weights[name] = tensor
                model.graph.value_info.append(helper.make_tensor_value_info(name, kind, shape))
                continue
            data = tensor.contiguous().numpy().tobytes()
            model.graph.initializer.add(name=name, data_type=kind, dims=shape, raw_data=data)
        return model

    def rounding(self, op: str, x: Value | str, grid: Grid) -> str:
        """A QuantizeLinear or DequantizeLinear node, with its scale and zero point."""
        if grid.dtype == torch.int32 and op == "QuantizeLinear":
            raise self.lacks("quantization to int32")
        scale, zero_point = self.constant(grid.scale), self._in_format(grid.zero_point, grid.format)
        layout = {"axis": grid.axis, "block_size": grid.block}
        if op == "QuantizeLinear" and not grid.format.integer:
            # ONNX Runtime drops a ReLU before any Q that has a zero point of 0.
            return self.node(op, x, scale, output_dtype=self._type(grid.dtype), **layout)
        return self.node(op, x, scale, zero_point, **layout)  # ONNX leaves out what is None.

    def quantize(self, x: Value, grid: Grid) -> str:
        self._reals[result := self.rounding("QuantizeLinear", x, grid)] = x
        return result

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> str:
        return self.rounding("DequantizeLinear", x, grid)

    def decompress(self, weight: Compressed, dtype: torch.dtype) -> str:
        stored = self._stored(weight.data, weight.shape, weight.grid.dtype)
        return self.rounding("DequantizeLinear", stored, weight.grid)

    def weights_only(self, weight: Compressed) -> str:
        """The (in, out) weight of a product in float, in the form that engines keep compressed."""
        if weight.grid.format.packed and not self.shares_weights:  # A file can have a new order.
            return self.decompress(weight.settled(), torch.float32)
        stored = self.decompress(weight.transposed().settled(), torch.float32)
        return self.node("Transpose", stored, perm=[1, 0])

    def round_dynamically(self, x: Value) -> str:
        self.node("DynamicQuantizeLinear", x)
        parts = self._nodes[-1].outputs
        self._dynamic[result := self.node("DequantizeLinear", *parts)] = parts
        return result

    def dynamic_product(self, x: Value, weight: Value) -> tuple[str, str] | None:
        """An integer product and its float result, if `x` was quantized dynamically."""
        if x.handle not in self._dynamic or weight.source is None:
            return None
        (stored, grid), (integers, scale, zero_point) = weight.source, self._dynamic[x.handle]
        if grid.dtype != torch.int8 or grid.axis == 0 or grid.zero_point.any():
            return None
        weights, middle = self.integer_weights(stored, grid)
        sums = self.node("MatMulInteger", integers, weights, zero_point, middle)
        scales = self.node("Mul", scale, self.constant(grid.scale))
        return sums, self.node("Mul", self.node("Cast", sums, to=TensorProto.FLOAT), scales)

    def integer_weights(self, stored: Value, grid: Grid) -> tuple[Value | str, str]:
        """The (in, out) weights of an integer product, and their zero points."""
        return stored, self.constant(grid.zero_point.to(grid.dtype))

    def cast(self, x: Value, dtype: torch.dtype) -> str:
        return self.node("Cast", x, to=self._type(dtype))

    def unary(self, op: str, x: Value) -> str:
        return self.node(op.capitalize(), x)

    def binary(self, op: str, a: Value, b: Value) -> str:
        _need_arithmetic_type(a)
        # A lone number stays a scalar, which is the form that compilers' patterns look for.
        number = b.constant.reshape(()) if b.constant is not None and set(b.shape) == {1} else None
        second = b if number is None else self.constant(number.to(b.dtype))
        return self.node(_RENAMED.get(op, op.capitalize()), a, second)

    def trigonometric(self, op: str, x: Value) -> str:
        return self.node(op.capitalize(), x)

    def bitwise_and(self, a: Value, b: Value) -> str:
        return self.node("BitwiseAnd", a, b)

    def where(self, condition: Value, a: Value, b: Value) -> str:
        _need_arithmetic_type(a)
        return self.node("Where", condition, a, b)

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> str:
        _need_arithmetic_type(x)
        if op == "mean" and x.rank == 4 and list(axes) == [2, 3]:
            return self.node("GlobalAveragePool", x)  # Engines have int8 kernels for this one.
        return self.node(f"Reduce{op.capitalize()}", x, self.vector(axes))

    def softmax(self, x: Value, axis: int) -> str:
        return self.node("Softmax", x, axis=axis)

    def cumsum(self, x: Value, axis: int) -> str:
        _need_arithmetic_type(x)
        return self.node("CumSum", x, self.constant(torch.tensor(axis)))

    def top_k(self, x: Value, k: int | Value, axis: int, largest: bool) -> str:
        _need_arithmetic_type(x)
        self.node("TopK", x, self.vector([k]), axis=axis, largest=int(largest))
        return self._nodes[-1].outputs[1]

    def matmul(self, a: Value, b: Value) -> str:
        return self.node("MatMul", a, b)

    def scores(self, query: Value, key: Value) -> str:
        """The key is transposed before its Q: ONNX Runtime fails if that follows an int8 DQ."""
        assert key.source is not None
        (integers, grid), net = key.source, Network(self)
        if grid.axis is not None or integers.handle not in self._reals:
            raise self.lacks("int8 attention with such a key")
        integers = net.quantize(net.swap(self._reals[integers.handle], -2, -1), grid)
        return self.matmul(query, net.dequantize(integers, grid, key.dtype))

    def conv(self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> str:
        return self.node("Conv", x, weight, bias, group=groups, **window_attributes(window))

    def conv_transpose(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> str:
        attributes = window_attributes(window)
        return self.node("ConvTranspose", x, weight, bias, group=groups, **attributes)

    def max_pool(self, x: Value, window: Window) -> str:
        return self.node("MaxPool", x, **window_attributes(window))

    def avg_pool(self, x: Value, window: Window, count_padding: bool) -> str:
        attributes = window_attributes(window)
        del attributes["dilations"]
        return self.node("AveragePool", x, count_include_pad=int(count_padding), **attributes)

    def reshape(self, x: Value, shape: Sequence[int | Value]) -> str:
        if sum(isinstance(size, Value) for size in shape) == 1:
            shape = [-1 if isinstance(size, Value) else size for size in shape]
        return self.node("Reshape", x, self.vector(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> str:
        return self.node("Transpose", x, perm=list(order))

    def expand(self, x: Value, shape: Sequence[int | Value]) -> str:
        return self.node("Expand", x, self.vector(shape))

    def slice(self, x: Value, axis: int, start: int | Value, length: int | Value, step: int) -> str:
        first, steps = self.vector([start]), self.vector([step])
        if isinstance(start, int) and isinstance(length, int):
            end = self.vector([start + length * step])
        else:
            end = self.node("Add", first, self.node("Mul", self.vector([length]), steps))
        return self.node("Slice", x, first, end, self.vector([axis]), steps)

    def concat(self, xs: Sequence[Value], axis: int) -> str:
        return self.node("Concat", *xs, axis=axis)

    def gather(self, x: Value, indices: Value, axis: int) -> str:
        return self.node("Gather", x, indices, axis=axis)

    def take_along(self, x: Value, indices: Value, axis: int) -> str:
        return self.node("GatherElements", x, indices, axis=axis)

    def scatter(self, op: str, x: Value, indices: Value, updates: Value, axis: int) -> str:
        reduction = "none" if op == "set" else op
        return self.node("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: float) -> str:
        filling = self.constant(torch.tensor(value).to(x.dtype))
        return self.node("Pad", x, self.vector([*before, *after]), filling)

    def size(self, x: Value, axis: int) -> str:
        return self.node("Shape", x, start=axis, end=axis + 1)

    def arange(self, length: Value) -> str:
        zero, one = self.constant(torch.tensor(0)), self.constant(torch.tensor(1))
        return self.node("Range", zero, self.node("Squeeze", length), one)

    def scan(
        self,
        state: Sequence[Value],
        steps: Sequence[Value],
        body: Callable[[Sequence[str]], Sequence[Value]],
    ) -> list[str]:
        """The body's nodes are made among the others, and then known by what they depend on."""
        loop, first = f"Loop:{next(self._numbers)}", len(self._nodes)
        token, goes_on, *carried = names = [f"{loop}:in{i}" for i in range(len(state) + 2)]
        results = body([*carried, *(self.node("Gather", x, token, axis=1) for x in steps)])
        ends = [self.node("Identity", x) for x in (goes_on, *(y.handle for y in results))]
        inside, ops, rest = set(names), list[Op](), self._nodes[:first]
        for op in self._nodes[first:]:
            within = not inside.isdisjoint(op.inputs) or op.output in ends
            (ops if within else rest).append(op)
            inside.update(op.outputs * within)
        self._nodes = rest
        kinds = [((), torch.int64), ((), torch.bool), *((x.shape, x.dtype) for x in results)]
        inputs = [self._info(name, *kind) for name, kind in zip(names, kinds, strict=False)]
        outputs = [self._info(name, *kind) for name, kind in zip(ends, kinds[1:], strict=True)]
        count = self.node("Squeeze", self.size(steps[0], 1))
        given = [count, self.constant(torch.tensor(True)), *(x.handle for x in state)]
        given += sorted({name for op in ops for name in op.inputs} - inside)
        self._nodes.append(
            op := Op("Loop", given, loop, {}, self.label, len(results), Body(ops, inputs, outputs))
        )
        stacks = list(zip(op.outputs, results, strict=True))[len(state) :]
        orders = ((name, [1, 0, *range(2, x.rank + 1)]) for name, x in stacks)
        return [*op.outputs[: len(state)], *(self.node("Transpose", x, perm=p) for x, p in orders)]

    def activation(self, op: str, x: Value, *parameters: float) -> str:
        match op:
            case "gelu" | "gelu_tanh":
                return self.node("Gelu", x, approximate="none" if op == "gelu" else "tanh")
            case "hardswish":
                return self.node("HardSwish", x)
            case "hardsigmoid":
                return self.node("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            case "leaky_relu":
                return self.node("LeakyRelu", x, alpha=parameters[0])
            case "clip":
                return self.node("Clip", x, *(self.constant(torch.tensor(p)) for p in parameters))
        raise self.lacks(op)

    def linear(self, x: Value, weight: Value, bias: Value | None) -> str:
        if x.rank == 2 and bias is not None and bias.source:  # NPUs know a bias only in a Gemm.
            return self.node("Gemm", x, weight, bias)
        dynamic = self.dynamic_product(x, weight)
        second = self.weights_only(weight.compressed) if weight.compressed else weight
        product = dynamic[1] if dynamic else self.node("MatMul", x, second)
        return product if bias is None else self.node("Add", product, bias)

    def layer_norm(self, x: Value, weight: Value, bias: Value, eps: float) -> str:
        return self.node("LayerNormalization", x, weight, bias, axis=-weight.rank, epsilon=eps)

    def resize(self, x: Value, shape: Sequence[int | Value], mode: str, align_corners: bool) -> str:
        linear = "align_corners" if align_corners else "half_pixel"
        return self.node(
            "Resize",
            *(x, None, None, self.vector(shape)),
            mode=mode,
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric" if mode == "nearest" else linear,
        )


def redirect(readers: Sequence[Op], old: str, new: str) -> None:
    for reader in readers:
        reader.inputs[:] = [new if name == old else name for name in reader.inputs]


def window_attributes(window: Window) -> dict[str, tuple[int, ...]]:
    return {
        "kernel_shape": window.kernel,
        "strides": window.stride,
        "pads": window.before + window.after,
        "dilations": window.dilation,
    }


def _need_arithmetic_type(x: Value) -> None:
    if x.dtype not in (torch.float32, torch.int32, torch.int64, torch.bool):
        raise Unsupported(f"ONNX engines have no arithmetic in {x.dtype}")
