"""What OpenVINO may do with each tensor of a model, and how to keep it from that."""

import collections
import enum
from collections.abc import Iterator, Sequence

from qfx.converters.builder import Value
from qfx.engines.onnx.builder import Op
from qfx.engines.onnx.cpu_builder import CpuBuilder

_ELEMENTWISE = {"Relu", "Clip", "Mul", "Div", "Add", "Sub"}
# OpenVINO moves a DQ past these, so that a product after them takes the integers.
_TRANSPARENT = {"Reshape", "Transpose", "Expand", "Slice", "Concat", "Gather", "Pad", "Resize"}
_TRANSPARENT |= {"MaxPool", "ReduceMax", "ReduceMin", *_ELEMENTWISE}


class Fact(enum.Flag):
    """Of one tensor.

    Attributes:
        INTEGERS: It may be held as integers.
        SUMS: It may be held as a product's sums, to be scaled later.
        FLOAT_SUMS: That product's kernel scales the weights instead.
        INT8_PRODUCT: It is the product of two quantized activations.
        NO_VECTORS: Its kernel misreads a fused constant that has a value for each channel.
        UNFUSABLE: It must not be computed inside the next Q, or a reduction along rows.
        ACTIVATED: It comes from GELU or hardswish, perhaps scaled by SmoothQuant.
        JOINED: It is a concatenation, or the Q or DQ of one.
    """

    INTEGERS = enum.auto()
    SUMS = enum.auto()
    FLOAT_SUMS = enum.auto()
    INT8_PRODUCT = enum.auto()
    NO_VECTORS = enum.auto()
    UNFUSABLE = enum.auto()
    ACTIVATED = enum.auto()
    JOINED = enum.auto()


_OF_A_KERNEL = Fact.SUMS | Fact.NO_VECTORS | Fact.UNFUSABLE
_MADE = {"MatMul": Fact.SUMS, "DequantizeLinear": Fact.INTEGERS, "Concat": Fact.JOINED}
_MADE |= dict.fromkeys(("Gelu", "HardSwish"), Fact.ACTIVATED)
_NONE = Fact(0)


class Following(CpuBuilder):
    """Follows the facts from one op to the next."""

    def __init__(self, name: str, saturates: bool) -> None:
        super().__init__(name, saturates)
        self.facts = collections.defaultdict[str, Fact](lambda: _NONE)
        self._makers: dict[str, Op] = {}

    def node(self, op: str, *inputs: Value | str | None, **attributes: object) -> str:
        result = super().node(op, *inputs, **attributes)
        self._makers[result] = made = self._nodes[-1]
        varying = [name for name in made.inputs if name and name not in self.constants]
        facts = _MADE.get(op, _NONE)
        if op in _TRANSPARENT and any(self.has(name, Fact.INTEGERS) for name in varying):
            facts |= Fact.INTEGERS
        if op.endswith("uantizeLinear"):
            facts |= self.facts[made.inputs[0]] & Fact.JOINED
        if op in _ELEMENTWISE and len(varying) == 1 and self.is_rejoined(varying[0]):
            facts |= Fact.UNFUSABLE
        joins = len(varying) == 1 and op not in ("Conv", "QuantizeLinear", "MatMul")
        if varying and (joins or op == "Reshape"):  # It may be fused with the kernel before it.
            facts |= self.facts[varying[0]] & _OF_A_KERNEL
        self.facts[result] = facts
        return result

    def has(self, x: Value | str, facts: Fact) -> bool:
        """Any of these."""
        return bool(self.facts[_name(x)] & facts)

    def noted(self, name: str, facts: Fact, holds: object = True) -> str:
        self.facts[name] |= facts if holds else _NONE
        return name

    def maker(self, x: Value | str) -> Op | None:
        return self._makers.get(_name(x))

    def is_from(self, x: Value | str, op: str) -> bool:
        return (made := self.maker(x)) is not None and made.op == op

    def is_rejoined(self, x: Value | str) -> bool:
        return self.has(x, Fact.JOINED) and self.is_from(x, "DequantizeLinear")

    @property
    def is_dynamic(self) -> bool:
        return bool(self._symbols)

    def barrier(self, x: Value | str) -> str:
        """The same values, from an op that it neither fuses nor moves anything past."""
        return self.node("Max", x, x)

    def apart(self, x: Value) -> Value:
        return Value(lambda: self.barrier(x), x.shape, x.dtype)

    def in_float(self, x: Value) -> Value:
        return self.apart(x) if self.has(x, Fact.INTEGERS) else x

    def every(self, x: str, stride: Sequence[int]) -> str:
        """A slice with this step on each axis after the channels."""
        bounds = [0] * len(stride), [2**31 - 1] * len(stride), range(2, 2 + len(stride)), stride
        return self.node("Slice", x, *map(self.vector, bounds))

    def ops(self) -> Sequence[Op]:
        return self._nodes

    def again(self) -> Iterator[Op]:
        """Each op in order. Those that are made meanwhile come just before it."""
        nodes, self._nodes = self._nodes, []
        for node in nodes:
            yield node
            self._nodes.append(node)


def _name(x: Value | str) -> str:
    return x.handle if isinstance(x, Value) else x
