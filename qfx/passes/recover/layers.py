"""What the recovery passes share: a calibrated graph's layers."""

import dataclasses
import functools

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.edit import add_constant, attribute, constant_of, literal, operand, owner_of
from qfx.ir.grid import Grid
from qfx.ir.origin import name_of
from qfx.ir.roles import role_of
from qfx.observers import Observer
from qfx.passes.quantize import uncalibrated

_NAMED_PADDING = {getattr(torch.ops.aten, f"conv{n}d").padding for n in (1, 2, 3)}


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A conv or linear layer between observers, with a constant weight and bias."""

    node: Node
    observer: Observer
    grid: Grid
    input_grid: Grid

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

    def set_weight(self, weight: Tensor) -> None:
        observed = operand(self.node, 1)
        observed.update_arg(0, add_constant(observed, f"{name_of(self.node)}.rounded", weight))

    def shift_bias(self, shift: Tensor) -> None:
        old = literal(self.node, 2)
        before = old and observed_constant(old)
        bias = shift.to(self.weight.dtype) + (0 if before is None else before)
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
        if x.op == weight.op == "call_module" and getattr(observed_constant(weight), "ndim", 0) > 1:
            shared = bias is not None and bias.op == "call_module" and len(bias.users) > 1
            if bias is None or (observed_constant(bias) is not None and not shared):
                observer, of_input = attribute(graph, weight), attribute(graph, x)
                if not (observer.spec.dynamic or of_input.spec.dynamic):
                    found.append(Layer(node, observer, grid_of(observer), grid_of(of_input)))
    return found


def has_zero_row(x: Tensor) -> bool:
    """Such rows are padding. They quantize exactly, and a model may normalize their results."""
    return not bool((x.amax(-1).clamp(min=0) - x.amin(-1).clamp(max=0)).all())
