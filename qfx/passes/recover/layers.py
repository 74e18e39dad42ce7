"""What the recovery passes share: a calibrated graph's layers."""

import dataclasses
import functools

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import add_constant, attribute, constant_of, literal, operand, owner_of
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import role_of
from qfx.observers import Observer
from qfx.passes.quantize import uncalibrated

_NAMED_PADDING = {getattr(torch.ops.aten, f"conv{n}d").padding for n in (1, 2, 3)}


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A conv or linear layer with a constant bias, and a constant weight behind an observer.

    `input_grid` is None if the input stays in float, or finds its range on each call.
    """

    node: Node
    observer: Observer
    input_grid: Grid | None

    @property
    def input(self) -> Node:
        return operand(self.node)

    @property
    def weight(self) -> Tensor:
        weight = observed_constant(operand(self.node, 1))
        assert weight is not None
        return weight

    @property
    def groups(self) -> int:
        return literal(self.node, 6) if role_of(self.node) == "conv" else 1

    def window(self) -> list[tuple[int, ...]]:
        """A conv's kernel size, stride, padding and dilation on each axis."""
        options = [literal(self.node, position) for position in (3, 4, 5)]
        sizes = enumerate(self.weight.shape[2:])
        return [(size, *(option[i % len(option)] for option in options)) for i, size in sizes]

    def set_rounded(self, rounded: Compressed) -> None:
        """The observer keeps it, since a second copy of each weight in float would be large."""
        self.observer.rounded = str(operand(operand(self.node, 1)).target), rounded

    def rounded(self) -> Compressed | None:
        return self.observer.rounded_for(str(operand(operand(self.node, 1)).target))

    def quantized_weight(self) -> Tensor:
        """The reals that the weight will have."""
        rounded = self.rounded()
        return (
            self.observer.grid().fake_quantize(self.weight) if rounded is None else rounded.reals()
        )

    def shift_bias(self, shift: Tensor) -> None:
        old = literal(self.node, 2)
        before = old and observed_constant(old)
        bias = shift.to(self.weight.dtype) + (0 if before is None else before)
        shifts = self.observer.shifts
        shifts[self.node.name] = shifts.get(self.node.name, 0) + shift.to(self.weight.dtype)
        reader, position = (old, 0) if old and old.op == "call_module" else (self.node, 2)
        reader.update_arg(position, add_constant(reader, f"{name_of(self.node)}.bias", bias))


def observed_constant(node: Node) -> Tensor | None:
    """The tensor that a node reads, perhaps through an observer. None if it varies."""
    observed = node.op == "call_module" and isinstance(attribute(owner_of(node), node), Observer)
    return constant_of(node.args[0] if observed else node)


def layers(graph: GraphModule) -> list[Layer]:
    found, grid_of = [], functools.cache(Observer.grid)
    in_float = uncalibrated.find(graph).layers
    for node in graph.graph.nodes:
        if role_of(node) not in ("conv", "linear") or node in in_float:
            continue
        if node.target in _NAMED_PADDING:
            continue
        x, weight, bias = node.args[:3]
        if weight.op == "call_module" and getattr(observed_constant(weight), "ndim", 0) > 1:
            shared = bias is not None and bias.op == "call_module" and len(bias.users) > 1
            if bias is None or (observed_constant(bias) is not None and not shared):
                of_input = attribute(graph, x) if x.op == "call_module" else None
                grid = grid_of(of_input) if of_input and not of_input.spec.dynamic else None
                if not (observer := attribute(graph, weight)).spec.dynamic:
                    found.append(Layer(node, observer, grid))
    return found


def has_zero_row(x: Tensor) -> bool:
    """Such rows are padding. They quantize exactly, and a model may normalize their results."""
    return not bool((x.amax(-1).clamp(min=0) - x.amin(-1).clamp(max=0)).all())
