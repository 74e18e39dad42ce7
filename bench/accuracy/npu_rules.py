"""Checks an ONNX file against the rules of Ryzen AI's NPU, as AMD Quark 0.13's XINT8 has them.

python -m bench.accuracy.npu_rules MODEL.onnx

It reads the file alone and uses nothing of qfx, so it judges any tool's file alike.
"""

import collections
import math
import sys
from collections.abc import Iterator

import onnx
from onnx import numpy_helper

RECTIFIERS = ("Relu", "Clip", "LeakyRelu", "PRelu")
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
ALIGNED = (*POOLS, "Concat", "Pad", "Slice")
FREE = ("QuantizeLinear", "DequantizeLinear", "Constant", "Identity", "Shape")


class File:
    def __init__(self, path: str) -> None:
        graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
        self.nodes = graph.node
        self.constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers = collections.defaultdict(list)
        for node in graph.node:
            if node.op_type == "Constant":
                self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            for name in node.input:
                self.readers[name].append(node)
        types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info)}
        self.shapes = {k: [d.dim_value for d in t.shape.dim] for k, t in types.items()}
        self.sizes = {k for k, t in types.items() if t.elem_type == onnx.TensorProto.INT64}

    def position(self, rounding: onnx.NodeProto) -> float:
        return -math.log2(self.constants[rounding.input[1]].flat[0])

    def before(self, name: str) -> float | None:
        maker = self.makers.get(name)
        return self.position(maker) if maker and maker.op_type == "DequantizeLinear" else None

    def tail(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """The rectifier or constant factor that the NPU applies inside this op."""
        [reader, *others] = self.readers[node.output[0]] or [None]
        if reader is None or others or node.op_type in FREE:
            return None
        if reader.op_type == "Mul" and reader.input[1] in self.constants:
            return reader if node.op_type in (*POOLS[1:], "ReduceMean", "HardSigmoid") else None
        fuses = node.op_type in (*LAYERS, *POOLS, "Add")
        return reader if fuses and reader.op_type in RECTIFIERS else None

    def after(self, node: onnx.NodeProto) -> float | None:
        readers = self.readers[(self.tail(node) or node).output[0]]
        quantized = readers and all(reader.op_type == "QuantizeLinear" for reader in readers)
        return self.position(readers[0]) if quantized else None

    def ops(self) -> list[onnx.NodeProto]:
        tails = {tail.output[0] for node in self.nodes if (tail := self.tail(node))}
        skipped = tails | self.sizes
        return [n for n in self.nodes if n.op_type not in FREE and n.output[0] not in skipped]


def grid_rules(file: File, node: onnx.NodeProto) -> Iterator[tuple[str, bool]]:
    scale, zero_point = (file.constants[name] for name in node.input[1:3])
    yield "one scale a tensor", scale.size == 1
    yield "scale is a power of two", math.frexp(scale.flat[0])[0] == 0.5
    if node.input[0] in file.constants:
        yield "constants are int8 around 0", zero_point.dtype == "int8" and not zero_point.any()
    else:
        yield "activations are uint8 around 128", zero_point.dtype == "uint8" and zero_point == 128


def op_rules(file: File, node: onnx.NodeProto) -> Iterator[tuple[str, bool]]:
    op = node.op_type
    many = op in (*LAYERS, "Add", "Sub", "Mul", "Div", "Min", "Max", "Concat")
    inputs = [file.before(name) for name in (node.input if many else node.input[:1])]
    out, tail = file.after(node), file.tail(node)
    yield "operands, bias and result are quantized", None not in (*inputs, out)
    yield "no sigmoid, batch norm or split", op not in ("Sigmoid", "BatchNormalization", "Split")
    if None in (*inputs, out):
        return
    if op in LAYERS:
        cut = inputs[0] + inputs[1] - out
        yield "layer: output shift in 0 to 16", 0 <= cut <= 16
        if len(inputs) > 2:
            lowest = 0 if tail and tail.op_type == "LeakyRelu" else min(0, cut - 16)
            yield "layer: bias shift", lowest <= inputs[0] + inputs[1] - inputs[2] <= 15
    if op in ALIGNED:
        yield "concat, pool, pad, slice: one scale", set(inputs) == {out}
    if op in ("Add", "Sub"):
        yield "add: inputs at most 7 apart", max(inputs) - min(inputs) <= 7
    if op == "Add":
        yield "add: output shift in -7 to 25", -7 <= min(inputs) - out <= 25
    if op == "Mul":
        swish = any(r.op_type == "HardSigmoid" for x in node.input for r in file.readers[x])
        yield "mul: shift in 0 to 32, swish to 15", 0 <= sum(inputs) - out <= (15 if swish else 32)
    if op == "HardSigmoid":
        yield "hard sigmoid: positions", 0 <= inputs[0] <= 15 and 7 <= out <= 14 + inputs[0]
    if op == "GlobalAveragePool":
        yield "global pool: at most 512 values", math.prod(file.shapes[node.input[0]][2:]) <= 512
    for leaky in (node, tail):
        if leaky and leaky.op_type == "LeakyRelu":
            yield "leaky ReLU: slope in 256ths", (leaky.attribute[0].f * 256).is_integer()


def check(path: str) -> tuple[collections.Counter, list[str]]:
    """How often each rule was checked, and each place where one is broken."""
    file = File(path)
    roundings = [node for node in file.nodes if node.op_type.endswith("uantizeLinear")]
    results = [(node, *rule) for node in roundings for rule in grid_rules(file, node)]
    results += [(node, *rule) for node in file.ops() for rule in op_rules(file, node)]
    broken = [f"{node.name}: {rule}" for node, rule, holds in results if not holds]
    return collections.Counter(rule for _, rule, _ in results), broken


if __name__ == "__main__":
    checked, broken = check(sys.argv[1])
    print(*(f"{count:5} × {rule}" for rule, count in checked.items()), sep="\n")
    sys.exit("Broken:\n" + "\n".join(broken) if broken else None)
